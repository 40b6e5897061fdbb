"""Eigendecompositions that cannot take a training run down."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.grouping import alike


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
    for batch in alike(range(len(factors)), kinds.__getitem__, lambda i: factors[i].numel()):
        matrices = [factors[index].flatten(0, -3) for index in batch]
        together = _attempt(torch.cat(matrices), matrices[0].dtype)
        start = 0
        for index, own in zip(batch, matrices, strict=True):
            part = slice(start, start + len(own))
            start = part.stop
            if together is None:
                found = _attempt(own, torch.float64)
            else:
                found = Eigen(together.values[part], together.basis[part])
            if found is not None:
                shape = factors[index].shape
                results[index] = Eigen(found.values.view(shape[:-1]), found.basis.reshape(shape))
    return results


def _attempt(matrices: Tensor, dtype: torch.dtype) -> Eigen | None:
    if matrices.shape[-1] == 1:
        values, basis = matrices.squeeze(-1), torch.ones_like(matrices)
    else:
        try:
            values, basis = torch.linalg.eigh(matrices.to(dtype))
        except RuntimeError:
            return None
    # Laid out as on a rank that receives it, since the layout changes how products round.
    values, basis = values.to(matrices.dtype), basis.to(matrices.dtype).contiguous()
    return Eigen(values.clamp_min(0), basis) if (values.sum() + basis.sum()).isfinite() else None
