"""The part that each matrix plays in its model. It follows from the model alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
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
    """Each block's role.

    A head is the last matrix, trained or not, of a part that the model names as one. If it names
    none, the head is its own last matrix. Of several models, the last is that of the last block.
    """
    named = (part for model in models for part in _named_heads(model))
    heads = {matrix for part in named for matrix in _matrices(part)[-1:]}
    if not heads:
        lasts = (block.layer.module for block in reversed(blocks))
        holders = (model for module in lasts for model in models if module in model.modules())
        heads = set(next(filter(None, map(_matrices, holders)), [])[-1:])

    def role(block: Block) -> Role:
        if block.layer.weight is None or isinstance(block.layer, Normalization):
            return Role.VECTOR
        if isinstance(block.layer, Embedding):
            return Role.EMBEDDING
        is_tied = any(isinstance(layer, Embedding) for layer in block.layers)
        return Role.HEAD if is_tied or block.layer.weight in heads else Role.HIDDEN

    return {block: role(block) for block in blocks}


def _named_heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, part in model.named_modules():
        if name.endswith("head") or name.rpartition(".")[2] == "classifier":
            yield part
        with suppress(AttributeError, NotImplementedError):  # it is Hugging Face's method
            if isinstance(output := part.get_output_embeddings(), nn.Module):
                yield output


def _matrices(part: nn.Module) -> list[Tensor]:
    modules = (module for module in part.modules() if not isinstance(module, nn.Embedding))
    return [p for module in modules for p in module.parameters(recurse=False) if p.dim() > 1]
