"""Moves sharded tensors to the ranks that own them, and back, many in one all-to-all."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from kfacopt.distributed.dtensors import Shard, shard_of
from kfacopt.distributed.ranks import Ranks

Pending = Callable[[], dict["Route", Tensor]]
"""A function that waits for a transfer to end, and returns what this rank received."""


class Route:
    """A route says how one parameter's shards reach its owner.

    Args:
        shards: The shard that each rank holds. Several ranks may hold the same one.
    """

    def __init__(
        self, shape: Sequence[int], shards: Sequence[Shard], owner: int, rank: int
    ) -> None:
        self.shape, self.owner, self.shard = tuple(shape), owner, shards[rank]
        holders: dict[Shard, list[int]] = {}
        for holder, shard in enumerate(shards):
            holders.setdefault(shard, []).append(holder)
        self.is_whole = sum(shard.numel for shard in holders) == math.prod(shape)
        # Of replicas, the nearest by rank is likeliest to be in the owner's node.
        senders = {
            min(ranks, key=lambda x: abs(x - owner)): shard for shard, ranks in holders.items()
        }
        self.sends = rank in senders
        self.senders, self.shards = (senders, shards) if rank == owner else ({}, ())


def find_routes(parameters: Sequence[Tensor], owners: Sequence[int], ranks: Ranks) -> list[Route]:
    """Return each parameter's route. The ranks tell each other what they hold, in a collective."""
    extents = [number for p in parameters for side in shard_of(p) for number in side]
    table = ranks.all_gather(torch.tensor(extents, device=parameters[0].device)).tolist()
    routes, start = [], 0
    for p, owner in zip(parameters, owners, strict=True):
        middle, end = start + p.dim(), start + 2 * p.dim()
        shards = [Shard(tuple(row[start:middle]), tuple(row[middle:end])) for row in table]
        routes.append(Route(p.shape, shards, owner, ranks.rank))
        start = end
    return routes


def to_owners(parts: Mapping[Route, Tensor], ranks: Ranks) -> Pending:
    """Start sending this rank's parts. Each owner gets its tensors whole."""
    wholes = {r: x.new_empty(r.shape) for r, x in parts.items() if r.owner == ranks.rank}
    outgoing = [(route.owner, x) for route, x in parts.items() if route.sends]
    incoming = [
        (sender, whole[shard.index])
        for route, whole in wholes.items()
        for sender, shard in route.senders.items()
    ]
    return _exchange(outgoing, incoming, wholes, next(iter(parts.values())), ranks)


def from_owners(
    routes: Sequence[Route], wholes: Mapping[Route, Tensor], like: Tensor, ranks: Ranks
) -> Pending:
    """Start the inverse of `to_owners`, which sends every rank its shard of each whole tensor."""
    parts = {route: like.new_empty(route.shard.sizes) for route in routes}
    outgoing = [
        (holder, whole[shard.index])
        for route, whole in wholes.items()
        for holder, shard in enumerate(route.shards)
    ]
    return _exchange(outgoing, [(r.owner, x) for r, x in parts.items()], parts, like, ranks)


def _exchange(
    outgoing: Iterable[tuple[int, Tensor]],
    incoming: Iterable[tuple[int, Tensor]],
    result: dict[Route, Tensor],
    like: Tensor,
    ranks: Ranks,
) -> Pending:
    """Start sending and receiving (rank, tensor) pairs. Between two ranks they keep their order."""

    def lengths(pieces: Sequence[tuple[int, Tensor]]) -> list[int]:
        totals = [0] * ranks.size
        for rank, tensor in pieces:
            totals[rank] += tensor.numel()
        return totals

    sent, wanted = (sorted(pieces, key=lambda piece: piece[0]) for pieces in (outgoing, incoming))
    flat = torch.cat([like.new_empty(0), *(tensor.flatten() for _, tensor in sent)])
    work, received = ranks.all_to_all(flat, lengths(sent), lengths(wanted))

    def wait() -> dict[Route, Tensor]:
        work.wait()
        parts = received.split([tensor.numel() for _, tensor in wanted]) if wanted else ()
        for (_, tensor), part in zip(wanted, parts, strict=True):
            tensor.copy_(part.view_as(tensor))
        return result

    return wait
