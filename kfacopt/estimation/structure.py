"""How much of each Kronecker factor is kept: all of it, diagonal blocks, or the diagonal."""

import math
from typing import NamedTuple

from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding

VOCABULARY_SIZE = 8192
"""A side longer than this, and than `max_factor_dim`, keeps only its factor's diagonal."""

BLOCK_WIDTHS = 128, 1024
"""The bounds on a block's width, where that is chosen by the layer's shape."""

SLIDING_BLOCK_WIDTHS = 288, 1024
"""A convolution does far more work for each weight, and affords 32 channels of a 3 × 3 kernel."""

ALIGNMENT, ALIGNED_FROM = 8, 256
"""Tensor cores need rows that are a multiple of this long. Narrow blocks are not worth padding."""


class Structure(NamedTuple):
    """`size` features in `blocks` diagonal blocks of equal `width`, the last padded with zeros."""

    size: int
    blocks: int
    multiple: int = 1
    """The width is rounded up to a multiple of this."""

    @property
    def width(self) -> int:
        return math.ceil(self.size / (self.blocks * self.multiple)) * self.multiple

    def shape(self, groups: int) -> tuple[int, ...]:
        return groups, self.blocks, self.width, self.width

    def __str__(self) -> str:
        if self.blocks == 1:
            return str(self.size)
        return f"diag {self.size}" if self.width == 1 else f"{self.blocks}×{self.width}"


SIDES = "output", "input"
Structures = dict[str, Structure]
"""By side, in that order."""


def has_vocabulary(layer: Layer) -> bool:
    """Whether one side counts tokens, as an embedding's or a language model's head's does."""
    return isinstance(layer, Embedding) or max(layer.shape[1:]) > VOCABULARY_SIZE


def choose_structures(layer: Layer, max_width: int | None) -> Structures:
    """Split each side into blocks no wider than `max_width`. One-hot inputs have a diagonal.

    None makes blocks half as wide as the matrix's short side, within bounds. A large layer's
    factors and their roots then hold at most twice as many numbers as its weight.
    """
    _, outputs, inputs = layer.shape
    # A bias's column is not worth one more block.
    spare = int(max_width is None and layer.bias is not None and inputs > 1)
    least, most = SLIDING_BLOCK_WIDTHS if layer.sliding else BLOCK_WIDTHS
    width = max_width or min(max(least, math.ceil(min(outputs, inputs - spare) / 2)), most)

    def split(size: int, spare: int = 0) -> Structure:
        diagonal = size > max(width, VOCABULARY_SIZE)
        blocks = size if diagonal else math.ceil((size - spare) / width)
        is_aligned = max_width is None and size > ALIGNED_FROM * blocks
        return Structure(size, blocks, ALIGNMENT if is_aligned else 1)

    input_ = Structure(inputs, inputs) if isinstance(layer, Embedding) else split(inputs, spare)
    return {"output": split(outputs), "input": input_}
