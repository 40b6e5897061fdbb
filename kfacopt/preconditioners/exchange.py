"""Brings each bucket's matrices to the rank that works out its step, and that step back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

import torch
from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.distributed.sharding import chunk_of
from kfacopt.distributed.transfer import Route, from_owners, to_owners
from kfacopt.precision import working_dtype, zeros
from kfacopt.preconditioners.bucket import Bucket, Direction, Exchange, Source, Steps, Subgroup

ROUND_ELEMENTS = 2**24
"""An owner takes on about so many weights at a time, or one bucket if that has more."""


class OwnerExchange(Exchange):
    """A bucket is worked out by whoever holds its curvature. Shards are sent there and back.

    Args:
        routes: Those of the sharded parameters whose blocks have owners.
    """

    def __init__(self, ranks: Ranks, routes: Mapping[Tensor, Route]) -> None:
        self.ranks, self._routes = ranks, routes

    def steps(
        self, buckets: Sequence[Bucket], sources: Sequence[Source], direction: Direction
    ) -> Steps:
        routed = list(filter(self._is_routed, buckets))
        local = [bucket for bucket in buckets if bucket.curvature.is_held and bucket not in routed]
        yield from super().steps(local, sources, direction)
        if routed:
            self._sum_norms(routed)
            yield from self._in_rounds(list(rounds(routed)), sources, direction)

    def takes_part(self, bucket: Bucket) -> bool:
        return bucket.curvature.is_held or self._is_routed(bucket)

    def share_weights(self, buckets: Sequence[Bucket]) -> None:
        """A weight that is not sharded has been stepped by its owner alone."""
        owned: list[list[Tensor]] = [[] for _ in range(self.ranks.size)]
        for bucket in buckets:
            if (owner := bucket.curvature.owner) is not None:
                weights = (p for subgroup in bucket.selected for p in subgroup.parameters)
                owned[owner] += [p for p in weights if p not in self._routes]
        self.ranks.broadcast_from_owners(owned)

    def total(self, terms: Sequence[Tensor], like: Tensor) -> Tensor:
        self.ranks.all_reduce_sum([total := super().total(terms, like)])
        return total

    def _is_routed(self, bucket: Bucket) -> bool:
        return bucket.subgroups[0].parameters[0] in self._routes

    def _in_rounds(
        self, batches: Sequence[list[Bucket]], sources: Sequence[Source], direction: Direction
    ) -> Steps:
        """While one round is worked out, the next is on its way and the last on its way back."""
        coming, going = self._send(batches[0], sources), None
        for index, batch in enumerate(batches):
            wholes = iter(coming())
            if index + 1 < len(batches):
                coming = self._send(batches[index + 1], sources)
            returning = self._return(batch, wholes, len(sources), direction)
            if going is not None:
                yield from going()
            going = returning
        assert going is not None
        yield from going()

    def _send(
        self, batch: Sequence[Bucket], sources: Sequence[Source]
    ) -> Callable[[], list[Tensor | None]]:
        shards = [
            (self._routes[p], x)
            for bucket in batch
            for source in sources
            for subgroup in bucket.selected
            for p, x in zip(subgroup.parameters, source(subgroup), strict=True)
        ]
        return to_owners(shards, self.ranks)

    def _return(
        self,
        batch: Sequence[Bucket],
        wholes: Iterator[Tensor | None],
        sources: int,
        direction: Direction,
    ) -> Callable[[], Steps]:
        def arrived(subgroup: Subgroup) -> list[Tensor]:
            return [x for _, x in zip(subgroup.parameters, wholes, strict=False) if x is not None]

        found: list[tuple[Route, Tensor | None]] = []
        for bucket in batch:
            steps: Mapping[int, Sequence[Tensor | None]] = {}
            if bucket.curvature.is_held:
                matrices = [bucket.gather(arrived, are_whole=True) for _ in range(sources)]
                pairs = bucket.scatter(direction(bucket, *matrices), are_whole=True)
                steps = {n: own for n, (_, own) in enumerate(pairs)}
            else:
                for subgroup in bucket.selected * sources:
                    arrived(subgroup)
            for n, subgroup in enumerate(bucket.selected):
                routes = map(self._routes.__getitem__, subgroup.parameters)
                found += zip(routes, steps.get(n) or [None] * len(subgroup.places), strict=True)
        wait = from_owners(found, zeros(batch[0].curvature.parameter), self.ranks)

        def steps_here() -> Steps:
            shards = iter(wait())
            for bucket in batch:
                for subgroup in bucket.selected:
                    yield bucket, subgroup, [next(shards) for _ in subgroup.parameters]

        return steps_here

    def _sum_norms(self, buckets: Sequence[Bucket]) -> None:
        """`Bucket.measure` for them all, by one all-reduce. One of each chunk's holders counts."""
        sizes = [2 * len(b.blocks) * b.blocks[0].separate_layers for b in buckets]
        total = zeros(buckets[0].curvature.parameter, sum(sizes))
        for bucket, squares in zip(buckets, total.split(sizes), strict=True):
            of_gradients, of_momenta = squares.view(2, len(bucket.blocks), -1)
            for subgroup in bucket.selected:
                self._add_squares(of_gradients, bucket, subgroup, subgroup.gradients())
                self._add_squares(of_momenta, bucket, subgroup, subgroup.momenta())
        self.ranks.all_reduce_sum([total])
        for bucket, norms in zip(buckets, total.sqrt_().split(sizes), strict=True):
            bucket.norms = norms.to(working_dtype(bucket.curvature.parameter)).view(2, -1).unbind()

    def _add_squares(
        self, rows: Tensor, bucket: Bucket, subgroup: Subgroup, shards: Sequence[Tensor]
    ) -> None:
        for place, p, shard in zip(subgroup.places, subgroup.parameters, shards, strict=True):
            if self._routes[p].sends and bucket.layer.is_stack:
                squares = torch.linalg.vector_norm(shard, dim=(1, 2)).square_()
                rows[place, chunk_of(p).index[0]].add_(squares)
            elif self._routes[p].sends:
                rows[place].add_(torch.linalg.vector_norm(shard).square_())


def rounds(buckets: Sequence[Bucket]) -> Iterator[list[Bucket]]:
    """In each, every owner has about equally much, of one dtype, so that they all work at once."""
    found: dict[tuple[object, int], list[Bucket]] = {}
    taken: dict[tuple[object, int, object], int] = {}
    for bucket in buckets:
        first = bucket.curvature.parameter
        kind, size = working_dtype(first), first.numel() * len(bucket.blocks)
        keys = ((kind, n, bucket.curvature.owner) for n in count())
        key = next(k for k in keys if k not in taken or taken[k] + size <= ROUND_ELEMENTS)
        taken[key] = taken.get(key, 0) + size
        found.setdefault(key[:2], []).append(bucket)
    return iter(found.values())
