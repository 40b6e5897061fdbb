"""Poisson sampling, and a record of the batch that was drawn for each step."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from kfacopt.distributed.ranks import digest
from kfacopt.inputs import leaves_of, parts_of, with_parts
from kfacopt.isolation import host_streams_seeded, own_stream
from kfacopt.privacy.entropy import secret_generator
from kfacopt.privacy.examples import Examples


@dataclass
class Draw:
    """One step's batch."""

    size: int
    is_fetched: bool = False


class Draws:
    """Those that wait for their steps. Workers draw ahead, and a resumed run skips some."""

    def __init__(self) -> None:
        self.queue: deque[Draw] = deque()

    def current(self) -> Draw | None:
        while self.queue and not self.queue[0].is_fetched:
            self.queue.popleft()
        return self.queue[0] if self.queue else None

    def end_step(self) -> bool:
        """Whether the step had a batch drawn for it."""
        return self.current() is not None and bool(self.queue.popleft())


class _Indices(list[int]):
    """They mark their draw as fetched when they are read, or sent to a worker."""

    def __init__(self, indices: Sequence[int], draw: Draw) -> None:
        super().__init__(indices)
        self._draw = draw

    def __iter__(self) -> Iterator[int]:
        self._draw.is_fetched = True
        return super().__iter__()

    def __len__(self) -> int:
        self._draw.is_fetched = True
        return super().__len__()

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return list, ([index for index in self],)  # noqa: C416


@dataclass
class PoissonBatches:
    """`steps` batches in `parts` lists. Each index is in each batch with probability `rate`."""

    indices: range
    rate: float
    steps: int
    parts: int
    draws: Draws

    def __len__(self) -> int:
        return self.steps * self.parts

    def __iter__(self) -> Iterator[list[int]]:
        self.draws.queue.clear()
        cpu = torch.device("cpu")
        for _ in range(self.steps):
            values = torch.empty(len(self.indices), dtype=torch.float64, device=cpu)
            values.uniform_(generator=secret_generator(cpu))
            batch = [self.indices[i] for i in (values < self.rate).nonzero().flatten().tolist()]
            self.draws.queue.append(draw := Draw(len(batch)))
            for start, end in pairwise(len(batch) * n // self.parts for n in range(self.parts + 1)):
                yield _Indices(batch[start:end], draw)


@dataclass
class Collate:
    """Gives an empty batch the structure of a full one, or collates each example alone."""

    collate: Callable[[list[Any]], Any]
    dataset: Any
    alone: bool

    def __call__(self, examples: list[Any]) -> Any:
        if self.alone:
            return Examples(self.collate([example]) for example in examples)
        if examples:
            return self.collate(examples)
        return _emptied(*(self.collate([self.dataset[0] for _ in range(n)]) for n in (1, 2)))


def _emptied(one: Any, two: Any) -> Any:
    """Whatever is longer in a batch of two than in a batch of one is cut to nothing."""
    if isinstance(one, list | tuple) and len(one) != len(two):
        return type(one)()
    if isinstance(one, torch.nn.utils.rnn.PackedSequence):
        return type(one)(one.data[:0], one.batch_sizes[:0])
    if hasattr(one, "shape"):
        sizes = zip(one.shape, two.shape, strict=False)
        return one[tuple(slice(None if size == other else 0) for size, other in sizes)]
    if (parts := parts_of(one)) is not None:
        others = parts_of(two) or {}
        return with_parts(one, {key: _emptied(x, others[key]) for key, x in parts.items()})
    if not isinstance(one, int | float | str | list | tuple | None):
        raise TypeError(
            f"The batch that was drawn is empty, and a {type(one).__name__} cannot be emptied. Let "
            "collate_fn return tensors in containers, or pass alone=True."
        )
    return one


def describe_data(dataset: Any) -> tuple[int, int]:
    """Its length, and a digest of some examples that is the same wherever their order is."""

    def read(index: int) -> list[object]:
        with own_stream(0, ()), host_streams_seeded():
            leaves = leaves_of(dataset[index])
        return [x.tolist() if hasattr(x, "tolist") else x for x in leaves if _has_value(x)]

    indices = range(0, len(dataset), len(dataset) // 16 + 1)
    first, again = (digest(list(map(read, indices))) for _ in range(2))
    return len(dataset), first if first == again else 0  # it has randomness of its own


def _has_value(x: Any) -> bool:
    """Other objects print their address."""
    return isinstance(x, int | float | str | bytes | list | tuple) or hasattr(x, "tolist")
