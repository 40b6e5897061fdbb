"""Matrix products over the last axis."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kfacopt.layers.base import CallPart, Layer
from kfacopt.layers.rows import features_last


class Linear(Layer):
    """A linear layer computes `y = x Wᵀ + b`. Axes between the first and last are positions."""

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        # matmul flattens a strided input into a copy, and saves that.
        return (x.to(y.dtype).contiguous(),)

    def activations(self, x: Tensor) -> Tensor:
        return features_last(x, sample_axis=self.sample_axis)

    def backprops(self, grad: Tensor) -> Tensor:
        return features_last(grad, sample_axis=self.sample_axis)


class TransposedLinear(Linear):
    """This layer computes `y = x W + b`. Hugging Face calls it `Conv1D`."""

    transposed = True


class AttentionProjection(Linear):
    """This is one matrix of `nn.MultiheadAttention`, whose inner tensors are always `[T, N, E]`."""

    by_operator = True

    @classmethod
    def of(cls, name: str, module: Any) -> list[Layer]:
        matrices = {"out_proj": (module.out_proj.weight, module.out_proj.bias)}
        if module.in_proj_weight is not None:
            matrices["in_proj"] = module.in_proj_weight, module.in_proj_bias
        else:
            # The three share one bias, which can therefore be no column of any of them.
            matrices |= {f"{x}_proj": (getattr(module, f"{x}_proj_weight"), None) for x in "qkv"}
        layers: list[Layer] = [
            cls(f"{name}.{key}".lstrip("."), module, *matrices[key]) for key in sorted(matrices)
        ]
        for layer in layers:
            layer.sample_axis = 1
        return layers


class ExpertStack(Linear):
    """A stack holds experts' matrices in one parameter, `[G, O, I]`. Each gets different rows."""

    is_stack = True
    experts: Tensor
    """The matrix that each row met in this use. A row that met none has an index past the last."""

    @property
    def groups(self) -> int:
        return len(self.parameters[0])

    def _stored_rows(self, weight: Tensor) -> int:
        return weight.shape[1]

    def parts(self, captured: Sequence[Tensor], grad: Tensor) -> Iterator[CallPart]:
        """Yield a call for each expert. Routed rows hide their samples, so each counts as one."""
        counts = torch.bincount(self.experts, minlength=self.groups).tolist()
        x, grad = (rows.reshape(-1, rows.shape[-1]) for rows in (captured[0], grad))
        order = self.experts.argsort(stable=True).split(counts)
        for expert, rows in enumerate(order[: self.groups]):
            if len(rows):
                yield [x[rows]], grad[rows], expert
