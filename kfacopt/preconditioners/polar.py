"""The polar factor `U Vᵀ` of `X = U Σ Vᵀ`, by Newton-Schulz rounds on the smaller Gram matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.devices import traits
from kfacopt.estimation.factor import ALIGNMENT

ROUNDS = (
    (7.3626, -20.7441, 15.1612),
    (2.9175, -2.1824, 0.4755),
    (2.0463, -1.4295, 0.3934),
)
"""Each round takes a singular value s to `a·s + b·s³ + c·s⁵`.

Each is the quintic that is nearest to 1 over what the rounds before it left of [0.03, 1], as in
Polar Express (Amsel et al., 2025). Together they take that range to within 4% of 1.
"""

_ALIGNED_HEIGHT = 128
"""Bands of fewer rows are too little work to be worth aligning for tensor cores."""


def in_polar_dtype(x: Tensor) -> Tensor:
    """Return x in the precision that its device takes `polar`'s products in."""
    return x.to(traits(x.device).polar_dtype) if x.dtype == torch.float32 else x


def inverse_root(gram: Tensor) -> Tensor:
    """Return about `G^(-1/2)`, up to a positive factor, for `G = X Xᵀ` of `[K, m, m]`.

    The result times X is X's polar factor, times `‖G‖^½`. Singular values below 0.03 of
    `‖G‖^½`, which bounds the largest, are raised at most 44 times and stay short of the others.
    """
    gram = gram / gram.amax((1, 2), keepdim=True)  # or the norm's squares could overflow
    gram = gram.div_(torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True)).nan_to_num_()
    root = None
    for index, (a, b, c) in enumerate(ROUNDS):
        step = gram.baddbmm(gram, gram, beta=b, alpha=c)
        step.diagonal(dim1=1, dim2=2).add_(a)
        root = step if root is None else root.bmm(step)
        if index + 1 < len(ROUNDS):
            gram = step.bmm(gram).bmm(step)
    assert root is not None
    return root


def polar(x: Tensor, height: int | None = None, partner: Tensor | None = None) -> Tensor:
    """Return about the polar factor of x, `[K, m, n]`, up to a positive factor.

    Args:
        height: Take the polar factor of each band of about this many rows instead.
        partner: With a height, `X partnerᵀ` stands for `X Xᵀ`.
    """
    count, rows, columns = x.shape
    if height is None:
        y = in_polar_dtype(x)
        return (inverse_root(y @ y.mT) @ y if rows <= columns else y @ inverse_root(y.mT @ y)).to(x)
    parts = bands(x, height)
    gram = parts.bmm((parts if partner is None else bands(partner, height)).mT)
    return _scaled_inverse_root(gram).bmm(parts).view(count, -1, parts.shape[2])[:, :rows, :columns]


def bands(x: Tensor, height: int) -> Tensor:
    """Split `[K, m, n]` into zero-padded bands of about `height` rows, `[K · bands, h, n']`."""
    _, rows, columns = x.shape
    count, multiple = math.ceil(rows / height), ALIGNMENT if height >= _ALIGNED_HEIGHT else 1
    below, beside = -rows % (count * multiple), -columns % multiple
    padded = F.pad(x, (0, beside, 0, below)) if below or beside else x
    return padded.reshape(-1, (rows + below) // count, columns + beside)


def _scaled_inverse_root(gram: Tensor) -> Tensor:
    """Return `inverse_root` with its unknown factor removed, so that all bands have one scale."""
    top = gram.amax((1, 2), keepdim=True)
    norm = torch.linalg.vector_norm(gram / top, dim=(1, 2), keepdim=True).mul_(top)
    return inverse_root(gram).mul_(norm.rsqrt_().nan_to_num_(posinf=0))
