"""Each factor is decomposed by one rank, and all ranks get the result."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.preconditioners.eigen import Eigen, decompose

# Below about this width, an eigendecomposition's time grows as the square rather than the cube.
_CUBIC_FROM = 512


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


def decompose_together(factors: Sequence[Tensor], ranks: Ranks) -> list[Eigen | None]:
    """`decompose`, with the work shared. A failure on one rank is a failure on all."""
    if ranks.size == 1 or not factors:
        return decompose(factors)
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
    ranks.share([[tensor for index in share for tensor in results[index]] for share in shares])
    device = factors[0].device
    failed = torch.stack([eigen.values.isnan().any().to(device) for eigen in results]).tolist()
    return [None if bad else eigen for eigen, bad in zip(results, failed, strict=True)]
