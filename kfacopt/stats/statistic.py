"""The base classes of all statistics."""

from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

from kfacopt.contractions import join
from kfacopt.devices import working_dtype
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Chunk
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.rows import dense
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Recorder

MAX_BYTES = 2**32


class Statistic:
    """Subclass this and define `add` for a statistic of your own.

    Args:
        max_bytes: A result that would take more memory than this, 4 GiB by default, is refused
            before it is allocated.
    """

    _max_bytes: float = MAX_BYTES
    _needs_samples: ClassVar[bool] = True
    """Whether it is wrong unless every row belongs to one sample."""
    _one_pass: ClassVar[bool] = False
    """Whether it needs exactly one gradient for each sample, and so one backward pass."""
    _passes = 0
    _names: dict[Tensor, str]
    _matrices: list[WeightMatrix]

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        self._max_bytes = max_bytes

    def add(self, layer: Layer, a: Tensor, b: Tensor) -> None:
        """Take in one known layer's A and B. It is called in each pass, without autograd.

        Sample n's gradient of `[weight | bias]` is `b[n].mT @ a[n]`. `a` is `[N, G, T, I]` and `b`
        is `[N, G, T, O]`, with all calls of the layer joined along T. `layer.name` names it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define add(layer, a, b).")

    def result(self) -> Any:
        """Return what has been collected so far."""
        raise NotImplementedError(f"{type(self).__name__} does not define result().")

    def _bind(self, recorder: Recorder) -> None:
        """Attach to a `collect`. A statistic may serve several, if the parameters are the same."""
        if self._passes and list(map(id, self._names)) != list(map(id, recorder.names)):
            raise ValueError(
                f"This {type(self).__name__} holds results for other parameters. Make a new one."
            )
        self._names, self._matrices = recorder.names, recorder.matrices

    def _check(self, batch: Batch) -> None:
        """Raise if the batch cannot be absorbed. Nothing has been changed yet."""
        if self._one_pass and batch.passes > 1:
            raise ValueError(
                f"{type(self).__name__} needs one gradient for each sample, but {batch.passes} "
                "passes are being sent. Collect it under loss.backward(), or pass samples=1."
            )
        if (needed := self._bytes(batch)) > self._max_bytes:
            raise MemoryError(
                f"{type(self).__name__} would take {needed:,} bytes, and its max_bytes is "
                f"{self._max_bytes:,}. Raise that, use fewer samples, or choose parameters with "
                "collect(..., only=)."
            )

    def _bytes(self, batch: Batch) -> int:
        """Return the memory needed with this batch, where that can exceed the parameters'."""
        calls = (call for group in batch.by_matrix.values() for call in group)
        sizes = (
            call.samples * call.positions * call.layer.groups * sum(call.layer.shape[1:])
            * entry_bytes(call.layer.parameters[0])
            for call in calls
        )  # fmt: skip
        return max(sizes, default=0)

    def _absorb(self, batch: Batch) -> None:
        by_layer: dict[Layer, list[Chunk]] = {}
        for calls in batch.by_matrix.values():
            for call in calls:
                by_layer.setdefault(call.layer, []).append(Chunk(call, slice(None), None))
        for layer, chunks in by_layer.items():
            self.add(layer, join([dense(c.a()) for c in chunks]), join([c.b() for c in chunks]))

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        if not self._passes:
            raise RuntimeError(
                f"No backward pass has reached this {type(self).__name__}. Run both the forward "
                "and .backward(), backward_ggn or backward_jacobian inside stats.collect(...)."
            )
        return ((name, parameter) for parameter, name in self._names.items())


class GradientStatistic(Statistic):
    """This statistic reads only `batch.gradients`, and so is exact for every parameter."""

    def _bytes(self, batch: Batch) -> int:
        return 0

    @property
    def _row_bytes(self) -> int:
        """Return the size of one sample's gradient."""
        return sum(p.numel() * entry_bytes(p) for p in self._names)


def entry_bytes(parameter: Tensor) -> int:
    return working_dtype(parameter).itemsize
