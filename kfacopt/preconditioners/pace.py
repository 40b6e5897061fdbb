"""Slows a step of fixed size down as its gradient vanishes, as Adam's slows down.

Past a perfect fit, a step that kept its size would grow the logits without end. One that kept its
direction would go on raising the gradient's weakest directions, which by then tell the training
samples apart and nothing more.
"""

import torch
from torch import Tensor

from kfacopt.layers.base import Layer

_MEMORIES = 10, 1000
"""Those of Adam's two moments, in steps."""


def shape(layer: Layer) -> tuple[int, int]:
    """Of the state: for each matrix, the count of its gradients and two means of their norms."""
    return layer.groups if layer.is_stack else 1, 3


def advance(norms: Tensor, gradient: Tensor, momentum: Tensor) -> Tensor:
    """Take in `[K]` norms of gradients and momenta, and update `[K, 3]` of state in place.

    Returns `[2, K]`: the shares in the step of the orthogonal direction U and of the momentum, each
    taken at the full size.

    The step's size is `e = min(1, 2 · fast mean / slow mean)`. As e falls to 3/4, the step turns to
    the momentum itself, but only while that is as long as the gradient. Where the problem is
    ill-conditioned such steps oscillate, which shortens the momentum and brings U back.

    A gradient of zero counts for nothing and takes no step, whatever momentum is left.
    """
    count, fast, slow = norms.unbind(1)
    seen = gradient != 0
    count += seen
    for mean, memory in zip((fast, slow), _MEMORIES, strict=True):
        mean.lerp_(gradient, seen / count.clamp(1, memory))
    size = (fast / slow).mul_(2).clamp_max_(1)
    steady = (momentum / gradient).square_().sub_(0.5).clamp_(0, 0.5)
    plain = torch.rsub(size, 1).clamp_max_(0.25).mul_(steady).mul_(8).mul_(size)
    return torch.stack([size - plain, plain]).where(seen, 0)
