"""Matrix products over the last axis."""

from torch import Tensor

from kfacopt.layers.base import Layer
from kfacopt.layers.rows import features_last


class Linear(Layer):
    """`y = x Wᵀ + b`. The axes between the first and the last are positions."""

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        # matmul flattens a strided input into a copy, and saves that.
        return (x.to(y.dtype).contiguous(),)

    def activations(self, x: Tensor) -> Tensor:
        return features_last(x, sample_axis=self.sample_axis)

    def backprops(self, grad: Tensor) -> Tensor:
        return features_last(grad, sample_axis=self.sample_axis)


class TransposedLinear(Linear):
    """`y = x W + b`, which Hugging Face calls `Conv1D`."""

    transposed = True
