"""Brings each bucket's matrices to the rank that works out its step, and that step back.

KAISA (Pauloski et al., 2021) and Distributed Shampoo (Shi et al., 2023) divide their work so. A
whole matrix reaches its owner by an all-to-all, as in Dion's Muon (Ahn et al., 2025).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import working_dtype, zeros
from kfacopt.distributed.ranks import Ranks
from kfacopt.distributed.transfer import Pending, Route, from_owners, to_owners
from kfacopt.preconditioners.bucket import Bucket, Direction, Exchange, Source, Steps

ROUND_ELEMENTS = 2**24
"""The most weights that an owner works on in one round, unless a single bucket has more."""


class OwnerExchange(Exchange):
    """This exchange computes a bucket's step on its owner. Shards are sent there and back.

    Args:
        routes: The route of each sharded parameter.
    """

    def __init__(self, ranks: Ranks, routes: Mapping[Tensor, Route]) -> None:
        self._ranks, self._routes = ranks, routes

    def steps(self, buckets: Sequence[Bucket], source: Source, direction: Direction) -> Steps:
        routed = [bucket for bucket in buckets if bucket.subgroups[0].is_sharded]
        local = [bucket for bucket in buckets if bucket.is_held and bucket not in routed]
        yield from super().steps(local, source, direction)
        if not routed:
            return
        self._measure(routed)
        # Each round's computation overlaps with the transfers of the next round and the last.
        batches = rounds(routed)
        wait_for_wholes = self._send(batches[0], source)
        wait_for_steps: Callable[[], Iterable[Any]] = tuple
        for batch, following in zip(batches, [*batches[1:], None], strict=True):
            wholes = wait_for_wholes()
            if following:
                wait_for_wholes = self._send(following, source)
            returning = self._compute_steps(batch, wholes, direction)
            yield from wait_for_steps()
            wait_for_steps = returning
        yield from wait_for_steps()

    def share_weights(self, buckets: Sequence[Bucket]) -> None:
        """Broadcast the weights that are not sharded, as only their owners have stepped them."""
        self._ranks.broadcast_from_owners(
            (bucket.owner, parameter)
            for bucket in buckets
            for subgroup in bucket.selected
            for parameter in subgroup.parameters
            if bucket.owner is not None and not subgroup.is_sharded
        )

    def total(self, terms: Sequence[Tensor], like: Tensor) -> Tensor:
        self._ranks.all_reduce_sum([total := super().total(terms, like)])
        return total

    def _send(self, batch: Sequence[Bucket], source: Source) -> Pending:
        shards = {
            self._routes[parameter]: shard
            for bucket in batch
            for subgroup in bucket.selected
            for parameter, shard in zip(subgroup.parameters, source(bucket, subgroup), strict=True)
        }
        return to_owners(shards, self._ranks)

    def _compute_steps(
        self, batch: Sequence[Bucket], wholes: Mapping[Route, Tensor], direction: Direction
    ) -> Callable[[], Steps]:
        """Compute the steps and start sending them. The result waits for this rank's shards."""
        routes = {
            bucket: [[self._routes[p] for p in subgroup.parameters] for subgroup in bucket.selected]
            for bucket in batch
        }
        steps: dict[Route, Tensor] = {}
        for bucket in (bucket for bucket in batch if bucket.is_held):
            matrices = bucket.stack([[wholes[route] for route in x] for x in routes[bucket]])
            parts = bucket.unstack(direction(bucket, matrices))
            steps.update(zip(chain(*routes[bucket]), chain(*parts), strict=True))
        every = [route for bucket in batch for route in chain(*routes[bucket])]
        pending = from_owners(every, steps, zeros(batch[0].members[0].parameter), self._ranks)

        def steps_here() -> Steps:
            shards = pending()
            for bucket in batch:
                for subgroup, its_routes in zip(bucket.selected, routes[bucket], strict=True):
                    yield bucket, subgroup, [shards[route] for route in its_routes]

        return steps_here

    def _measure(self, buckets: Sequence[Bucket]) -> None:
        """Set the buckets' `norms` by one all-reduce. A replicated shard is counted once."""
        totals = {
            bucket: zeros(first.parameter, 2, len(bucket.members), first.layer.separate_layers)
            for bucket in buckets
            for first in bucket.members[:1]
        }
        for bucket, total in totals.items():
            axes = (1, 2) if bucket.layer.is_stack else None
            for subgroup in bucket.selected:
                pairs = zip(subgroup.gradients(), subgroup.momenta(), strict=True)
                for place, p, pair in zip(subgroup.places, subgroup.parameters, pairs, strict=True):
                    if (route := self._routes[p]).sends:
                        norms = torch.stack([torch.linalg.vector_norm(x, dim=axes) for x in pair])
                        total[:, place, route.shard.index[0] if axes else 0].add_(norms.square_())
        self._ranks.all_reduce_sum(list(totals.values()))
        for bucket, total in totals.items():
            bucket.norms = total.sqrt_().view(2, -1).unbind()


def rounds(buckets: Sequence[Bucket]) -> list[list[Bucket]]:
    """Return batches in which every owner has about equally much, of one dtype, to work on."""
    batches: dict[tuple[object, int], list[Bucket]] = {}
    taken: dict[tuple[object, int, object], int] = {}
    for bucket in buckets:
        first = bucket.members[0].parameter
        size = first.numel() * len(bucket.members)
        keys = ((working_dtype(first), n, bucket.owner) for n in count())
        key = next(k for k in keys if k not in taken or taken[k] + size <= ROUND_ELEMENTS)
        taken[key] = taken.get(key, 0) + size
        batches.setdefault(key[:2], []).append(bucket)
    return list(batches.values())
