"""The projections inside `nn.MultiheadAttention`, which never run as modules."""

from typing import Any

from kfacopt.layers.base import Layer
from kfacopt.layers.linear import Linear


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
