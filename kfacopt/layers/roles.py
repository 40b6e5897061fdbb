"""The part that each matrix plays in its model. It follows from the model alone."""

from collections.abc import Sequence
from enum import Enum

from torch import Tensor, nn

from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.normalization import Normalization


class Role(Enum):
    HIDDEN = "hidden"
    HEAD = "head"
    EMBEDDING = "embedding"
    VECTOR = "vector"
    """A norm's scale and shift, or a bias whose weight is not trained."""


def roles(models: Sequence[nn.Module], blocks: Sequence[Block]) -> dict[Block, Role]:
    heads = {head for model in models for head in _heads(model)}

    def role(block: Block) -> Role:
        if block.layer.weight is None or isinstance(block.layer, Normalization):
            return Role.VECTOR
        if isinstance(block.layer, Embedding):
            return Role.EMBEDDING
        is_tied = any(isinstance(layer, Embedding) for layer in block.layers)
        return Role.HEAD if is_tied or block.layer.weight in heads else Role.HIDDEN

    return {block: role(block) for block in blocks}


def _heads(model: nn.Module) -> list[Tensor]:
    """The last matrix, trained or not, of each part that is named as a head, or else of all."""
    named = [part for name, part in model.named_modules() if name.endswith(("head", "classifier"))]
    found = [matrix for part in named for matrix in _matrices(part)[-1:]]
    return found or _matrices(model)[-1:]


def _matrices(part: nn.Module) -> list[Tensor]:
    modules = (module for module in part.modules() if not isinstance(module, nn.Embedding))
    return [p for module in modules for p in module.parameters(recurse=False) if p.dim() > 1]
