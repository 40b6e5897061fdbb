"""Draws Poisson-sampled batches, and checks that each step is given the one drawn for it."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import digest
from kfacopt.inputs import leaves_of
from kfacopt.isolation import host_streams_seeded, own_stream
from kfacopt.privacy.examples import Examples, joined, tensor_shapes

_ONE_STEP_EACH = (
    "Give each of the loader's batches, whole, to backward once, and then call step(), even if it "
    "is empty. To leave an example out, let loss_of return zero. To accumulate, pass "
    "accumulation_steps= to the loader. To resume or to prefetch, use one loader with steps=."
)


@dataclass
class Draw:
    """One step's batch."""

    size: int
    ranks: int
    """The number of ranks that the data set was divided among."""
    is_fetched: bool = False


class Draws:
    """The batches that wait for their steps, in order.

    A loop may move, reshape or index with a batch, so it is recognised by its size. Workers draw
    ahead, and frameworks resume by dropping draws that were never fetched.
    """

    def __init__(self) -> None:
        self.queue: deque[Draw] = deque()
        self.data: object = None
        """On several ranks, what tells this rank's data set from another."""
        self._shapes: object = None

    def restart(self) -> None:
        """Forget what an earlier pass over a loader left."""
        self.queue.clear()
        self._shapes = None

    def current(self) -> Draw | None:
        while self.queue and not self.queue[0].is_fetched:
            self.queue.popleft()
        return self.queue[0] if self.queue else None

    def check_batch(self, batch: Any, examples: int) -> None:
        """Raise unless the batch can have been drawn. It brings the step to `examples`."""
        if (draw := self.current()) is None:
            return
        if examples > draw.size:
            raise _mismatch(examples, draw)
        if (shapes := tensor_shapes(batch)) and self._shapes not in (None, shapes):
            raise ValueError(
                f"The examples' shapes have changed from {self._shapes} to {shapes}. If the loop "
                "pads or trims a batch, one example changes the others. Leave that to the loader's "
                "collate_fn, or do it within loss_of."
            )
        self._shapes = shapes or self._shapes

    def check_step(self, examples: int, ranks: int) -> None:
        """Raise unless the step has all of the batch that was drawn for it, if one was."""
        if (draw := self.current()) is not None and examples != draw.size:
            raise _mismatch(examples, draw)
        if draw is not None and draw.ranks != ranks:
            raise RuntimeError(
                f"This batch was drawn for {draw.ranks} rank(s), but there are {ranks}. Make the "
                "process group before you iterate over the loader."
            )

    def end_step(self) -> bool:
        """Return whether a batch was drawn for the step."""
        return self.current() is not None and bool(self.queue.popleft())


def _mismatch(examples: int, draw: Draw) -> RuntimeError:
    return RuntimeError(
        f"This step has {examples} examples, but {draw.size} were drawn for it. {_ONE_STEP_EACH}"
    )


class _Indices(list[int]):
    """These mark their draw as fetched when they are read, or sent to a worker."""

    def __init__(self, indices: Sequence[int], draw: Draw) -> None:
        super().__init__(indices)
        self._draw = draw

    def __iter__(self) -> Iterator[int]:
        self._draw.is_fetched = True
        return super().__iter__()

    def __reduce__(self) -> tuple[type, tuple[list[int]]]:
        return list, ([index for index in self],)  # noqa: C416


@dataclass
class PoissonBatches:
    """A batch sampler that puts each example in each batch with probability `rate`.

    Each of its `steps` batches comes in `parts` lists of indices, from this rank's share.
    """

    dataset: Any
    rate: float
    steps: int
    parts: int
    draws: Draws
    placement: Placement

    def __len__(self) -> int:
        return self.steps * self.parts

    def __iter__(self) -> Iterator[list[int]]:
        self.draws.restart()
        ranks = self.placement.ranks  # only now, as frameworks make the process group late
        if ranks.size > 1:
            self.draws.data = _describe(self.dataset)
        share = range(ranks.rank, len(self.dataset), ranks.size)
        for _ in range(self.steps):
            batch = list(_poisson_sample(share, self.rate))
            self.draws.queue.append(draw := Draw(len(batch), ranks.size))
            for start, end in pairwise(len(batch) * n // self.parts for n in range(self.parts + 1)):
                yield _Indices(batch[start:end], draw)


def _poisson_sample(indices: range, rate: float) -> Iterator[int]:
    """Yield each index with probability `rate`. The gaps between them are geometric."""
    generator, place = secrets.SystemRandom(), -1
    hazard = math.inf if rate == 1 else -math.log1p(-rate)
    while (place := place + 1 + int(generator.expovariate(hazard))) < len(indices):
        yield indices[place]


class OneAtATime:
    """A data set that fetches and collates each of another's examples as a batch of its own.

    So neither a batched transform nor `collate` can pad or scale one example by another.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], alone: bool) -> None:
        self.dataset, self._collate, self._alone = dataset, collate, alone
        self._template: Any = None

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._collate(_fetch(self.dataset, index))

    def join(self, singles: list[Any]) -> Any:
        """Make one batch of the examples. This is the `DataLoader`'s `collate_fn`."""
        if self._alone:
            return Examples(singles)
        if self._template is None:
            self._template = self[0]
        return joined(singles, self._template)


def _fetch(dataset: Any, index: int) -> Any:
    """Return what a `DataLoader` would give its `collate_fn` for a batch of this one example."""
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many([index]) if fetch_many else [dataset[index]]


def _describe(dataset: Any) -> tuple[int, int]:
    """Return the length, and a digest of some examples that differs if their order does."""

    def read(index: int) -> list[object]:
        with own_stream(0, ()), host_streams_seeded():
            leaves = leaves_of(_fetch(dataset, index))
        return [x.tolist() if hasattr(x, "tolist") else x for x in leaves if _has_value(x)]

    indices = range(0, len(dataset), len(dataset) // 16 + 1)
    first, again = (digest(list(map(read, indices))) for _ in range(2))
    return len(dataset), first if first == again else 0  # it has randomness of its own


def _has_value(leaf: Any) -> bool:
    """Other objects print their address."""
    return isinstance(leaf, int | float | str | bytes | list | tuple) or hasattr(leaf, "tolist")
