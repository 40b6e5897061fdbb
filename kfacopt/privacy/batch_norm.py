"""BatchNorm mixes examples, so a private model needs another norm in its place."""

import math
from typing import Any

from torch import nn

from kfacopt.samples.independence import BATCH_NORMS


def replace_batch_norm(model: nn.Module, groups: int = 32) -> nn.Module:
    """Put a GroupNorm (Wu and He, 2018) in place of each BatchNorm, and return the model.

    It takes over the scale and shift themselves, so an optimizer that holds them stays right. The
    running statistics are dropped; to keep a pretrained model's, use eval mode instead.

    Args:
        groups: The most in any norm. Each group has at least two channels, as one of a single value
            would give only its shift.
    """
    if isinstance(model, BATCH_NORMS):
        old: Any = model
        count = math.gcd(groups, old.num_features // 2) if old.num_features % 2 == 0 else 1
        new = nn.GroupNorm(count, old.num_features, old.eps, old.affine).train(old.training)
        new.weight, new.bias = old.weight, old.bias
        return new
    for name, child in model.named_children():
        if (replaced := replace_batch_norm(child, groups)) is not child:
            setattr(model, name, replaced)
    return model
