"""DP-SGD: per-example clipping in one backward pass, Gaussian noise, and its accounting.

Provided that loss i depends on example i alone, the guarantee holds or the call raises.
"""

from kfacopt.privacy.accounting import noise_multiplier_for
from kfacopt.privacy.losses import causal_lm_loss
from kfacopt.privacy.optimizer import PrivateOptimizer

__all__ = ["PrivateOptimizer", "causal_lm_loss", "noise_multiplier_for"]
