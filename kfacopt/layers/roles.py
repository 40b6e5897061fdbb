"""The part that each matrix plays in its model. No name or order of parameters counts."""

import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

from torch import Tensor, nn

from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.found import RECURRENT
from kfacopt.layers.normalization import Normalization


class Role(Enum):
    """The values are what a parameter group's `"role"` may be."""

    HIDDEN = "hidden"
    HEAD = "head"
    EMBEDDING = "embedding"
    ADAMW = "adamw"
    """That of a norm's scale and shift, and of a bias whose weight is not trained."""


def role_by_type(block: Block) -> Role | None:
    """Return the role that the block's layers settle, or None if only its use can tell."""
    layer = block.layer
    if layer.weight is None or isinstance(layer, Normalization):
        return Role.ADAMW
    if layer.is_stack or isinstance(layer.module, RECURRENT):
        return Role.HIDDEN
    is_tied = any(isinstance(other, Embedding) for other in block.layers)
    is_tied &= not isinstance(layer, Embedding)
    return Role.HEAD if is_tied else None


def adapters(models: Sequence[nn.Module]) -> set[Tensor]:
    """Return the matrices of low-rank adapters, such as LoRA's (Hu et al., 2021).

    They are pairs within the module of a frozen layer, whose product has that layer's size.
    """
    pairs: set[Tensor] = set()
    for module in (module for model in models for module in model.modules()):
        sizes = {size for part in (module, *module.children()) for size in _frozen_sizes(part)}
        trained = (p for p in module.parameters() if p.requires_grad) if sizes else ()
        matrices = [p for p in trained if p.dim() > 1 and p.numel()]
        for down in matrices:
            rank, inputs = len(down), down.numel() // len(down)
            for up in (p for p in matrices if p.numel() == len(p) * rank):
                if rank < min(inputs, len(up)) and inputs * len(up) in sizes:
                    pairs.update((down, up))
    return pairs


def _frozen_sizes(module: nn.Module) -> list[int]:
    """Return those of the module's frozen matrices. A quantised weight does not show its size."""
    matrices = [p for p in module.parameters(recurse=False) if p.dim() > 1]
    sizes = [p.numel() for p in matrices if not p.requires_grad]
    if len(sizes) == len(matrices):
        sides: list[Any] = [getattr(module, side, None) for side in ("in_features", "out_features")]
        sizes += [math.prod(sides)] if all(isinstance(side, int) for side in sides) else []
    return sizes
