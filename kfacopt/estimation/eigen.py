"""Eigendecompositions that cannot take a training run down."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.factor import Factor, Identity, Kronecker
from kfacopt.estimation.scaling import to_unit_mean
from kfacopt.estimation.sharing import shared_out
from kfacopt.grouping import alike
from kfacopt.layers.base import Layer


class Eigen(NamedTuple):
    values: Tensor
    basis: Tensor

    def root(self, exponent: float, damping: float, size: int, layer: Layer) -> Tensor:
        """`Q (λ / mean λ + damping)⁻ᵖ Qᵀ`, for a side of the layer that has `size` features."""
        damped = to_unit_mean(self.values, size, layer) + damping
        return self.basis * damped.pow_(-exponent).unsqueeze(2) @ self.basis.mT


def eigenbasis(eigens: Sequence[Eigen], inverse: bool = False) -> Kronecker:
    """`Q_B ⊗ Q_A`, or its inverse."""
    bases = (eigen.basis.mT if inverse else eigen.basis for eigen in eigens)
    return Kronecker(*(Factor(q) if q.shape[2] > 1 else Identity(q.shape[1]) for q in bases))


def eigenvalue_products(eigens: Sequence[Eigen]) -> Tensor:
    """The eigenvalues of `BB ⊗ AA`, as `[G, O, I]`."""
    bb, aa = (eigen.values.flatten(1) for eigen in eigens)
    return bb.unsqueeze(2) * aa.unsqueeze(1)


def decompose(factors: Sequence[Tensor]) -> list[Eigen | None]:
    """Decompose positive semi-definite matrices `[..., d, d]` on their own device.

    Equal sizes go in one call. A factor that fails there, or gives anything non-finite, is tried
    alone in float64, and is None if that fails too.
    """
    results: list[Eigen | None] = [None] * len(factors)
    kinds = [(factor.shape[-1], factor.dtype, factor.device) for factor in factors]
    for batch in alike(range(len(factors)), kinds.__getitem__, lambda i: factors[i].numel()):
        matrices = [factors[index].flatten(0, -3) for index in batch]
        together = _attempt(torch.cat(matrices), matrices[0].dtype)
        parts = zip(*(x.split(list(map(len, matrices))) for x in together or ()), strict=True)
        for index, own in zip(batch, matrices, strict=True):
            if found := next(parts, None) or _attempt(own, torch.float64):
                shape = factors[index].shape
                results[index] = Eigen(found[0].view(shape[:-1]), found[1].reshape(shape))
    return results


def _attempt(matrices: Tensor, dtype: torch.dtype) -> Eigen | None:
    try:
        values, basis = _eigh(matrices, dtype)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return None
    # Laid out as on a rank that receives it, since the layout changes how products round.
    values, basis = values.to(matrices), basis.to(matrices).contiguous()
    return Eigen(values.clamp_min(0), basis) if (values.sum() + basis.sum()).isfinite() else None


def _eigh(matrices: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Of `[K, d, d]`. MPS has neither `eigh` nor float64, so the CPU stands in for it."""
    matrices = (matrices.cpu() if matrices.is_mps else matrices).to(dtype)
    if matrices.shape[-1] == 1:
        return matrices.squeeze(-1), torch.ones_like(matrices)
    if matrices.shape[-1] == 2:
        return _two_by_two(matrices)
    try:
        return tuple(torch.linalg.eigh(matrices))
    except torch.OutOfMemoryError:
        if len(matrices) == 1:
            raise
    return [torch.cat(x) for x in zip(*map(torch.linalg.eigh, matrices.split(1)), strict=True)]


def _two_by_two(matrices: Tensor) -> Eigen:
    """In closed form. Each channel of a norm has one, and cuSOLVER takes gigabytes for them."""
    a, b, c = matrices[:, 0, 0] / 2, matrices[:, 1, 0], matrices[:, 1, 1] / 2
    radius, angle = torch.hypot(a - c, b), torch.atan2(b, a - c) / 2
    cos, sin = angle.cos(), angle.sin()
    values = torch.stack([a + c - radius, a + c + radius], dim=1)
    return Eigen(values, torch.stack([-sin, cos, cos, sin], dim=1).view(-1, 2, 2))


def decompose_blocks(blocks: Sequence[Sequence[Tensor]], ranks: Ranks) -> list[list[Eigen] | None]:
    """The decompositions of each block's factors, or None on all ranks if one of them failed."""
    factors = [factor for block in blocks for factor in block]
    results = iter(_together(factors, ranks) if ranks.size > 1 and factors else decompose(factors))
    found = ([eigen for eigen in islice(results, len(block)) if eigen] for block in blocks)
    return [own if len(own) == len(b) else None for own, b in zip(found, blocks, strict=True)]


def _together(factors: Sequence[Tensor], ranks: Ranks) -> list[Eigen | None]:
    def blank(factor: Tensor) -> Eigen:
        """NaN stands for a failure, so that it travels with the results."""
        return Eigen(factor.new_full(factor.shape[:-1], torch.nan), torch.zeros_like(factor))

    def solve(indices: list[int]) -> list[Eigen]:
        own = [factors[index] for index in indices]
        return [eigen or blank(x) for x, eigen in zip(own, decompose(own), strict=True)]

    results, device = (
        list(map(Eigen._make, shared_out(factors, solve, blank, ranks))),
        factors[0].device,
    )
    failed = torch.stack([eigen.values.isnan().any().to(device) for eigen in results]).tolist()
    return [None if bad else eigen for eigen, bad in zip(results, failed, strict=True)]
