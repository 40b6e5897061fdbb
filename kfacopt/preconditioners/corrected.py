"""EKFAC: measured second moments in the Kronecker basis, in place of eigenvalue products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.contractions import squared_gradient_sum
from kfacopt.layers.call import Chunk
from kfacopt.preconditioners.base import Shapes, Sums
from kfacopt.preconditioners.eigen import Eigen
from kfacopt.preconditioners.kronecker import Kronecker

_FLOOR = 0.01
"""This share of the mean bounds a ratio along directions that the factors had not yet met."""


class Corrected(Kronecker):
    """The scales are `Σₙ (Q_Bᵀ g[n] Q_A)²`, the curvature's true diagonal in that basis."""

    treatment = "eigenvalue-corrected"
    uses_moments = True

    def moment_shapes(self) -> Shapes:
        return {"scales": (self.groups, *(side.padded for side in self.sides.values()))}

    def state_shapes(self) -> Shapes:
        return super().state_shapes() | self.moment_shapes()

    def add_moments(self, sums: Sums, chunks: Sequence[Chunk]) -> None:
        (output, input_), (left, right) = self.sides.values(), self.bases()
        rotated = [(output.rotate(b, left), input_.rotate(a, right)) for b, a in self.pairs(chunks)]
        sums["scales"] += squared_gradient_sum(rotated)

    def absorb_moments(self, sums: Sums, scale: float, decay: float) -> None:
        self.state["scales"].lerp_(
            self._on_our_scale(self._pool(sums["scales"]) * scale), 1 - decay
        )

    def _on_our_scale(self, scales: Tensor) -> Tensor:
        if self.recipe.exponent is None:
            return scales
        return self.to_unit_mean(scales, self.outputs * self.inputs)

    def _pool(self, scales: Tensor) -> Tensor:
        """Average the scales over each factor's null space, whose basis is rounding's choice."""
        for name, side in self.sides.items():
            if side.width > 1:
                values = self.state[f"{name}_eigenvalues"].unsqueeze(-1)
                null = values <= 16 * torch.finfo(values.dtype).eps * values.amax(2, keepdim=True)
                rows = scales.unflatten(1, (side.blocks, side.width))
                mean = (rows * null).sum(2, keepdim=True) / null.sum(2, keepdim=True).clamp_min(1)
                scales = torch.where(null, mean, rows).flatten(1, 2)
            scales = scales.mT
        return scales

    def rebase(self, eigens: Sequence[Eigen]) -> None:
        """Carry the scales into the new basis, until they are measured there.

        What is carried is their ratio to the eigenvalue products, by the squared overlaps of old
        and new directions. That is exact when directions only change places. Carrying the scales
        themselves would smear the largest over all the others.
        """
        if not self.state["ready"]:
            super().rebase(eigens)
            self.state["scales"].copy_(self._on_our_scale(self.eigenvalue_products()))
            return
        products, floor = self._products_and_floor()
        ratio = (self.state["scales"] + floor) / (products + floor)
        bases = zip(self.bases(), eigens, strict=True)
        left, right = ((old.mT @ new.basis).square_() for old, new in bases)
        super().rebase(eigens)
        products, floor = self._products_and_floor()
        carried = self.between(left, ratio, right) * (products + floor) - floor
        self.state["scales"].copy_(self._on_our_scale(carried.clamp_min_(0)))

    def _products_and_floor(self) -> tuple[Tensor, Tensor]:
        products = self._on_our_scale(self.eigenvalue_products())
        means = (x.mean((1, 2), keepdim=True) for x in (products, self.state["scales"]))
        return products, (_FLOOR * torch.maximum(*means)).clamp_min(
            torch.finfo(products.dtype).tiny
        )

    def spectrum(self) -> Tensor:
        return self.state["scales"]

    def solve(self, matrix: Tensor, damping: float) -> Tensor:
        if self.recipe.exponent is None:
            return super().solve(matrix, damping)
        return self.scale_in_basis(matrix, (self.spectrum() + damping).pow_(-self.recipe.exponent))
