"""Eigendecompositions and negative powers of factors, by what is quickest on their device."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.devices import batches_by_kind, traits

ROUNDINGS = 512
"""No eigenvalue may be less than so many roundings of its matrix's Frobenius norm."""


class Eigen(NamedTuple):
    values: Tensor
    basis: Tensor


def decompose(factors: Sequence[Tensor]) -> list[Eigen | None]:
    """Decompose positive semi-definite matrices `[..., d, d]` on their own device.

    Equal sizes go in one call. A factor that fails there, or gives anything non-finite, is tried
    alone in float64, and is None if that fails too.
    """
    results: list[Eigen | None] = [None] * len(factors)
    kinds = [(factor.shape[-1], factor.dtype, factor.device) for factor in factors]
    indices = range(len(factors))
    for batch in batches_by_kind(indices, kinds.__getitem__, lambda i: factors[i].numel()):
        matrices = [factors[index].flatten(0, -3) for index in batch]
        together = _try_eigh(torch.cat(matrices), matrices[0].dtype)
        parts = zip(*(x.split(list(map(len, matrices))) for x in together or ()), strict=True)
        for index, matrix in zip(batch, matrices, strict=True):
            if eigen := next(parts, None) or _try_eigh(matrix, torch.float64):
                shape = factors[index].shape
                results[index] = Eigen(eigen[0].view(shape[:-1]), eigen[1].reshape(shape))
    return results


def decomposition_cost(factors: Sequence[Tensor]) -> int:
    """Return the relative time to decompose them, which is quadratic in widths below 512."""
    return sum(factor.numel() * (factor.shape[-1] + 512) for factor in factors)


def _try_eigh(matrices: Tensor, dtype: torch.dtype) -> Eigen | None:
    try:
        values, basis = _eigh(matrices, dtype)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return None
    # Laid out as on a rank that receives it, since the layout changes how products round.
    values, basis = values.to(matrices), basis.to(matrices).contiguous()
    return Eigen(values.clamp_min(0), basis) if (values.sum() + basis.sum()).isfinite() else None


def _eigh(matrices: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
    """Decompose `[K, d, d]`. MPS has neither `eigh` nor float64, so the CPU stands in for it."""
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
    """Decompose in closed form. A norm has one for each channel, and cuSOLVER takes gigabytes."""
    a, b, c = matrices[:, 0, 0] / 2, matrices[:, 1, 0], matrices[:, 1, 1] / 2
    radius, angle = torch.hypot(a - c, b), torch.atan2(b, a - c) / 2
    cos, sin = angle.cos(), angle.sin()
    values = torch.stack([a + c - radius, a + c + radius], dim=1)
    return Eigen(values, torch.stack([-sin, cos, cos, sin], dim=1).view(-1, 2, 2))


def negative_powers(matrices: Sequence[Tensor], exponents: Sequence[float]) -> list[Tensor]:
    """Return `A⁻ᵖ` for each A, `[..., d, d]`, and p of ¼, ½ or ¾. A failure gives NaN."""
    powers: dict[int, Tensor] = {}
    by_basis = [i for i, x in enumerate(matrices) if may_fail(x)]
    for index, eigen in zip(by_basis, decompose([matrices[i] for i in by_basis]), strict=True):
        if eigen is None:
            powers[index] = torch.full_like(matrices[index], torch.nan)
        else:
            scales = eigen.values.pow(-exponents[index]).unsqueeze(-2)
            powers[index] = eigen.basis * scales @ eigen.basis.mT
    others = [index for index in range(len(matrices)) if index not in powers]
    kinds = [(x.shape[-1], x.dtype, x.device, p) for x, p in zip(matrices, exponents, strict=True)]
    for batch in batches_by_kind(others, kinds.__getitem__, lambda index: matrices[index].numel()):
        parts = [matrices[index].flatten(0, -3) for index in batch]
        results = by_products(torch.cat(parts), exponents[batch[0]]).split(list(map(len, parts)))
        powers |= {i: x.reshape(matrices[i].shape) for i, x in zip(batch, results, strict=True)}
    return [powers[index] for index in range(len(matrices))]


def may_fail(matrices: Tensor) -> bool:
    """Return whether the matrices' power comes from `eigh`, which need not converge."""
    return matrices.shape[-1] > 1 and not traits(matrices.device).roots_by_products


def by_products(matrices: Tensor, exponent: float) -> Tensor:
    """Return `A⁻ᵖ` for A of `[K, d, d]`, in a number of products that is known beforehand.

    It starts afresh each time. From an earlier root, which does not commute with A, the iteration
    would reach some other Z with `Zᵀ A Z = I`, and making that symmetric costs as much again.
    """
    if matrices.shape[-1] == 1:
        return matrices.pow(-exponent)
    norm = torch.linalg.matrix_norm(matrices, keepdim=True)
    least = ROUNDINGS / 2 * torch.finfo(matrices.dtype).eps
    root, power = _square_roots(matrices / norm, least)
    if exponent != 0.5:
        _, quarter = _square_roots(root, math.sqrt(least))
        power = {0.25: lambda: quarter, 0.75: lambda: power @ quarter}[exponent]()
    return power.mul_(norm.pow_(-exponent))


def _square_roots(y: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """Return `Y^½` and `Y^-½` for eigenvalues in `[least, 1]`, by coupled Newton-Schulz.

    Each round is `T = (3 s I − s³ Z Y) / 2, Y ← Y T, Z ← T Z`, from `Z = I` (Higham, 1997).
    """
    z = None
    for s in _scales(math.sqrt(least), torch.finfo(y.dtype).eps):
        step = y * (-(s**3) / 2) if z is None else y.baddbmm(z, y, beta=0, alpha=-(s**3) / 2)
        step.diagonal(dim1=1, dim2=2).add_(1.5 * s)
        y, z = y.bmm(step), step if z is None else step.bmm(z)
    assert z is not None
    return y, z


def _scales(low: float, eps: float) -> Iterator[float]:
    """Yield each round's scale, which brings `[low, 1]` nearest to 1 (Chen and Chow, 2014)."""
    while 1 - low > ROUNDINGS * eps:
        # A little less, so that an eigenvalue that rounding took past 1 does not change its sign.
        yield (s := min(math.sqrt(3 / (1 + low + low**2)), 1.7))
        low = s * low * (3 - (s * low) ** 2) / 2
