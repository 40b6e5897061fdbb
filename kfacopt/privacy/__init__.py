"""DP-SGD: per-example clipping in one backward pass, Gaussian noise, and its accounting."""

from kfacopt.privacy.accounting import noise_multiplier_for
from kfacopt.privacy.batch_norm import replace_batch_norm
from kfacopt.privacy.losses import causal_lm_loss
from kfacopt.privacy.optimizer import PrivateOptimizer

__all__ = ["PrivateOptimizer", "causal_lm_loss", "noise_multiplier_for", "replace_batch_norm"]
