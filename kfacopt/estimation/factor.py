"""The matrix along one side of a layer, such as a Kronecker factor, and how much of it is kept."""

import math
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.contractions import by_group
from kfacopt.devices import traits
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import OneHot, Rows, dense, widened

VOCABULARY_SIZE = 8192
"""A side longer than this, and than `max_factor_dim`, keeps only its factor's diagonal."""

BLOCK_WIDTHS = 128, 1024
"""The bounds on a block's width, where that is chosen by the layer's shape."""

SLIDING_BLOCK_WIDTHS = 288, 1024
"""A convolution does far more work for each weight, and affords 32 channels of a 3 × 3 kernel."""

ALIGNMENT, ALIGNED_FROM = 8, 256
"""Tensor cores need rows that are a multiple of this long. Narrow blocks are not worth padding."""

_PANEL = 96
"""The width of the panels in which a CPU adds up one triangle of a factor."""


class Structure(NamedTuple):
    """A structure cuts `size` features into diagonal `blocks` of equal `width`, zero-padded."""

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
"""The structure of each side, in the order of `SIDES`."""


def has_vocabulary(layer: Layer) -> bool:
    """Return whether one side counts tokens, as in an embedding or a language model's head."""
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


def of_group(x: Tensor, group: int | None) -> Tensor:
    """Return a view, `[1, ...]`, of one group of `[G, ...]`. For None, return all groups."""
    return x if group is None else x[group : group + 1]


class Factor:
    """A factor is a block-diagonal matrix F for each group, `[G, blocks, width, width]`.

    A dense factor is one block. Rows with fewer features than `size` are taken as zero-padded.
    """

    def __init__(self, data: Tensor) -> None:
        self.data, self.size = data, data.shape[1] * data.shape[2]
        self._blocks = data.flatten(0, 1)

    @staticmethod
    def of(data: Tensor) -> "Factor":
        return DiagonalFactor(data) if data.shape[2] == 1 else Factor(data)

    def part(self, group: int | None) -> "Factor":
        """Return the factor of one group, or of all for None."""
        return self if group is None else type(self)(of_group(self.data, group))

    def add_rows(self, rows: Rows, weight: float = 1.0) -> None:
        """Add `weight · Σ x xᵀ` over the rows, `[N, G, T, size]`."""
        rows = widened(rows, self.size)
        if isinstance(rows, OneHot):
            counts = self.data.new_zeros(self.size)
            counts.index_add_(0, rows.ids.flatten(), rows.values.flatten().square(), alpha=weight)
            self.data.diagonal(dim1=2, dim2=3).add_(counts.view(self.data.shape[1:3]))
        else:
            self._add_dense_rows(rows, weight)

    def _add_dense_rows(self, rows: Tensor, weight: float) -> None:
        x = by_group(rows).unflatten(2, self.data.shape[1:3]).transpose(1, 2).flatten(0, 1)
        (_, count, width), total = x.shape, self._blocks
        if traits(x.device).is_asynchronous or min(count, width) < 2 * _PANEL:
            total.baddbmm_(x.mT, x, alpha=weight)
            return
        # The sum is symmetric, so only the panels of one triangle are multiplied.
        edges = [*range(0, width - _PANEL + 1, _PANEL), width]
        for start, end in pairwise(edges):
            panel = x[..., start:end].mT.bmm(x[..., start:])
            total[:, start:end, start:].add_(panel, alpha=weight)
            total[:, end:, start:end].add_(panel[..., end - start :].mT, alpha=weight)

    def multiply(self, x: Tensor) -> Tensor:
        """Return `x F`, for x of `[G, R, size]`."""
        x, blocks = self._padded(x), self._blocks
        if blocks.shape[0] == x.shape[0]:
            return x.bmm(blocks)
        # Transposed, the blocks' results lie end to end and need no copy to be joined.
        groups, rows, _ = x.shape
        parts = x.mT.reshape(*blocks.shape[:2], rows)
        return blocks.mT.bmm(parts).view(groups, self.size, rows).mT

    def multiply_rows(self, rows: Rows) -> Rows:
        """Return `x F` for each of the rows, `[N, G, T, size]`."""
        samples, _, positions, _ = rows.shape
        product = self.multiply(by_group(dense(rows)))
        return product.unflatten(1, (samples, positions)).transpose(0, 1)

    def _padded(self, x: Tensor) -> Tensor:
        return x if x.shape[2] == self.size else F.pad(x, (0, self.size - x.shape[2]))


class DiagonalFactor(Factor):
    """A diagonal factor has blocks of width 1."""

    def _add_dense_rows(self, rows: Tensor, weight: float) -> None:
        self.data.add_(rows.square().sum((0, 2))[..., None, None], alpha=weight)

    def multiply(self, x: Tensor) -> Tensor:
        return self._padded(x) * self.data.view(-1, 1, self.size)

    def multiply_rows(self, rows: Rows) -> Rows:
        if isinstance(rows, OneHot):
            return OneHot(rows.ids, rows.values * self.data.flatten()[rows.ids], self.size)
        return super().multiply_rows(rows)


class Identity(Factor):
    """The identity is the eigenbasis of a diagonal factor. It holds no data."""

    def __init__(self, size: int) -> None:
        self.size = size

    def part(self, group: int | None) -> Factor:
        return self

    def multiply(self, x: Tensor) -> Tensor:
        return self._padded(x)

    def multiply_rows(self, rows: Rows) -> Rows:
        return widened(rows, self.size)


class Kronecker(NamedTuple):
    """This is the product `L ⊗ R` of a factor on the output side and one on the input side."""

    left: Factor
    right: Factor

    def multiply(self, matrix: Tensor) -> Tensor:
        """Return `Lᵀ M R`, for M of `[G, O, I]`, padded to the factors' sizes."""
        return self.right.multiply(self.left.multiply(self.padded(matrix).mT).mT)

    def padded(self, matrix: Tensor) -> Tensor:
        """Pad both axes with zeros up to the factors' sizes, so that products are aligned."""
        rows, columns = self.left.size - matrix.shape[1], self.right.size - matrix.shape[2]
        return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def divide(x: Tensor, by: Tensor) -> Tensor:
    """Divide `[G, ...]` values by `[G]` non-negative divisors. A zero divisor gives zero."""
    usable = by >= torch.finfo(by.dtype).tiny
    return x * torch.where(usable, by.reciprocal(), 0).view(-1, *[1] * (x.dim() - 1))


def trace(factor: Tensor) -> Tensor:
    """Return each group's trace, `[G]`, of `[G, blocks, width, width]`."""
    return factor.diagonal(dim1=2, dim2=3).sum((1, 2))


def normalize(x: Tensor, totals: Tensor, layer: Layer) -> Tensor:
    """Divide `[G, ...]` values by the sum of the `[G]` totals in each of the layer's units."""
    by_unit = totals.view(-1, layer.groups // layer.units)
    return divide(x, by_unit.sum(1, keepdim=True).expand_as(by_unit).flatten())


def to_unit_mean(values: Tensor, count: int, layer: Layer) -> Tensor:
    """Scale non-negative `[G, ...]` values, `count` to a group, to mean 1 in each unit."""
    shares = values.flatten(1).sum(1) / (count * layer.groups // layer.units)
    return normalize(values, shares, layer)
