"""How much of each Kronecker factor is kept: all of it, diagonal blocks, or the diagonal."""

import math
from typing import NamedTuple

from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding

VOCABULARY_SIZE = 8192
"""A side longer than this, and than `max_factor_dim`, keeps only its factor's diagonal."""


class Structure(NamedTuple):
    """`size` features in `blocks` diagonal blocks of equal `width`, the last padded with zeros."""

    size: int
    blocks: int

    @property
    def width(self) -> int:
        return math.ceil(self.size / self.blocks)

    def shape(self, groups: int) -> tuple[int, ...]:
        return groups, self.blocks, self.width, self.width

    def __str__(self) -> str:
        if self.blocks == 1:
            return str(self.size)
        return f"diag {self.size}" if self.width == 1 else f"{self.blocks}×{self.width}"


SIDES = "output", "input"
Structures = dict[str, Structure]
"""By side, in that order."""


def choose_structures(layer: Layer, max_width: int) -> Structures:
    """Split each side into blocks no wider than `max_width`. One-hot inputs have a diagonal."""

    def split(size: int, width: int) -> Structure:
        diagonal = size > max(width, VOCABULARY_SIZE)
        return Structure(size, size if diagonal else math.ceil(size / width))

    _, outputs, inputs = layer.shape
    input_width = 1 if isinstance(layer, Embedding) else max_width
    return {"output": split(outputs, max_width), "input": split(inputs, input_width)}
