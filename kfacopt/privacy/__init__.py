"""Trains with DP-SGD: clips each example's gradient, adds Gaussian noise, and reports ε."""

from kfacopt.privacy.accounting import noise_multiplier_for
from kfacopt.privacy.optimizer import PrivateOptimizer
from kfacopt.privacy.replacements import causal_lm_loss, replace_batch_norm

__all__ = ["PrivateOptimizer", "causal_lm_loss", "noise_multiplier_for", "replace_batch_norm"]
