"""The part that each matrix plays in its model. It follows from the model alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import pairwise

from torch import Tensor, nn

from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.found import RECURRENT
from kfacopt.layers.normalization import Normalization


class Role(Enum):
    """Checkpoints hold a role by its place in this list."""

    HIDDEN = "hidden"
    HEAD = "head"
    EMBEDDING = "embedding"
    TABLE = "table"
    """An embedding in a model with no layer norm, such as a recommender. Its scale matters."""
    ADAPTER = "adapter"
    """Either matrix of a low-rank pair beside a frozen weight, as in LoRA (Hu et al., 2021)."""
    VECTOR = "vector"
    """A norm's scale and shift, or a bias whose weight is not trained."""


def roles(models: Sequence[nn.Module], blocks: Sequence[Block]) -> dict[Block, Role]:
    """Each block's role.

    A head is the last matrix, trained or not, of a part that the model names as one. If it names
    none, the head is its own last matrix. Of several models, the last is that of the last block.
    """
    named = (part for model in models for part in _named_heads(model))
    lasts = [matrix for part in named for matrix in _matrices(part)[-1:]]
    # A square one beside another only transforms the features, as in ModernBERT.
    heads = {matrix for matrix in lasts if matrix.shape[0] != matrix.shape[1]} or set(lasts)
    if not heads:
        modules = (block.layer.module for block in reversed(blocks))
        holders = (model for module in modules for model in models if module in model.modules())
        heads = set(next(filter(None, map(_matrices, holders)), [])[-1:])
    adapters = set(_adapters(models, blocks))
    kinds = (type(part).__name__ for model in models for part in model.modules())
    has_norm = any("LayerNorm" in kind or "RMSNorm" in kind for kind in kinds)

    def role(block: Block) -> Role:
        if block.layer.weight is None or isinstance(block.layer, Normalization):
            return Role.VECTOR
        if isinstance(block.layer, Embedding):
            return Role.EMBEDDING if has_norm else Role.TABLE
        if block in adapters:
            return Role.ADAPTER
        if block.layer.is_stack or isinstance(block.layer.module, RECURRENT):
            return Role.HIDDEN
        is_tied = any(isinstance(layer, Embedding) for layer in block.layers)
        return Role.HEAD if is_tied or block.layer.weight in heads else Role.HIDDEN

    return {block: role(block) for block in blocks}


def _adapters(models: Sequence[nn.Module], blocks: Sequence[Block]) -> Iterator[Block]:
    """Two matrices in a row that narrow and widen again, to the size of a frozen matrix.

    A quantised matrix does not show its size, so LoRA's usual names count too.
    """
    frozen = {x.numel() for model in models for x in _matrices(model) if not x.requires_grad}
    matrices = (b for b in blocks if b.layer.weight is not None and b.layer.weight.dim() > 1)
    for pair in pairwise(matrices):
        down, up = (block.layer for block in pair)
        (_, rank, inputs), (_, outputs, narrow) = down.shape, up.shape
        inputs, narrow = inputs - (down.bias is not None), narrow - (up.bias is not None)
        is_beside = inputs * outputs in frozen or "lora" in down.name.lower()
        if is_beside and rank == narrow < min(inputs, outputs):
            yield from pair


def _named_heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, part in model.named_modules():
        if name.endswith("head") or name.rpartition(".")[2] == "classifier":
            yield part
        with suppress(AttributeError, NotImplementedError):  # it is Hugging Face's method
            if isinstance(output := part.get_output_embeddings(), nn.Module):
                yield output


def _matrices(part: nn.Module) -> list[Tensor]:
    modules = (x for x in part.modules() if not isinstance(x, nn.Embedding | nn.EmbeddingBag))
    return [p for module in modules for p in module.parameters(recurse=False) if p.dim() > 1]
