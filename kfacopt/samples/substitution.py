"""Finds mixing that no gradient shows: in frozen layers, in integers, or behind a detach.

A forward is run again with some samples replaced. The other samples' rows must stay as they were.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.outputs import logits_in
from kfacopt.engine.replay import Replayed
from kfacopt.engine.seen import inputs_seen
from kfacopt.isolation import own_stream
from kfacopt.layers.base import Layer
from kfacopt.layers.rows import dense, widened
from kfacopt.precision import full_precision, working_dtype

_SKETCH = 256, 8
"""So many entries of a row become so many of its sketch."""


@cache
def _directions() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_SKETCH, generator=generator, dtype=torch.float32, device="cpu")


class _Sketch(NamedTuple):
    """Rows projected on random directions, which keeps any change and about its size.

    Two runs' whole activations would take more memory than training does.
    """

    place: str
    shape: torch.Size
    rows: Tensor
    eps: float

    @classmethod
    def of(cls, place: str, x: Tensor) -> "_Sketch":
        with full_precision([x.device]):
            rows = x.to(working_dtype(x)).unsqueeze(-1).flatten(1)
            if x.is_floating_point():
                # Logarithmic far from zero, so that a mask's huge entries hide no others.
                rows = rows.nan_to_num(nan=1e30).clamp_(-1e30, 1e30).asinh_()
            width = rows.shape[1] + -rows.shape[1] % _SKETCH[0]
            rows = dense(widened(rows, width)).unflatten(1, (-1, _SKETCH[0]))
            rows = rows @ _directions().to(rows)
        return cls(place, x.shape, rows, torch.finfo(x.dtype).eps if x.is_floating_point() else 0)


_Rows = list[_Sketch]


@dataclass(frozen=True)
class Rerun:
    """How a module was called."""

    module: nn.Module
    leaves: Sequence[Any]
    layout: Any
    autocast: tuple[str, torch.dtype, bool]

    @classmethod
    def of(cls, module: nn.Module, arguments: object) -> "Rerun":
        leaves, layout = internals.flatten(arguments)
        kind = next(module.parameters()).device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        return cls(
            module, [x.detach() if isinstance(x, Tensor) else x for x in leaves], layout, autocast
        )

    def problem(
        self, layers: Sequence[Layer], samples: int, axes: Sequence[int], seed: int = 0
    ) -> str | None:
        """Where the samples mix, if they do along each of the inputs' `axes` that is that long."""
        generator = torch.Generator().manual_seed(seed)
        halves = torch.randperm(samples, generator=generator, device="cpu").chunk(2)
        candidates = [(axis, slots) for axis in axes if (slots := self._slots(samples, axis))]
        if samples < 2 or not candidates:
            return None
        try:
            before = self._run(self.leaves, layers, samples)
            places = []
            for axis, slots in candidates:
                changes = (
                    _first_change(
                        before,
                        self._run(self._replaced(slots, axis, *two), layers, samples),
                        two[0],
                    )
                    for two in (halves, halves[::-1])
                )
                places.append(next(filter(None, changes), None))
            if not all(places) or _first_change(
                before, self._run(self.leaves, layers, samples), halves[0]
            ):
                return None  # in the second case, it has a source of randomness of its own
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None  # the inputs no longer fit each other, which says nothing about mixing
        return (
            f"A sample's row at {places[0]} changes when other samples do, so something before it "
            "mixes the samples, or takes another axis for theirs."
        )

    def _slots(self, samples: int, axis: int) -> list[int]:
        """The inputs that hold samples. A later one may be a mask that is as long by chance."""
        tensors = [(slot, x) for slot, x in enumerate(self.leaves) if isinstance(x, Tensor)]
        return [
            slot
            for slot, x in tensors
            if x.shape[axis : axis + 1] == (samples,)
            and (slot == tensors[0][0] or x.numel() not in (samples, samples**2))
        ]

    def _replaced(self, slots: Sequence[int], axis: int, kept: Tensor, others: Tensor) -> list[Any]:
        """All the others become one of the kept, which moves any statistic of the batch far."""
        index = torch.arange(len(kept) + len(others), device="cpu").index_fill_(0, others, kept[0])
        return [
            x.index_select(axis, index.to(x.device)) if slot in slots else x
            for slot, x in enumerate(self.leaves)
        ]

    def _run(self, leaves: Sequence[Any], layers: Sequence[Layer], samples: int) -> _Rows:
        """The known layers' inputs and the logits, if they have a row for each sample."""
        copies = [x.clone() if isinstance(x, Tensor) else x for x in leaves]
        args, kwargs = internals.unflatten(copies, self.layout)
        known = {layer.module: layer for layer in layers if not isinstance(layer, Replayed)}
        known.pop(self.module, None)
        devices = [parameter.device for parameter in self.module.parameters()]
        sketches = []

        def keep(place: str, x: Tensor, axis: int) -> None:
            if x.shape[axis:][:1] == (samples,) and x.numel():
                sketches.append(_Sketch.of(place, x.movedim(axis, 0)))

        with (
            torch.no_grad(),
            torch.autocast(*self.autocast),
            own_stream(0, devices),
            inputs_seen(known, lambda m, x: keep(repr(known[m].name), x, _axis(known[m], x))),
        ):
            logits = logits_in(self.module(*args, **kwargs))
        if logits is not None and logits.shape[1:2] != (samples,):
            keep("the output", logits, 0)
        return sketches


def _axis(layer: Layer, x: Tensor) -> int:
    """Where the samples lie in the input of the layer's module."""
    if isinstance(layer.module, nn.MultiheadAttention):
        return int(not layer.module.batch_first)
    return layer.sample_axis if x.dim() > 2 else 0


def _first_change(before: _Rows, after: _Rows, kept: Tensor) -> str | None:
    """Kernels may round differently when the other rows differ, so a small change is none."""
    eps = max((sketch.eps for sketch in before), default=0)
    tolerance = eps**0.5 if eps < 1e-6 else 2 * eps
    for old, new in zip(before, after, strict=True):
        if old.shape == new.shape:
            x, y = old.rows[kept], new.rows[kept]
            if not (x - y).norm() <= tolerance * x.norm():
                return old.place
    return None
