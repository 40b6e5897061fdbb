"""One side of a layer's matrix, and the shape that its Kronecker factor is kept in."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from kfacopt.contractions import by_group
from kfacopt.layers.rows import OneHot, Rows, dense, widened

VOCABULARY_SIZE = 8192
"""A side longer than this, and than `max_factor_dim`, keeps only its factor's diagonal."""


@dataclass(frozen=True)
class Side:
    """`size` features in `blocks` diagonal blocks of equal `width`, the last padded with zeros.

    A factor or a basis is `[G, blocks, width, width]`. A whole factor is one block, and a
    diagonal one has width 1.
    """

    size: int
    blocks: int

    @classmethod
    def of(cls, size: int, max_width: int) -> "Side":
        diagonal = size > max(max_width, VOCABULARY_SIZE)
        return cls(size, size if diagonal else math.ceil(size / max_width))

    @cached_property
    def width(self) -> int:
        return math.ceil(self.size / self.blocks)

    @cached_property
    def padded(self) -> int:
        return self.blocks * self.width

    def __str__(self) -> str:
        if self.blocks == 1:
            return str(self.size)
        return f"diag {self.size}" if self.width == 1 else f"{self.blocks}×{self.width}"

    def add_outer(self, total: Tensor, rows: Rows, weight: float = 1.0) -> None:
        """Add `weight · Σ x xᵀ` over the rows, `[N, G, T, size]`, to a factor."""
        rows = widened(rows, self.padded)
        if isinstance(rows, OneHot):
            counts = total.new_zeros(self.padded)
            counts.index_add_(0, rows.ids.flatten(), rows.values.flatten().square(), alpha=weight)
            total.diagonal(dim1=2, dim2=3).add_(counts.view(self.blocks, self.width))
        elif self.width == 1:
            total.add_(rows.square().sum((0, 2))[..., None, None], alpha=weight)
        else:
            x = self._split(by_group(rows)).flatten(0, 1)
            total.flatten(0, 1).baddbmm_(x.mT, x, alpha=weight)

    def multiply(self, x: Tensor, blocks: Tensor) -> Tensor:
        """`x M` for x of `[G, R, size or padded]` and a block-diagonal M, as `[G, R, padded]`."""
        x = dense(widened(x, self.padded))
        if self.width == 1:
            return x * blocks.view(-1, 1, self.size)
        if self.blocks == 1:
            return torch.bmm(x, blocks.squeeze(1))
        return (self._split(x) @ blocks).transpose(1, 2).flatten(2)

    def rotate(self, rows: Rows, basis: Tensor) -> Rows:
        """The rows' coordinates in an eigenbasis, `[N, G, T, padded]`."""
        if self.width == 1:
            return widened(rows, self.padded)
        samples, _, positions, _ = rows.shape
        rotated = self.multiply(by_group(dense(rows)), basis)
        return rotated.unflatten(1, (samples, positions)).transpose(0, 1)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.blocks, self.width)).transpose(1, 2)
