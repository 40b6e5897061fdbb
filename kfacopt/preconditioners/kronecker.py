"""K-FAC: a block's curvature as `BB ⊗ AA`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.contractions import join
from kfacopt.layers.call import Chunk
from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import Rows, dense, scaled, widened
from kfacopt.preconditioners.base import Preconditioner, Recipe, Shapes, State, Sums, divide
from kfacopt.preconditioners.eigen import Eigen
from kfacopt.preconditioners.side import Side

_Entry = tuple[Rows, Tensor | None, float]
"""Rows of A, which of them count, and how many rows each stands for."""


class Kronecker(Preconditioner):
    """AA is the mean of `a aᵀ` over rows, and BB the sum of `b bᵀ`.

    A row is one position of one sample ("expand"), or one sample with A averaged and B summed over
    its positions ("reduce"). Embeddings are always expanded, which keeps their AA diagonal.
    """

    treatment = "Kronecker"
    uses_moments = False

    def __init__(self, block: Block, state: State, recipe: Recipe) -> None:
        super().__init__(block, state, recipe)
        input_width = 1 if isinstance(block.layer, Embedding) else recipe.max_factor_dim
        self.sides = {
            "output": Side.of(self.outputs, recipe.max_factor_dim),
            "input": Side.of(self.inputs, input_width),
        }
        self._inverses: tuple[object, list[Tensor]] = None, []

    def _square(self, name: str) -> tuple[int, ...]:
        side = self.sides[name]
        return self.groups, side.blocks, side.width, side.width

    def state_shapes(self) -> Shapes:
        shapes = {}
        for name in self.sides:
            shapes[f"{name}_factor"] = shapes[f"{name}_basis"] = self._square(name)
            shapes[f"{name}_eigenvalues"] = self._square(name)[:-1]
        return shapes

    def describe(self) -> str:
        product = f"{self.sides['output']} ⊗ {self.sides['input']}"
        return product if self.groups == 1 else f"{self.groups} × ({product})"

    def cached(self) -> list[Tensor]:
        return self._inverses[1]

    # Statistics. Layers that use the matrix transposed have sums of their own, marked "flipped_".

    def factor_shapes(self) -> Shapes:
        shapes = {"aa": self._square("input"), "bb": self._square("output"), "rows": ()}
        if any(map(self.block.flips, self.block.layers)):
            shapes |= {"flipped_aa": shapes["bb"], "flipped_bb": shapes["aa"], "flipped_rows": ()}
        return shapes

    def _by_orientation(self, chunks: Sequence[Chunk]) -> list[tuple[str, Side, Side, list[Chunk]]]:
        """The sums' prefix, the sides that A and B lie along, and the chunks."""
        straight, flipped = (
            [c for c in chunks if self.block.flips(c.call.layer) == f] for f in (0, 1)
        )
        output, input_ = self.sides.values()
        both = [("", input_, output, straight), ("flipped_", output, input_, flipped)]
        return [entry for entry in both if entry[-1]]

    def _reduces(self, chunks: Sequence[Chunk]) -> bool:
        return self.recipe.reduce and not any(isinstance(c.call.layer, Embedding) for c in chunks)

    def add_activations(self, sums: Sums, chunks: Sequence[Chunk], ignored: Tensor | None) -> None:
        for prefix, side, _, part in self._by_orientation(chunks):
            entries = [(c.a(), counted_rows(c, ignored), c.weight) for c in part]
            if self._reduces(part):
                entries = [_mean_over_positions(entries, side.size)]
            for a, counted, weight in entries:
                side.add_outer(
                    sums[f"{prefix}aa"], a if counted is None else scaled(a, counted), weight
                )
                count = a.shape[0] * a.shape[2] if counted is None else counted.sum()
                sums[f"{prefix}rows"] += weight * count

    def add_backprops(self, sums: Sums, chunks: Sequence[Chunk]) -> None:
        for prefix, _, side, part in self._by_orientation(chunks):
            rows = [chunk.b() for chunk in part]
            for b in [join(rows).sum(2, keepdim=True)] if self._reduces(part) else rows:
                side.add_outer(sums[f"{prefix}bb"], b)

    def mean_factors(self, sums: Sums, scale: float) -> tuple[Tensor, Tensor]:
        """BB times `scale`, and AA, from the sums."""
        bb, aa = sums["bb"] * scale, sums["aa"] / sums["rows"].clamp_min(1)
        if "flipped_rows" not in sums:
            return bb, aa
        other = sums["flipped_aa"] / sums["flipped_rows"].clamp_min(1), sums["flipped_bb"] * scale
        return _one_product((bb, aa), other)

    def absorb_factors(self, sums: Sums, scale: float, decay: float) -> None:
        for name, factor in zip(self.sides, self.mean_factors(sums, scale), strict=True):
            if self.recipe.exponent is not None:
                factor = divide(factor, self.over_units(_trace(factor)))
            self.state[f"{name}_factor"].lerp_(factor, 1 - decay)

    def factors(self) -> list[Tensor]:
        return [self.state[f"{name}_factor"] for name in self.sides]

    def rebase(self, eigens: Sequence[Eigen]) -> None:
        for name, eigen in zip(self.sides, eigens, strict=True):
            self.state[f"{name}_eigenvalues"].copy_(eigen.values)
            self.state[f"{name}_basis"].copy_(eigen.basis)
        self._inverses = None, []

    # Algebra

    def bases(self) -> list[Tensor]:
        return [self.state[f"{name}_basis"] for name in self.sides]

    def between(self, left: Tensor, matrix: Tensor, right: Tensor) -> Tensor:
        """`Lᵀ M R` for block-diagonal L and R, padded."""
        output, input_ = self.sides.values()
        return input_.multiply(output.multiply(matrix.mT, left).mT, right)

    def eigenvalue_products(self) -> Tensor:
        bb, aa = (self.state[f"{name}_eigenvalues"].flatten(1) for name in self.sides)
        return bb.unsqueeze(2) * aa.unsqueeze(1)

    def spectrum(self) -> Tensor:
        """The curvature along each direction of the Kronecker basis, `[G, O, I]`, padded."""
        return self.eigenvalue_products()

    def scale_in_basis(self, matrix: Tensor, factors: Tensor) -> Tensor:
        left, right = self.bases()
        rotated = self.between(left, matrix, right).mul_(factors)
        return self.between(left.mT, rotated, right.mT)[:, : self.outputs, : self.inputs]

    def solve(self, matrix: Tensor, damping: float) -> Tensor:
        if self.recipe.exponent is not None:
            left, right = self.side_inverses(matrix, damping, self.recipe.exponent)
            return self.between(left, matrix, right)[:, : self.outputs, : self.inputs]
        damped = self.spectrum() + damping
        if any(side.width > 1 for side in self.sides.values()):
            # A rotation leaks rounding error from the top direction into all others. Dividing that
            # by less than its own size would make it the largest part of the step.
            damped.clamp_min_(damped.amax((1, 2), keepdim=True) * torch.finfo(damped.dtype).eps)
        return self.scale_in_basis(matrix, damped.reciprocal_())

    def side_inverses(self, like: Tensor, damping: float, exponent: float) -> list[Tensor]:
        """`Q (λ / mean λ + damping)⁻ᵖ Qᵀ` for each side: two products a step in place of four."""
        if self.members:
            each = (member.side_inverses(like, damping, exponent) for member in self.members)
            return [torch.cat(side) for side in zip(*each, strict=True)]
        key = damping, like.device, like.dtype
        if self._inverses[0] != key:
            inverses = []
            for (name, side), basis in zip(self.sides.items(), self.bases(), strict=True):
                relative = self.to_unit_mean(self.state[f"{name}_eigenvalues"], side.size)
                inverses.append(basis * (relative + damping).pow(-exponent).unsqueeze(2) @ basis.mT)
            self._inverses = key, inverses
        return self._inverses[1]

    def quadratic(self, matrix: Tensor) -> Tensor:
        left, right = self.bases()
        return (self.between(left, matrix, right).square() * self.spectrum()).sum()


def _trace(factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=2, dim2=3).sum((1, 2))


def _one_product(*products: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The Kronecker product that has the same two partial traces as a sum of them."""
    left = torch.stack([b * _trace(a).view(-1, 1, 1, 1) for b, a in products]).sum(0)
    right = torch.stack([a * _trace(b).view(-1, 1, 1, 1) for b, a in products]).sum(0)
    return left, divide(right, _trace(right))


def _mean_over_positions(entries: Sequence[_Entry], size: int) -> _Entry:
    rows = join([dense(widened(a, size)) for a, _, _ in entries])
    counted = join(
        [
            rows.new_ones(len(rows), 1, a.shape[2]) if mask is None else mask
            for a, mask, _ in entries
        ]
    )
    total = counted.sum(2, keepdim=True)
    return (counted / total.clamp_min(1)).unsqueeze(2) @ rows, total.clamp_max(1), 1.0


def counted_rows(chunk: Chunk, ignored: Tensor | None) -> Tensor | None:
    """`[n, 1, t]`, zero for padding, which must not shape AA, and otherwise one. None is all ones.

    A row is padding if the loss ignores its position, or its whole sample, and no gradient reached
    it by way of another position. So a wrong match of rows to positions drops nothing that counts.
    """
    call = chunk.call
    if ignored is None or ignored.numel() % call.samples:
        return None
    if call.layer.sample_axis and ignored.shape == (call.positions, call.samples):
        ignored = ignored.T
    ignored = ignored.to(call.grad.device).reshape(call.samples, 1, -1, 1)
    if ignored.shape[2] != call.positions:
        ignored = ignored.all(2, keepdim=True).expand(-1, -1, call.positions, -1)
    reached = chunk.b().any(dim=(1, 3)).unsqueeze(1)
    return (1 - dense(chunk.select(ignored)).squeeze(3)).masked_fill_(reached, 1)
