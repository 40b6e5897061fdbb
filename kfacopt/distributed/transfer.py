"""Moves sharded tensors to the ranks that own them, and back, many in one all-to-all."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.distributed.sharding import Chunk, chunk_of


class Route:
    """How one parameter's shards reach its owner.

    Args:
        chunks: The one that each rank holds. Several may hold the same.
    """

    def __init__(
        self, shape: Sequence[int], chunks: Sequence[Chunk], owner: int, rank: int
    ) -> None:
        self.shape, self.owner, self.own = tuple(shape), owner, chunks[rank]
        holders: dict[Chunk, list[int]] = {}
        for holder, chunk in enumerate(chunks):
            holders.setdefault(chunk, []).append(holder)
        self.is_whole = sum(chunk.numel for chunk in holders) == math.prod(shape)
        # Of replicas, the nearest by rank is likeliest to be in the owner's node.
        senders = {min(own, key=lambda x: abs(x - owner)): chunk for chunk, own in holders.items()}
        self.sends = rank in senders
        self.senders, self.chunks = (senders, chunks) if rank == owner else ({}, ())


def routes(parameters: Sequence[Tensor], owners: Sequence[int], ranks: Ranks) -> list[Route]:
    """A collective, by which the ranks tell each other what they hold."""
    own = [number for p in parameters for side in chunk_of(p) for number in side]
    table = ranks.all_gather(torch.tensor(own, device=parameters[0].device)).tolist()
    found, start = [], 0
    for p, owner in zip(parameters, owners, strict=True):
        middle, end = start + p.dim(), start + 2 * p.dim()
        chunks = [Chunk(tuple(row[start:middle]), tuple(row[middle:end])) for row in table]
        found.append(Route(p.shape, chunks, owner, ranks.rank))
        start = end
    return found


class _Piece(NamedTuple):
    """What goes to, or comes from, one rank."""

    rank: int
    tensor: Tensor


def to_owners(
    shards: Sequence[tuple[Route, Tensor]], ranks: Ranks
) -> Callable[[], list[Tensor | None]]:
    """Start it. The function returned waits, and gives each tensor whole if it is this rank's."""
    wholes = [x.new_empty(r.shape) if r.owner == ranks.rank else None for r, x in shards]
    outgoing = [_Piece(route.owner, x) for route, x in shards if route.sends]
    incoming = [
        _Piece(sender, whole[chunk.index])
        for (route, _), whole in zip(shards, wholes, strict=True)
        if whole is not None
        for sender, chunk in route.senders.items()
    ]
    wait = _exchange(outgoing, incoming, shards[0][1], ranks)

    def result() -> list[Tensor | None]:
        wait()
        return wholes

    return result


def from_owners(
    wholes: Sequence[tuple[Route, Tensor | None]], like: Tensor, ranks: Ranks
) -> Callable[[], list[Tensor]]:
    """The inverse of `to_owners`. Every holder of a chunk gets it."""
    shards = [like.new_empty(route.own.sizes) for route, _ in wholes]
    outgoing = [
        _Piece(holder, whole[chunk.index])
        for route, whole in wholes
        if whole is not None
        for holder, chunk in enumerate(route.chunks)
    ]
    incoming = [_Piece(route.owner, x) for (route, _), x in zip(wholes, shards, strict=True)]
    wait = _exchange(outgoing, incoming, like, ranks)

    def result() -> list[Tensor]:
        wait()
        return shards

    return result


def _exchange(
    outgoing: Iterable[_Piece], incoming: Iterable[_Piece], like: Tensor, ranks: Ranks
) -> Callable[[], None]:
    """Between two ranks, pieces arrive in the order in which they were given."""

    def lengths(pieces: Sequence[_Piece]) -> list[int]:
        totals: Counter[int] = Counter()
        for rank, tensor in pieces:
            totals[rank] += tensor.numel()
        return [totals[rank] for rank in range(ranks.size)]

    sent, wanted = (sorted(pieces, key=lambda piece: piece.rank) for pieces in (outgoing, incoming))
    flat = torch.cat([like.new_empty(0), *(piece.tensor.flatten() for piece in sent)])
    work, received = ranks.all_to_all(flat, lengths(sent), lengths(wanted))

    def wait() -> None:
        work.wait()
        parts = received.split([piece.tensor.numel() for piece in wanted]) if wanted else ()
        for piece, part in zip(wanted, parts, strict=True):
            piece.tensor.copy_(part.view_as(piece.tensor))

    return wait
