"""The part that each matrix plays in its model. It follows from the model alone."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import pairwise

from torch import Tensor, nn

from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.normalization import Normalization


class Role(Enum):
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
    adapters = {matrix for model in models for matrix in _adapters(model, blocks, heads)}
    kinds = (type(part).__name__ for model in models for part in model.modules())
    has_norm = any("LayerNorm" in kind or "RMSNorm" in kind for kind in kinds)

    def role(block: Block) -> Role:
        if block.layer.weight is None or isinstance(block.layer, Normalization):
            return Role.VECTOR
        if isinstance(block.layer, Embedding):
            return Role.EMBEDDING if has_norm else Role.TABLE
        if block.layer.weight in adapters:
            return Role.ADAPTER
        is_tied = any(isinstance(layer, Embedding) for layer in block.layers)
        return Role.HEAD if is_tied or block.layer.weight in heads else Role.HIDDEN

    return {block: role(block) for block in blocks}


def _adapters(model: nn.Module, blocks: Sequence[Block], heads: set[Tensor]) -> Iterator[Tensor]:
    """Two trained matrices in a row that narrow to under half and widen, next to a frozen one.

    If the second is a head, the frozen one has to be of their product's size.
    """
    matrices = _matrices(model)
    layers: dict[Tensor | None, Layer] = {block.layer.weight: block.layer for block in blocks}
    trained = [index for index, matrix in enumerate(matrices) if matrix in layers]
    for first, second in pairwise(trained):
        down, up = layers[matrices[first]], layers[matrices[second]]
        (_, rank, inputs), (_, outputs, narrow) = down.shape, up.shape
        inputs, narrow = inputs - (down.bias is not None), narrow - (up.bias is not None)
        beside = (*matrices[max(first - 1, 0) : first], *matrices[second + 1 : second + 2])
        frozen = [matrix.numel() for matrix in beside if matrix not in layers]
        if matrices[second] in heads:
            if inputs * outputs in frozen and rank == narrow:
                yield from (matrices[first], matrices[second])
        elif frozen and rank == narrow and 2 * rank < min(inputs, outputs):
            yield from (matrices[first], matrices[second])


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
