"""DP-SGD: per-example clipping in one backward pass, Gaussian noise, and its accounting."""

from kfacopt.privacy.accounting import noise_multiplier_for
from kfacopt.privacy.optimizer import PrivateOptimizer
from kfacopt.privacy.replacements import causal_lm_loss, replace_batch_norm

__all__ = ["PrivateOptimizer", "causal_lm_loss", "noise_multiplier_for", "replace_batch_norm"]
