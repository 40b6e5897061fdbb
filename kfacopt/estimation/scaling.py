"""Takes the scale out of curvature, for those who need only its shape."""

import torch
from torch import Tensor

from kfacopt.layers.base import Layer


def divide(x: Tensor, by: Tensor) -> Tensor:
    """`[G, ...]` values over `[G]` non-negative divisors. Where a divisor is zero, zero."""
    usable = by >= torch.finfo(by.dtype).tiny
    return x * torch.where(usable, by.reciprocal(), 0).view(-1, *[1] * (x.dim() - 1))


def trace(factor: Tensor) -> Tensor:
    """`[G]`, of `[G, blocks, width, width]`."""
    return factor.diagonal(dim1=2, dim2=3).sum((1, 2))


def normalize(x: Tensor, totals: Tensor, layer: Layer) -> Tensor:
    """`[G, ...]` values over the sum of the `[G]` totals in each of the layer's units."""
    by_unit = totals.view(-1, layer.groups // layer.units)
    return divide(x, by_unit.sum(1, keepdim=True).expand_as(by_unit).flatten())


def to_unit_mean(values: Tensor, count: int, layer: Layer) -> Tensor:
    """Non-negative `[G, ...]` values, `count` to a group, scaled to mean 1 in each unit."""
    shares = values.flatten(1).sum(1) / (count * layer.groups // layer.units)
    return normalize(values, shares, layer)
