"""The processes that train one model together, and what they exchange."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, repeat, starmap
from types import MappingProxyType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ProcessGroup = Any
"""A `torch.distributed.ProcessGroup`, or the word `"all"` or `"alone"`."""

BUCKET_BYTES = 2**25
_IN_FLIGHT = 2

_Transfer = tuple[Any, list[Tensor], Sequence[Tensor]]
"""A collective's async work handle, its tensors, and the buffers that will hold their results."""


class Ranks:
    """`Ranks` is a process group, or this process alone, in which case nothing is sent.

    Every method is a collective: all ranks must call it in the same order, with the same shapes.
    """

    def __init__(self, group: ProcessGroup | None, size: int, rank: int) -> None:
        self._group, self.size, self.rank = group, size, rank

    def all_reduce_sum(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        self.sum_to_owners(zip(repeat(None), tensors))

    def sum_to_owners(
        self, owned: Iterable[tuple[int | None, Tensor]], symmetric: Collection[Tensor] = ()
    ) -> None:
        """Replace each tensor by its sum over the ranks, on its owner, or on all if that is None.

        Only one triangle is sent of a tensor in the set `symmetric`, `[..., d, d]`. Each bucket is
        sent while the next is packed.
        """

        def start(owner: int | None, bucket: list[Tensor]) -> _Transfer:
            parts = [_triangle(x) if x in symmetric else x.flatten() for x in bucket]
            flat = torch.cat(parts)
            if owner is None:
                work = dist.all_reduce(flat, group=self._group, async_op=True)
            else:
                work = dist.reduce(flat, self._global(owner), group=self._group, async_op=True)
            results = flat.split([len(part) for part in parts])
            return (work, bucket, results) if owner in (None, self.rank) else (work, [], ())

        for tensor, total in _completed(starmap(start, _buckets(owned))) if self.size > 1 else ():
            if tensor in symmetric:
                _fill_from_triangle(tensor, total)
            else:
                tensor.copy_(total.view_as(tensor))

    def broadcast_from_owners(self, owned: Iterable[tuple[int, Tensor]]) -> None:
        """Overwrite each tensor, on every rank, with its owner's."""

        def start(owner: int, bucket: list[Tensor]) -> _Transfer:
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            work = dist.broadcast(flat, self._global(owner), self._group, async_op=True)
            return work, bucket, flat.split([tensor.numel() for tensor in bucket])

        for tensor, part in _completed(starmap(start, _buckets(owned))) if self.size > 1 else ():
            tensor.copy_(part.view_as(tensor))

    def divide(
        self, costs: Sequence[Sequence[float]], fixed: Mapping[int, int] = MappingProxyType({})
    ) -> list[int]:
        """Return a rank for each job, the same on all ranks. Nothing is sent.

        The largest goes first, to the rank whose greatest share of any cost then stays the least.

        Args:
            costs: Each job's costs, of one kind or of several, such as memory and work.
            fixed: The ranks of the jobs that have one already, by their index.
        """
        if self.size == 1 or not costs:
            return [0] * len(costs)
        shares = torch.tensor(costs, dtype=torch.float64, device="cpu")
        shares /= shares.sum(0).clamp_min(1)
        loads, chosen = shares.new_zeros(self.size, shares.shape[1]), dict(fixed)
        order = sorted(range(len(costs)), key=lambda n: (n not in fixed, -float(shares[n].max())))
        for job in order:
            rank = chosen.setdefault(job, int((loads + shares[job]).amax(1).argmin()))
            loads[rank] += shares[job]
        return [chosen[job] for job in range(len(costs))]

    def any(self, flags: list[bool], device: torch.device) -> list[bool]:
        """Return whether each flag is set on any rank."""
        if self.size == 1:
            return flags
        self.all_reduce_sum([counts := torch.tensor(flags, dtype=torch.long, device=device)])
        return [bool(count) for count in counts.tolist()]

    def all_gather(self, row: Tensor) -> Tensor:
        """Return every rank's `row`, stacked as `[ranks, *shape]`."""
        table = row.new_zeros(self.size, *row.shape)
        table[self.rank] = row
        self.all_reduce_sum([table])
        return table

    def all_to_all(self, flat: Tensor, sent: list[int], wanted: list[int]) -> tuple[Any, Tensor]:
        """Start an all-to-all with these lengths for each rank. Return the work and its result."""
        received = flat.new_empty(sum(wanted))
        work = dist.all_to_all_single(received, flat, wanted, sent, self._group, async_op=True)
        return work, received

    def largest(self, value: int, device: torch.device) -> int:
        """Return the largest of the ranks' values."""
        return int(self.all_gather(torch.tensor(value, device=device)).max())

    def spread(self, whole: Tensor) -> Tensor:
        """Return a DTensor of `whole`, which all ranks hold, cut along its longest axis."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        group: Any = self._group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, whole.device.type)
        axis = max(range(whole.dim()), key=whole.size)
        return DTensor.from_local(whole, mesh).redistribute(placements=[Shard(axis)])

    def group_ranks_of(self, global_ranks: Sequence[int]) -> list[int] | None:
        """Return the group ranks of these global ranks, or None if any is outside the group."""
        members = (
            [self._global(n) for n in range(self.size)] if self.size > 1 else [dist.get_rank()]
        )
        return list(map(members.index, global_ranks)) if set(global_ranks) <= set(members) else None

    @contextmanager
    def failing_together(self, device: torch.device) -> Iterator[None]:
        """Raise ValueError on every rank if the body raises it on any."""
        try:
            yield
        except ValueError:
            self.largest(self.rank + 1, device)
            raise
        if failed := self.largest(0, device):
            raise ValueError(f"Rank {failed - 1} has refused this, and its error says why.")

    def agree(self, facts: Mapping[str, object], seed: int, device: torch.device) -> int:
        """Raise on every rank unless all hold the same facts. Return the first rank's seed.

        The message has a fixed size, so this works where any other exchange would hang.
        """
        if self.size == 1:
            return seed
        message = torch.tensor([digest(facts), seed], device=device)
        digests, seeds = self.all_gather(message).T.tolist()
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
            f"The ranks differ: {key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on "
            f"rank {rank}. Build and load everything alike on every rank, or pass process_group= "
            'with just the ranks that have this model, or "alone". Ranks cannot divide one '
            "model's parameters, as under ZeroRedundancyOptimizer."
        )

    def _global(self, rank: int) -> int:
        return rank if self._group is None else dist.get_global_rank(self._group, rank)


ALONE = Ranks(None, 1, 0)


def digest(value: object) -> int:
    """Return a 56-bit hash of the value's `repr`, which is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7], "big")


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Return a hash of the tensors that takes no sums, so all hardware agrees. It synchronizes."""
    flat = (x.detach().flatten() for x in tensors if x.numel() and not x.is_meta)
    return digest([(x[:: len(x) // 64 + 1].tolist(), x.abs().max().item()) for x in flat])


def _completed(transfers: Iterable[_Transfer]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each tensor with its result. Only a few transfers are in flight at a time."""
    transfers = iter(transfers)
    pending = deque(islice(transfers, _IN_FLIGHT))
    while pending:
        work, tensors, results = pending.popleft()
        work.wait()
        yield from zip(tensors, results, strict=True)
        pending.extend(islice(transfers, 1))


def _buckets(owned: Iterable[tuple[Any, Tensor]]) -> Iterator[tuple[Any, list[Tensor]]]:
    """Yield lists of tensors that have one owner, dtype and device, each with that owner."""
    filling: dict[tuple[Any, ...], tuple[list[Tensor], int]] = {}
    for owner, tensor in owned:
        key = owner, tensor.dtype, tensor.device
        bucket, size = filling.pop(key, ([], 0))
        bucket.append(tensor)
        if size + tensor.nbytes >= BUCKET_BYTES:
            yield owner, bucket
        else:
            filling[key] = bucket, size + tensor.nbytes
    yield from ((key[0], bucket) for key, (bucket, _) in filling.items())


def _triangle(matrices: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(*matrices.shape[-2:], device=matrices.device)
    return matrices[..., rows, columns].flatten()


def _fill_from_triangle(matrices: Tensor, triangle: Tensor) -> None:
    rows, columns = torch.tril_indices(*matrices.shape[-2:], device=matrices.device)
    values = triangle.view(*matrices.shape[:-2], -1)
    matrices[..., rows, columns] = matrices[..., columns, rows] = values
