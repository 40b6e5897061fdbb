"""One call of a layer, read as A and B a few samples at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kfacopt.devices import working_dtype
from kfacopt.layers.base import Layer
from kfacopt.layers.rows import LazyRows, Rows, dense, take, with_ones

CHUNK_ELEMENTS = 2**22
"""About the most numbers that a chunk's A and B hold, unless one sample has more."""


@dataclass(eq=False)
class Call:
    """A call pairs what a layer captured going forward with the gradient at its output."""

    layer: Layer
    captured: Sequence[Tensor]
    grad: Tensor
    group: int | None = None
    """The one matrix of a stack that it used. A and B then have one group."""
    padding: Tensor | None = None
    """A mask, `[N, T]`, of the rows that are known to be padding."""

    @cached_property
    def activations(self) -> LazyRows:
        return self.layer.activations(*self.captured)

    @cached_property
    def backprops(self) -> LazyRows:
        return self.layer.backprops(self.grad)

    @property
    def samples(self) -> int:
        return self.backprops.shape[0]

    @property
    def positions(self) -> int:
        return self.backprops.shape[2]


@dataclass(frozen=True)
class Chunk:
    """A chunk is some samples of a call, at all positions or at a random subset, `[n, t]`."""

    call: Call
    samples: slice
    positions: Tensor | None

    @property
    def weight(self) -> float:
        """How many of the call's rows each row here stands for."""
        share = 1.0 if self.positions is None else self.call.positions / self.positions.shape[1]
        return share * (self.samples.step or 1)

    def select(self, rows: LazyRows) -> Rows:
        """Return this chunk's part of any rows of the call, in the working dtype."""
        dtype = working_dtype(self.call.layer.parameters[0])
        return take(rows, self.samples, self.positions, dtype)

    def a(self) -> Rows:
        """Return A, `[n, G, t, I]`, with the bias's column of ones."""
        layer = self.call.layer
        if layer.weight is None:
            return torch.ones_like(self.b()[..., :1])
        rows = self.select(self.call.activations)
        return rows if layer.bias is None else with_ones(dense(rows))

    def b(self) -> Tensor:
        """Return B, `[n, G, t, O]`, times `√weight` so that sums of its squares are unbiased."""
        rows = dense(self.select(self.call.backprops))
        return rows if self.weight == 1 else rows * math.sqrt(self.weight)


def chunks(
    calls: Sequence[Call],
    most_rows: Callable[[Layer], int | None] = lambda layer: None,
    generator: torch.Generator | None = None,
    elements: int | None = None,
) -> Iterator[list[Chunk]]:
    """Yield chunks of calls that share a weight. Each list has the same samples of every call.

    Calls with different numbers of samples, or of different experts, go separately.

    Args:
        most_rows: About how many of a call's rows to take, or None for all. Positions are left out
            first, and whole samples only if one position of each would be too many.
        elements: About the most numbers in a chunk. The default is `CHUNK_ELEMENTS`.
    """
    by_size: dict[tuple[int, int | None], list[Call]] = {}
    for call in calls:
        if call.samples and call.positions:
            by_size.setdefault((call.samples, call.group), []).append(call)
    for (size, _), joined in by_size.items():
        limits = [most_rows(call.layer) for call in joined]
        picks = [(c, _pick_positions(c, n, generator)) for c, n in zip(joined, limits, strict=True)]
        per_sample = sum(_elements_per_sample(call, positions) for call, positions in picks)
        # A chunk that adds to a whole matrix should be no smaller than that matrix.
        least = min(2 * math.prod(joined[0].layer.shape), CHUNK_ELEMENTS)
        length = max(1, max(elements or CHUNK_ELEMENTS, least) // per_sample)
        stride = min(_stride(size, call, n) for call, n in zip(joined, limits, strict=True))
        first = 0 if generator is None else generator.initial_seed() % stride
        for start in range(first, size, length * stride):
            part = slice(start, start + length * stride, stride)
            yield [Chunk(call, part, None if at is None else at[part]) for call, at in picks]


def _stride(samples: int, call: Call, most: int | None) -> int:
    """Return the stride over the samples. It is 1 for images, whose pixels are subsampled."""
    return 1 if most is None or call.layer.sliding else max(1, math.ceil(samples / most))


def _elements_per_sample(call: Call, positions: Tensor | None) -> int:
    groups, outputs, inputs = call.layer.shape
    if call.captured and not call.captured[0].is_floating_point():
        inputs = 1
    rows = call.positions if positions is None else positions.shape[1]
    return (groups if call.group is None else 1) * rows * (outputs + inputs)


def _pick_positions(
    call: Call, most: int | None, generator: torch.Generator | None
) -> Tensor | None:
    """Return evenly spaced positions from a random start for each sample, or None for all."""
    if most is None:
        return None
    total, count, device = call.positions, math.ceil(most / call.samples), call.grad.device
    if count >= total:
        return None
    source = device if generator is None else generator.device
    starts = torch.randint(total, (call.samples, 1), generator=generator, device=source)
    return (starts.to(device) + torch.arange(count, device=device) * total // count) % total
