"""Eigendecompositions that cannot take a training run down, shared out among the ranks."""

import heapq
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.curvature.scaling import to_unit_mean
from kfacopt.distributed.ranks import Ranks
from kfacopt.grouping import alike
from kfacopt.layers.base import Layer

# Below about this width, an eigendecomposition's time grows as the square rather than the cube.
_CUBIC_FROM = 512


class Eigen(NamedTuple):
    values: Tensor
    basis: Tensor

    def root(
        self,
        exponent: float,
        damping: float,
        size: int,
        layer: Layer,
        floor: float = 0,
        shrinkage: Tensor | float = 0,
    ) -> Tensor:
        """`Q (λ / mean λ + damping)⁻ᵖ Qᵀ`, for a side of the layer that has `size` features.

        Each `λ / mean λ` first moves toward 1 by the share `shrinkage`. No damped eigenvalue counts
        as less than `floor` times the largest.
        """
        damped = to_unit_mean(self.values, size, layer) * (1 - shrinkage) + (shrinkage + damping)
        damped.clamp_min_(floor * damped.amax((1, 2), keepdim=True))
        return self.basis * damped.pow_(-exponent).unsqueeze(2) @ self.basis.mT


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


def cost(factor: Tensor) -> int:
    """The time to decompose `[..., d, d]`, in no particular unit."""
    return factor.numel() * (factor.shape[-1] + _CUBIC_FROM)


def assign(factors: Sequence[Tensor], ranks: int) -> list[list[int]]:
    """The indices that each rank takes: the dearest factor first, to whoever has least so far.

    A diagonal factor has nothing to decompose and goes to nobody.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(factors)), key=lambda index: -cost(factors[index])):
        if factors[index].shape[-1] > 1:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + cost(factors[index]), rank))
            shares[rank].append(index)
    return shares


def decompose_blocks(blocks: Sequence[Sequence[Tensor]], ranks: Ranks) -> list[list[Eigen] | None]:
    """The decompositions of each block's factors, or None on all ranks if one of them failed."""
    factors = [factor for block in blocks for factor in block]
    results = iter(_together(factors, ranks) if ranks.size > 1 and factors else decompose(factors))
    found = ([eigen for eigen in islice(results, len(block)) if eigen] for block in blocks)
    return [own if len(own) == len(b) else None for own, b in zip(found, blocks, strict=True)]


def _together(factors: Sequence[Tensor], ranks: Ranks) -> list[Eigen | None]:
    shares = assign(factors, ranks.size)
    others = {index for rank, share in enumerate(shares) if rank != ranks.rank for index in share}
    mine = [index for index in range(len(factors)) if index not in others]
    found = dict(zip(mine, decompose([factors[index] for index in mine]), strict=True))
    # NaN stands for a failure, so that it travels with the results.
    results = [
        found.get(index)
        or Eigen(factor.new_full(factor.shape[:-1], torch.nan), torch.zeros_like(factor))
        for index, factor in enumerate(factors)
    ]
    ranks.broadcast_from_owners([[x for i in share for x in results[i]] for share in shares])
    device = factors[0].device
    failed = torch.stack([eigen.values.isnan().any().to(device) for eigen in results]).tolist()
    return [None if bad else eigen for eigen, bad in zip(results, failed, strict=True)]
