"""Traces a tensor back to the weight that it is, or is a view, a slice or a rescaled copy of."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.layers.base import Layer


class Source(NamedTuple):
    layers: Sequence[Layer]
    """Those that may describe a use. None do where a module's own hook sees it."""
    live: Tensor
    """What the module holds as the layers' first parameter."""
    flipped: bool = False
    """Whether the tensor has that parameter's last two axes swapped."""
    experts: Tensor | int | None = None
    """Of a stack, the one matrix or the matrices that the tensor holds, if not all."""


class Weights:
    """Those to look for while one module runs. A view is known by its strides, whatever made it.

    Args:
        sought: Each layer, with the parameter that stands for its first one now, if any does.
        hooked: Parameters whose use the module's own hook will see.
    """

    def __init__(
        self,
        module: nn.Module,
        sought: Iterable[tuple[Layer, Tensor | None]],
        hooked: Iterable[Tensor],
    ) -> None:
        self._known: dict[int, tuple[Tensor, Source]] = {}
        # torch's older weight norm and spectral norm, and pruning, have computed it by now.
        computed: Any = vars(module).get("weight")
        for layer, live in sought:
            if live is not None:
                known = self.source_of(live)
                self.add(live, source := Source([*(known.layers if known else ()), layer], live))
                if layer.module is module and getattr(computed, "shape", None) == live.shape:
                    self.add(computed, source)
        for live in hooked:
            self.add(live, Source([], live))

    def add(self, tensor: Tensor, source: Source) -> None:
        self._known[id(tensor)] = tensor, source

    def source_of(self, tensor: Tensor) -> Source | None:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        base, source = self._known.get(id(internals.view_base(tensor)), (None, None))
        if base is None or source is None or tensor.dim() < 2:
            return None
        offset, experts = int(tensor.storage_offset() - base.storage_offset()), source.experts
        own, whole = _layout(tensor), _layout(base)
        if (tensor.dim(), base.dim()) == (2, 3) and experts is None and base.stride(0):
            (experts, offset), whole = divmod(offset, base.stride(0)), whole[1:]
        if offset or own not in (whole, [*whole[:-2], *whole[:-3:-1]]):
            return None
        return source._replace(flipped=source.flipped != (own != whole), experts=experts)


def _layout(x: Tensor) -> list[tuple[int, int]]:
    """The stride of an axis of length 1 means nothing."""
    return [(n, stride * (n > 1)) for n, stride in zip(x.shape, x.stride(), strict=True)]
