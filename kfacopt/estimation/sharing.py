"""Shares the factors' decompositions out among the ranks."""

import heapq
from collections.abc import Callable, Sequence

from torch import Tensor

from kfacopt.distributed.ranks import Ranks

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


def shared_out(
    factors: Sequence[Tensor],
    solve: Callable[[list[int]], Sequence[Sequence[Tensor]]],
    blank: Callable[[Tensor], Sequence[Tensor]],
    ranks: Ranks,
) -> list[Sequence[Tensor]]:
    """Each factor's results, on every rank.

    Args:
        solve: Gives the results for the factors at these indices.
        blank: Gives tensors to receive a factor's results in.
    """
    shares = assign(factors, ranks.size)
    others = {index for rank, share in enumerate(shares) if rank != ranks.rank for index in share}
    mine = [index for index in range(len(factors)) if index not in others]
    found = dict(zip(mine, solve(mine), strict=True))
    results = [found.get(index) or blank(factor) for index, factor in enumerate(factors)]
    ranks.broadcast_from_owners([[x for i in share for x in results[i]] for share in shares])
    return results
