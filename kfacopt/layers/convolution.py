"""Convolutions in one to three dimensions: a matrix product with each patch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from kfacopt.layers.base import Layer
from kfacopt.layers.rows import LazyRows, Patches, channels_first, pad_space

Padding = tuple[tuple[int, int], ...]


class Geometry(NamedTuple):
    """A geometry holds a convolution function's arguments, under its module's names."""

    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | str
    dilation: tuple[int, ...]
    output_padding: tuple[int, ...]
    groups: int
    padding_mode: str = "zeros"

    @classmethod
    def of(cls, kernel: Sequence[int], groups: int = 1, **given: Any) -> "Geometry":
        def per_axis(value: Any) -> Any:
            values = (value,) if isinstance(value, int) else value
            return value if isinstance(value, str) else (*values,) * (len(kernel) // len(values))

        options = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0} | given
        return cls(tuple(kernel), groups=groups, **{k: per_axis(x) for k, x in options.items()})


class _Convolution(Layer):
    sliding = True

    @cached_property
    def geometry(self) -> Any:
        return self.module

    @property
    def groups(self) -> int:
        return int(self.geometry.groups)

    def _batched(self, x: Tensor) -> Tensor:
        return x if x.dim() == len(self.geometry.kernel_size) + 2 else x.unsqueeze(0)

    def _pixels(self, x: Tensor) -> Tensor:
        return channels_first(self._batched(x), self.groups)

    def _patches(self, x: Tensor, padding: Padding) -> Patches:
        conv = self.geometry
        return Patches(
            self._batched(x), self.groups, conv.kernel_size, conv.stride, conv.dilation, padding
        )


class Convolution(_Convolution):
    """A holds the input's patches, and T runs over the output's positions."""

    @property
    def _padding(self) -> Padding:
        conv = self.geometry
        if conv.padding == "same":
            spans = [d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=True)]
            return tuple((span // 2, span - span // 2) for span in spans)
        amounts = [0] * len(conv.kernel_size) if conv.padding == "valid" else conv.padding
        return tuple((amount, amount) for amount in amounts)

    @property
    def _pads_a_copy(self) -> bool:
        """Whether torch pads the input itself rather than inside the convolution."""
        lopsided = any(before != after for before, after in self._padding)
        return lopsided or self.geometry.padding_mode != "zeros"

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        x = x.to(y.dtype)
        if self._pads_a_copy:
            x = pad_space(x, self._padding, self.geometry.padding_mode.replace("zeros", "constant"))
        return (x,)

    def activations(self, x: Tensor) -> LazyRows:
        padding = self._padding
        return self._patches(x, ((0, 0),) * len(padding) if self._pads_a_copy else padding)

    def backprops(self, grad: Tensor) -> LazyRows:
        return self._pixels(grad)


class TransposedConvolution(_Convolution):
    """B holds the gradient's patches, and T runs over the input's positions."""

    transposed = True

    @classmethod
    def of(cls, name: str, module: Any) -> list[Layer]:
        # The bias is shared over the output's positions, another grid than the weight's.
        return [
            cls(name, module, module.weight, None),
            Convolution(f"{name}.bias".lstrip("."), module, None, module.bias),
        ]

    def activations(self, x: Tensor) -> LazyRows:
        return self._pixels(x)

    def backprops(self, grad: Tensor) -> LazyRows:
        conv = self.geometry
        # Whole strides of output padding would add patches that no input position produced.
        axes = zip(conv.padding, conv.output_padding, conv.stride, strict=True)
        return self._patches(grad, tuple((pad, pad - extra // s * s) for pad, extra, s in axes))
