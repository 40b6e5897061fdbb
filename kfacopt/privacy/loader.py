"""Draws Poisson-sampled batches, fetches each example on its own, and matches batches to steps."""

import math
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from kfacopt.containers import leaves_of
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import digest
from kfacopt.isolation import seeded_host_streams, seeded_streams
from kfacopt.privacy.examples import Examples, join_examples
from kfacopt.privacy.noise import secret_streams

_ONE_STEP_EACH = (
    "Give each of the loader's batches, whole, to backward once, and then call step(), even if it "
    "is empty. To leave an example out, let loss_of return zero. To accumulate, pass "
    "accumulation_steps= to the loader. To resume or to prefetch, use one loader with steps=. "
    "To evaluate, use an ordinary DataLoader."
)


class Fetcher:
    """A fetcher turns a batch's indices into batches of one example, and those into one batch."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], alone: bool) -> None:
        self.dataset, self._collate, self._alone = dataset, collate, alone
        self.template: Any = None
        """The first example, fetched once a pass. Only tensors of its shapes are joined."""

    def singles(self, indices: list[int]) -> list[Any]:
        with secret_streams(()):
            return [self._collate(self._fetch(index)) for index in indices]

    def join(self, singles: list[Any]) -> Any:
        if self._alone:
            return Examples(singles)
        if self.template is None:
            (self.template,) = self.singles([0])
        return join_examples(singles, self.template)

    def length_and_digest(self) -> tuple[int, int]:
        """Return the length, and a digest of some examples that differs if their order does."""

        def read(index: int) -> list[object]:
            with seeded_streams(0, ()), seeded_host_streams(0, 0):
                leaves = leaves_of(self._fetch(index))
            values = (x.tolist() if hasattr(x, "tolist") else x for x in leaves)
            # Other objects print their address, which differs between processes.
            return [x for x in values if isinstance(x, int | float | str | bytes | list | tuple)]

        length = len(self.dataset)
        indices = range(0, length, length // 16 + 1)
        first, again = (digest(list(map(read, indices))) for _ in range(2))
        return length, first if first == again else 0  # a random data set cannot be compared

    def _fetch(self, index: int) -> Any:
        """Return what a `DataLoader` would give its `collate_fn` for a batch of this example."""
        fetch_many = getattr(self.dataset, "__getitems__", None)
        return fetch_many([index]) if fetch_many else [self.dataset[index]]


class DatasetProxy:
    """This proxy for the data set makes a `DataLoader` fetch each example separately."""

    _fetcher: Fetcher

    def __init__(self, fetcher: Fetcher) -> None:
        vars(self)["_fetcher"] = fetcher

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return self._fetcher.singles(indices)

    def __len__(self) -> int:
        return len(self._fetcher.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._fetcher.dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # pickle asks for these before there is a fetcher
            raise AttributeError(name)
        return getattr(self._fetcher.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher.dataset, name, value)


@dataclass
class Draw:
    """A draw describes the batch that was sampled for one step."""

    size: int
    ranks: int
    """The number of ranks that the data set was divided among."""
    is_fetched: bool = False


class Draws:
    """This queues the batches that have been drawn and wait for their steps.

    A loop may move, reshape or index with a batch, so it is recognised by its size. Workers draw
    ahead, and frameworks resume by dropping draws that were never fetched.
    """

    def __init__(self) -> None:
        self.queue: deque[Draw] = deque()
        self.dataset_digest: object = None
        """The data set's length and digest, which the ranks compare if there are several."""
        self._shapes: dict[object, list[int]] = {}
        self._steps = 0
        """How many steps the pass over the loader has had."""
        self._is_one_step_a_pass = False
        """Whether the loop takes each batch from a new pass, as with `next(iter(loader))`."""

    def restart(self) -> None:
        """Forget what an earlier pass over a loader left."""
        skips = self._is_one_step_a_pass and not self._steps and self.current() is not None
        self.queue.clear()
        if skips:
            raise RuntimeError(f"The last batch that was drawn had no step. {_ONE_STEP_EACH}")
        if self._steps > 1:  # shapes that held for a pass may change with the epoch
            self._shapes.clear()
        if self._steps:
            self._is_one_step_a_pass, self._steps = self._steps == 1, 0

    def current(self) -> Draw | None:
        while self.queue and not self.queue[0].is_fetched:
            self.queue.popleft()
        return self.queue[0] if self.queue else None

    def check_batch(self, batch: Any, examples: int, function: object) -> None:
        """Raise unless the loader can have drawn the batch. `examples` is the step's total."""
        if (draw := self.current()) is None:
            return
        if examples > draw.size:
            raise _mismatch(examples, draw)
        leaves = list(leaves_of(batch))
        for position, leaf in enumerate(leaves):
            shape = list(getattr(leaf, "shape", ()))[1:]
            key = function, len(leaves), position
            if shape and self._shapes.setdefault(key, shape) != shape:
                raise ValueError(
                    f"The examples' shape has changed from {self._shapes[key]} to {shape}. If the "
                    "loop pads or trims a batch, one example changes the others. Leave that to "
                    "collate_fn or to loss_of. If the data set varies it, pass alone=True."
                )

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
        """Remove the step's draw from the queue, and return whether there was one."""
        self._steps += 1
        return self.current() is not None and bool(self.queue.popleft())


class _Indices(list[int]):
    """These indices mark their draw as fetched when they are read, or sent to a worker."""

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
    """This batch sampler puts each example in each batch with probability `rate`.

    Each of its `steps` batches comes in `parts` lists of indices, from this rank's share.
    """

    fetcher: Fetcher
    rate: float
    steps: int
    parts: int
    draws: Draws
    placement: Placement

    def __len__(self) -> int:
        return self.steps * self.parts

    def __iter__(self) -> Iterator[list[int]]:
        self.draws.restart()
        self.fetcher.template = None
        ranks = self.placement.known_ranks()  # only now, as frameworks make the process group late
        if ranks.size > 1:
            self.draws.dataset_digest = self.fetcher.length_and_digest()
        share = range(ranks.rank, len(self.fetcher.dataset), ranks.size)
        for _ in range(self.steps):
            batch = list(_poisson_sample(share, self.rate))
            self.draws.queue.append(draw := Draw(len(batch), ranks.size))
            for start, end in pairwise(len(batch) * n // self.parts for n in range(self.parts + 1)):
                yield _Indices(batch[start:end], draw)


def _poisson_sample(indices: range, rate: float) -> Iterator[int]:
    """Yield each index with probability `rate`. The gaps between them are geometric."""
    generator, position = secrets.SystemRandom(), -1
    hazard = math.inf if rate == 1 else -math.log1p(-rate)
    while (position := position + 1 + int(generator.expovariate(hazard))) < len(indices):
        yield indices[position]


def _mismatch(examples: int, draw: Draw) -> RuntimeError:
    return RuntimeError(
        f"This step has {examples} examples, but {draw.size} were drawn for it. {_ONE_STEP_EACH}"
    )
