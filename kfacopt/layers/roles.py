"""Decides each matrix's role in its model, without using parameters' names or order."""

from collections.abc import Sequence
from enum import Enum
from itertools import product
from typing import Any

from torch import Tensor, nn

from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.found import RECURRENT
from kfacopt.layers.normalization import Normalization


class Role(Enum):
    """A role is a matrix's part in its model. A parameter group's `"role"` takes these values."""

    HIDDEN = "hidden"
    HEAD = "head"
    EMBEDDING = "embedding"
    ADAMW = "adamw"
    """The role of a norm's scale and shift, and of a bias whose weight is not trained."""


def role_by_type(matrix: WeightMatrix) -> Role | None:
    """Return the role that follows from the layers' types, or None if the graph must decide."""
    layer = matrix.layer
    if layer.weight is None or isinstance(layer, Normalization):
        return Role.ADAMW
    if layer.is_stack or isinstance(layer.module, RECURRENT):
        return Role.HIDDEN
    is_tied = any(isinstance(other, Embedding) for other in matrix.layers)
    is_tied &= not isinstance(layer, Embedding)
    return Role.HEAD if is_tied else None


def adapters(models: Sequence[nn.Module]) -> set[Tensor]:
    """Return the matrices of low-rank adapters, such as LoRA's (Hu et al., 2021).

    They are pairs of matrices beside a frozen layer, whose product has that layer's shape.
    """
    pairs: set[Tensor] = set()
    for module in (module for model in models for module in model.modules()):
        shapes = {shape for part in (module, *module.children()) for shape in _frozen_shapes(part)}
        by_shape: dict[tuple[int, int], list[Tensor]] = {}
        for parameter in module.parameters() if shapes else ():
            if parameter.requires_grad and parameter.dim() > 1:
                by_shape.setdefault(_as_matrix(parameter), []).append(parameter)
        for (outputs, inputs), (rank, columns) in product(shapes, by_shape):
            if columns == inputs and rank < min(outputs, inputs) and (outputs, rank) in by_shape:
                pairs.update(by_shape[rank, inputs], by_shape[outputs, rank])
    return pairs


def _as_matrix(weight: Tensor) -> tuple[int, int]:
    return len(weight), weight.shape[1:].numel()


def _frozen_shapes(module: nn.Module) -> list[tuple[int, int]]:
    """Return the shapes of the module's frozen matrices, each both ways round."""
    tensors = *module.parameters(recurse=False), *module.buffers(recurse=False)
    frozen = [x for x in tensors if x.dim() > 1 and not x.requires_grad]
    shapes = [_as_matrix(x) for x in frozen if isinstance(x, nn.Parameter)]
    sides: Any = tuple(getattr(module, side, None) for side in ("out_features", "in_features"))
    if None not in sides and not all(x.is_floating_point() for x in frozen):
        shapes.append(sides)  # a quantised weight does not show its shape
    return shapes + [(inputs, outputs) for outputs, inputs in shapes]
