"""The processes that train one model together, and what they exchange."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ProcessGroup = Any
"""A `torch.distributed.ProcessGroup`, a class that builds without distributed support lack."""

BUCKET_BYTES = 2**25
_IN_FLIGHT = 2

_Transfer = tuple[Any, list[Tensor], Sequence[Tensor]]
"""A collective under way, the tensors that it is for, and where each one's result will be."""


class Ranks:
    """A process group, or this process alone, in which case nothing is sent.

    Every method is a collective: all ranks must call it in the same order, with the same shapes.
    """

    def __init__(self, group: ProcessGroup | None, size: int, rank: int) -> None:
        self._group, self.size, self.rank = group, size, rank

    def all_reduce_sum(self, tensors: Sequence[Tensor], symmetric: Collection[Tensor] = ()) -> None:
        """Replace each tensor by its sum over the ranks.

        Of those in the set `symmetric`, `[..., d, d]`, one triangle travels. Each bucket is on its
        way while the next is packed.
        """
        self._sum({None: tensors}, symmetric)

    def sum_to_owners(
        self, owned: Mapping[int, Sequence[Tensor]], symmetric: Collection[Tensor] = ()
    ) -> None:
        """`all_reduce_sum`, where only rank r gets the sums of `owned[r]`."""
        self._sum(owned, symmetric)

    def _sum(self, owned: Mapping[Any, Sequence[Tensor]], symmetric: Collection[Tensor]) -> None:
        if self.size == 1:
            return

        def start(owner: int | None, bucket: list[Tensor]) -> _Transfer:
            parts = [_triangle(x) if x in symmetric else x.flatten() for x in bucket]
            flat = torch.cat(parts)
            if owner is None:
                work = dist.all_reduce(flat, group=self._group, async_op=True)
            else:
                work = dist.reduce(flat, self._global(owner), group=self._group, async_op=True)
            results = flat.split([len(part) for part in parts])
            return (work, bucket, results) if owner in (None, self.rank) else (work, [], ())

        transfers = (start(r, bucket) for r, own in owned.items() for bucket in _buckets(own))
        for tensor, total in _arrivals(transfers):
            if tensor in symmetric:
                _fill_from_triangle(tensor, total)
            else:
                tensor.copy_(total.view_as(tensor))

    def broadcast_from_owners(self, owned: Sequence[Sequence[Tensor]]) -> None:
        """Overwrite the tensors in `owned[r]`, on every rank, with those of rank r."""
        if self.size == 1:
            return

        def start(owner: int, bucket: list[Tensor]) -> _Transfer:
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            work = dist.broadcast(flat, self._global(owner), self._group, async_op=True)
            return work, bucket, flat.split([tensor.numel() for tensor in bucket])

        transfers = (start(r, bucket) for r, own in enumerate(owned) for bucket in _buckets(own))
        for tensor, part in _arrivals(transfers):
            tensor.copy_(part.view_as(tensor))

    def all_gather(self, row: Tensor) -> Tensor:
        """`[ranks, *shape]`."""
        table = row.new_zeros(self.size, *row.shape)
        table[self.rank] = row
        self.all_reduce_sum([table])
        return table

    def all_to_all(self, flat: Tensor, sent: list[int], wanted: list[int]) -> tuple[Any, Tensor]:
        """Start it, with so many entries to and from each rank. Returns the work and the result."""
        received = flat.new_empty(sum(wanted))
        work = dist.all_to_all_single(received, flat, wanted, sent, self._group, async_op=True)
        return work, received

    def largest(self, value: int, device: torch.device) -> int:
        """The largest of the ranks' values."""
        return int(self.all_gather(torch.tensor(value, device=device)).max())

    def spread(self, whole: Tensor) -> Tensor:
        """A DTensor that is cut along the longest axis of what all hold. Nothing is sent."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        group: Any = self._group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, whole.device.type)
        axis = max(range(whole.dim()), key=whole.size)
        return DTensor.from_local(whole, mesh).redistribute(placements=[Shard(axis)])

    def places_of(self, global_ranks: Iterable[int]) -> list[int] | None:
        """Their ranks in this group, if all are in it."""
        members = [self._global(rank) for rank in range(self.size)]
        own = list(global_ranks)
        return list(map(members.index, own)) if set(own) <= set(members) else None

    @contextmanager
    def failing_together(self, device: torch.device) -> Iterator[None]:
        """If a ValueError ends the block on any rank, one does on all."""
        try:
            yield
        except ValueError:
            self.largest(self.rank + 1, device)
            raise
        if failed := self.largest(0, device):
            raise ValueError(f"Rank {failed - 1} has refused this, and its error says why.")

    def _global(self, rank: int) -> int:
        return rank if self._group is None else dist.get_global_rank(self._group, rank)

    def agree(self, facts: Mapping[str, object], seed: int, device: torch.device) -> int:
        """Raise on every rank unless all hold the same facts. Return the first rank's seed.

        The message has a fixed size, so this works where any other exchange would hang.
        """
        if self.size == 1:
            return seed
        digests, seeds = self.all_gather(
            torch.tensor([digest(facts), seed], device=device)
        ).T.tolist()
        if len(set(digests)) == 1:
            return int(seeds[0])
        everyone: list[Any] = [None] * self.size
        # NCCL sends objects by way of the current device, which the user need not have set.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            dist.all_gather_object(everyone, dict(facts), group=self._group)
        first, rank = everyone[0], next(r for r, d in enumerate(digests) if d != digests[0])
        other = everyone[rank]
        key = next(k for k in first | other if repr(first.get(k)) != repr(other.get(k)))
        raise RuntimeError(
            f"The ranks' optimizers differ: {key} is {first.get(key)!r} on rank 0 and "
            f"{other.get(key)!r} on rank {rank}. Build and load them alike on every rank, or pass "
            "process_group= with just the ranks that train this model. Ranks cannot divide one "
            "model's parameters, as under ZeroRedundancyOptimizer."
        )


ALONE = Ranks(None, 1, 0)


def digest(value: object) -> int:
    """56 bits that are the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Equal for equal tensors on any hardware, as it takes no sums. It waits for the device."""
    flat = (x.detach().flatten() for x in tensors if x.numel() and not x.is_meta)
    return digest([(x[:: len(x) // 64 + 1].tolist(), x.abs().max().item()) for x in flat])


def _arrivals(transfers: Iterable[_Transfer]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with its result. Transfers start as they are drawn, and few run at once."""
    transfers = iter(transfers)
    pending = deque(islice(transfers, _IN_FLIGHT))
    while pending:
        work, tensors, results = pending.popleft()
        work.wait()
        yield from zip(tensors, results, strict=True)
        pending.extend(islice(transfers, 1))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[object, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        key = tensor.dtype, tensor.device
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield bucket
        else:
            filling[key] = bucket, size + tensor.nbytes
    yield from (bucket for bucket, _ in filling.values())


def _triangle(matrices: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(*matrices.shape[-2:], device=matrices.device)
    return matrices[..., rows, columns].flatten()


def _fill_from_triangle(matrices: Tensor, triangle: Tensor) -> None:
    rows, columns = torch.tril_indices(*matrices.shape[-2:], device=matrices.device)
    values = triangle.view(*matrices.shape[:-2], -1)
    matrices[..., rows, columns] = matrices[..., columns, rows] = values
