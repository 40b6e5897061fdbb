"""Curvature as measured second moments of per-sample gradients: in a Kronecker basis, or none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.estimation.block import CurvatureBlock, Shapes
from kfacopt.estimation.eigen import Eigen
from kfacopt.estimation.estimator import Estimator
from kfacopt.estimation.factor import Factor, Identity, Kronecker
from kfacopt.estimation.scaling import to_unit_mean

_FLOOR = 0.01
"""This share of the mean bounds a ratio along directions that the factors had not yet met."""


class CorrectedBlock(CurvatureBlock):
    """EKFAC (George et al., 2018): the scales `Σₙ (Q_Bᵀ g[n] Q_A)²` replace the eigenvalues."""

    treatment = "eigenvalue-corrected"
    has_scales = True

    def curvature_shapes(self) -> Shapes:
        padded = (side.blocks * side.width for side in self.structures.values())
        return super().curvature_shapes() | {"scales": (self.groups, *padded)}

    def spectrum(self) -> Tensor:
        return self.state["scales"]

    def update_averages(self, estimator: Estimator, scale: Tensor | float, weight: Tensor) -> None:
        super().update_averages(estimator, scale, weight)
        if estimator.squares is not None:
            scales = self._on_our_scale(self._pooled(estimator.squares) * scale)
            self._move(self.spectrum(), scales, weight)

    def _on_our_scale(self, scales: Tensor) -> Tensor:
        count = self.outputs * self.inputs
        return scales if self.true_scale else to_unit_mean(scales, count, self.layer)

    def _pooled(self, scales: Tensor) -> Tensor:
        """Average the scales over each factor's null space, whose basis is rounding's choice."""
        for values in (eigen.values.unsqueeze(-1) for eigen in self.eigens()):
            if values.shape[2] > 1:
                null = values <= 16 * torch.finfo(values.dtype).eps * values.amax(2, keepdim=True)
                rows = scales.unflatten(1, values.shape[1:3])
                mean = (rows * null).sum(2, keepdim=True) / null.sum(2, keepdim=True).clamp_min(1)
                scales = torch.where(null, mean, rows).flatten(1, 2)
            scales = scales.mT
        return scales

    def set_decomposition(self, eigens: Sequence[Eigen]) -> None:
        """Carry the scales into the new basis, until they are measured there.

        What is carried is their ratio to the eigenvalue products, by the squared overlaps of old
        and new directions. That is exact when directions only change places. Carrying the scales
        themselves would smear the largest over all the others.
        """
        if not self.state["ready"]:
            super().set_decomposition(eigens)
            self.spectrum().copy_(self._on_our_scale(super().spectrum()))
            return
        products, floor = self._products_and_floor()
        ratio = (self.spectrum() + floor) / (products + floor)
        pairs = zip(self.eigens(), eigens, strict=True)
        overlaps = Kronecker(*(Factor.of((a.basis.mT @ b.basis).square_()) for a, b in pairs))
        super().set_decomposition(eigens)
        products, floor = self._products_and_floor()
        carried = overlaps.multiply(ratio) * (products + floor) - floor
        self.spectrum().copy_(self._on_our_scale(carried.clamp_min_(0)))

    def _products_and_floor(self) -> tuple[Tensor, Tensor]:
        products = self._on_our_scale(super().spectrum())
        means = (x.mean((1, 2), keepdim=True) for x in (products, self.spectrum()))
        tiny = torch.finfo(products.dtype).tiny
        return products, (_FLOOR * torch.maximum(*means)).clamp_min(tiny)


class DiagonalBlock(CorrectedBlock):
    """The curvature's diagonal, `Σₙ g[n]²`: scales with no factors, in the standard basis."""

    treatment = "diagonal"
    has_factors = False

    def curvature_shapes(self) -> Shapes:
        return {"diagonal": (self.groups, self.outputs, self.inputs)}

    def spectrum(self) -> Tensor:
        return self.state["diagonal"]

    def describe(self) -> str:
        return f"diag {self.groups * self.outputs * self.inputs}"

    def set_decomposition(self, eigens: Sequence[Eigen]) -> None:
        """There is none."""

    def eigenbasis(self, inverse: bool = False) -> Kronecker:
        return Kronecker(Identity(self.outputs), Identity(self.inputs))
