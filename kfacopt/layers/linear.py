"""Matrix products over the last axis."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kfacopt.layers.base import Layer, Part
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


class AttentionProjection(Linear):
    """One of the attention's matrices. Inside it, tensors are `[T, N, E]` in either batch order."""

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
    """Experts' matrices as one parameter, `[G, O, I]`. Each meets rows of its own."""

    is_stack = True
    experts: Tensor
    """Of one use: which matrix each row met. A row that met none has a number past the last."""

    @property
    def groups(self) -> int:
        return len(self.parameters[0])

    def _stored_rows(self, weight: Tensor) -> int:
        return weight.shape[1]

    def parts(self, captured: Sequence[Tensor], grad: Tensor) -> Iterator[Part]:
        """Routed rows no longer show their samples, so each counts as one."""
        counts = torch.bincount(self.experts, minlength=self.groups).tolist()
        x, grad = (rows.reshape(-1, rows.shape[-1]) for rows in (captured[0], grad))
        order = self.experts.argsort(stable=True).split(counts)
        for expert, rows in enumerate(order[: self.groups]):
            if len(rows):
                yield [x[rows]], grad[rows], expert
