"""The two forms in which a matrix's curvature is kept: roots of its factors, or an eigenbasis.

Both start from K-FAC's `BB ⊗ AA` (Martens and Grosse, 2015), as running averages.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.decomposition import (
    ROUNDINGS,
    Eigen,
    decompose,
    decomposition_cost,
    may_fail,
    negative_powers,
)
from kfacopt.estimation.estimator import Estimator
from kfacopt.estimation.factor import (
    Factor,
    Identity,
    Kronecker,
    Structures,
    divide,
    normalize,
    to_unit_mean,
    trace,
)
from kfacopt.layers.base import Layer

State = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

_ROWS_PER_SAMPLE = 2
"""How many rows count as one independent sample. A sequence's or an image's are much alike."""

_FLOOR = 0.01
"""The share of the mean that is added to both terms of a ratio, to bound it where they are 0."""

_SQUARE_WEIGHT = 0.01
"""The weight with which an entry's present square is added to a diagonal curvature."""


class Power(NamedTuple):
    """Each side of the curvature is taken as `(factor / its mean eigenvalue + damping)⁻ᵖ`."""

    damping: float = 0.0
    output_exponent: float = 0.0
    input_exponent: float = 0.0


class Preconditioner:
    """A preconditioner holds the curvature of one matrix `[G, O, I]`. This base class keeps none.

    Args:
        sides: How much of each factor is kept.
        state: Where its tensors are, under the keys of `shapes()`.
        true_scale: Whether the averages keep their scale. If not, each step counts alike in them.
    """

    name = "Kronecker"
    has_scales = False
    """Whether it measures per-sample gradients."""

    def __init__(self, layer: Layer, sides: Structures, state: State, true_scale: bool) -> None:
        self.layer, self.sides, self.state, self.true_scale = layer, sides, state, true_scale
        self.groups, self.outputs, self.inputs = layer.shape

    def shapes(self) -> Shapes:
        return {f"{name}_factor": side.shape(self.groups) for name, side in self.sides.items()}

    def factors(self) -> list[Tensor]:
        return [self.state[f"{name}_factor"] for name in self.sides]

    def results(self) -> list[Tensor]:
        """Return the tensors that `refresh` writes."""
        keys = (key for key in self.shapes() if not key.endswith(("_factor", "variance")))
        return [self.state[key] for key in keys]

    def describe(self) -> str:
        """Return the sizes of what is kept, for people."""
        product = " ⊗ ".join(map(str, self.sides.values()))
        return product if self.groups == 1 else f"{self.groups} × ({product})"

    def update(self, estimator: Estimator, scale: float, weight: float) -> None:
        """Move the averages toward one step's sums. `scale` makes `Σ b bᵀ` the curvature's."""
        for average, factor in zip(self.factors(), estimator.factors(scale), strict=False):
            new = factor if self.true_scale else normalize(factor, trace(factor), self.layer)
            self._update_average(average, new, weight)

    def is_made_for(self, power: Power) -> bool:
        """Return whether the last refresh's results are valid for this damping and exponents."""
        return True

    @staticmethod
    def refresh(powers: Mapping[Any, Power]) -> list[bool]:
        """Decompose the factors of several of this form together. Return which succeeded."""
        return [True] * len(powers)

    def apply(self, matrices: Tensor, power: Power) -> Tensor:
        """Return `[G, O, I]` divided by a power of the curvature, as a new tensor."""
        return matrices.clone()

    def cropped(self, matrices: Tensor) -> Tensor:
        """Return the matrices without the padding of split sides."""
        is_whole = matrices.shape[1:] == (self.outputs, self.inputs)
        return matrices if is_whole else matrices[:, : self.outputs, : self.inputs]

    def _update_average(self, average: Tensor, new: Tensor, weight: float) -> None:
        new.nan_to_num_(0, 0, 0)
        if self.layer.is_stack:  # an expert that met no row keeps its average
            has_rows = new.any(dim=tuple(range(1, new.dim())), keepdim=True)
            average.lerp_(new, has_rows.to(new.dtype) * weight)
        else:
            average.lerp_(new, weight)


class Roots(Preconditioner):
    """This keeps one power of each factor, for an update that needs no eigenbasis.

    That is two matrices for a side and not three. Another power takes a new decomposition.
    """

    def shapes(self) -> Shapes:
        roots = {f"{name}_root": side.shape(self.groups) for name, side in self.sides.items()}
        return super().shapes() | roots | {"variance": (self.layer.separate_layers,)}

    def update(self, estimator: Estimator, scale: float, weight: float) -> None:
        """Move the averages, and track the variance that they would have if each row's were 1."""
        super().update(estimator, scale, weight)
        weights = estimator.rows.sign() * weight
        new = weights.square() / estimator.rows.clamp_min(1)
        self.state["variance"].mul_((1 - weights).square()).add_(new)

    def is_made_for(self, power: Power) -> bool:
        state = self.state
        return power == (state["damping"], state["output_exponent"], state["input_exponent"])

    @staticmethod
    def refresh(powers: Mapping["Roots", Power]) -> list[bool]:
        damped = [x for roots, power in powers.items() for x in roots._damped(power.damping)]
        results = negative_powers(damped, [p for power in powers.values() for p in power[1:]])
        succeeded = []
        for roots, *pair in zip(powers, results[::2], results[1::2], strict=True):
            succeeded.append(all(not may_fail(x) or x.sum().isfinite() for x in pair))
            for old, new in zip(roots.results(), pair, strict=True) if succeeded[-1] else ():
                old.copy_(new)
        return succeeded

    @cached_property
    def roots(self) -> Kronecker:
        return Kronecker(*map(Factor.of, self.results()))

    def apply(self, matrices: Tensor, power: Power) -> Tensor:
        return self.cropped(self.roots.multiply(matrices))

    def _damped(self, damping: float) -> Iterator[Tensor]:
        """Yield each side's factor, shrunk toward the identity and damped.

        A product leaks rounding error from the top direction into all others. With less damping
        than `ROUNDINGS`, the roots would make that error the largest part of the step.
        """
        for factor, side in zip(self.factors(), self.sides.values(), strict=True):
            variance = self.state["variance"]
            if self.layer.is_stack:  # an expert's weights add up to less than 1 if it began late
                variance = divide(variance, trace(factor).square())
            chance = shrinkage(factor, side.size, variance).view(-1, 1, 1)
            entries = side.size * self.groups // self.layer.units
            damped = normalize(factor, trace(factor) / entries, self.layer)
            damped.mul_(1 - chance.unsqueeze(3))
            floor = ROUNDINGS * torch.finfo(factor.dtype).eps if side.width > 1 else 0
            least = torch.linalg.matrix_norm(damped).unsqueeze(2).mul_(floor)
            damped.diagonal(dim1=2, dim2=3).add_(torch.maximum(chance + damping, least))
            yield damped


def shrinkage(factor: Tensor, size: int, variance: Tensor) -> Tensor:
    """Return how much of the spread of a factor's eigenvalues is chance, `[G]`, from 0 to 1.

    For n rows, blocks S and the mean eigenvalue m, it is `Σ (tr² S + tr S²) / (n Σ ‖S - m I‖²)`, as
    in oracle approximating shrinkage (Chen et al., 2010). Unless the eigenvalues move so far toward
    m, the directions that a few rows happened to miss take all of the step.
    """
    relative = divide(factor, trace(factor) / size)
    squares = torch.linalg.vector_norm(relative, dim=(1, 2, 3)).square_()
    traces = relative.diagonal(dim1=2, dim2=3).sum(2)
    chance = _ROWS_PER_SAMPLE * variance * (traces.square().sum(1) + squares)
    return (chance / (squares - size).clamp_min(1e-6)).clamp_max(1)


class Eigenbasis(Preconditioner):
    """This keeps the curvature as `(Q_B ⊗ Q_A) diag(spectrum) (Q_B ⊗ Q_A)ᵀ`.

    The spectrum holds the products of the factors' eigenvalues. With `has_scales` it holds the
    measured `Σₙ (Q_Bᵀ g[n] Q_A)²` instead, which is EKFAC (George et al., 2018). With no sides the
    bases are the identity, and that is the curvature's diagonal.
    """

    def __init__(
        self, layer: Layer, sides: Structures, state: State, true_scale: bool, has_scales: bool
    ) -> None:
        super().__init__(layer, sides, state, true_scale)
        self.has_scales, self._scales = has_scales, "scales" if sides else "diagonal"
        if has_scales:
            self.name = "eigenvalue-corrected" if sides else "diagonal"

    @classmethod
    def of(cls, estimator: Estimator) -> "Eigenbasis":
        """Return an eigenbasis that holds an estimator's factors, and is ready for `refresh`."""
        eigenbasis = cls(estimator.layer, estimator.sides, {}, true_scale=True, has_scales=False)
        state, like = eigenbasis.state, estimator.rows
        state.update(zip(eigenbasis.shapes(), estimator.factors(), strict=False))
        state |= {
            key: zeros(like, *x) for key, x in eigenbasis.shapes().items() if key not in state
        }
        return eigenbasis

    def shapes(self) -> Shapes:
        shapes = super().shapes()
        for name, side in self.sides.items():
            shapes[f"{name}_basis"] = side.shape(self.groups)
            shapes[f"{name}_eigenvalues"] = side.shape(self.groups)[:-1]
        padded = [x.blocks * x.width for x in self.sides.values()] or [self.outputs, self.inputs]
        return shapes | {self._scales: (self.groups, *padded)} if self.has_scales else shapes

    def describe(self) -> str:
        return super().describe() if self.sides else f"diag {math.prod(self.layer.shape)}"

    def eigens(self) -> list[Eigen]:
        return [Eigen(self.state[f"{x}_eigenvalues"], self.state[f"{x}_basis"]) for x in self.sides]

    def basis(self, inverse: bool = False) -> Kronecker:
        """Return `Q_B ⊗ Q_A`, or its inverse."""
        if not self.sides:
            return Kronecker(Identity(self.outputs), Identity(self.inputs))
        bases = (eigen.basis.mT if inverse else eigen.basis for eigen in self.eigens())
        return Kronecker(*(Factor(q) if q.shape[2] > 1 else Identity(q.shape[1]) for q in bases))

    def spectrum(self) -> Tensor:
        """Return the curvature along each direction of the basis, `[G, O, I]`, padded."""
        return self.state[self._scales] if self.has_scales else self._eigenvalue_products()

    def update(self, estimator: Estimator, scale: float, weight: float) -> None:
        super().update(estimator, scale, weight)
        if estimator.squares is not None:
            scales = self._normalized(self._pool_null_spaces(estimator.squares) * scale)
            self._update_average(self.spectrum(), scales, weight)

    @staticmethod
    def refresh(powers: Mapping["Eigenbasis", Power]) -> list[bool]:
        results = iter(decompose([x for eigenbasis in powers for x in eigenbasis.factors()]))
        succeeded = []
        for eigenbasis in powers:
            eigens = [eigen for eigen in islice(results, len(eigenbasis.sides)) if eigen]
            succeeded.append(len(eigens) == len(eigenbasis.sides))
            if eigens and succeeded[-1]:
                eigenbasis._change_basis(eigens)
        return succeeded

    def apply(self, matrices: Tensor, power: Power) -> Tensor:
        scales = self.damped(matrices, power.damping).pow_(-power.output_exponent)
        return self.scale(matrices, scales)

    def damped(self, matrices: Tensor, damping: float) -> Tensor:
        """Return what `apply` divides these matrices by a power of, as a new tensor."""
        damped = self.spectrum() + damping
        if not self.sides:
            # A diagonal is a few steps old. A token or unit that has come alive since then would
            # take up the layer's whole step, so each entry's own square counts for a little too.
            damped.add_(self._normalized(matrices.square()), alpha=_SQUARE_WEIGHT)
        return damped

    def scale(self, matrices: Tensor, scales: Tensor) -> Tensor:
        """Return `Q_B (scales ⊙ Q_Bᵀ M Q_A) Q_Aᵀ`."""
        scaled = self.basis().multiply(matrices) * scales
        return self.cropped(self.basis(inverse=True).multiply(scaled))

    def _eigenvalue_products(self) -> Tensor:
        bb, aa = (eigen.values.flatten(1) for eigen in self.eigens())
        return bb.unsqueeze(2) * aa.unsqueeze(1)

    def _normalized(self, scales: Tensor) -> Tensor:
        count = self.outputs * self.inputs
        return scales if self.true_scale else to_unit_mean(scales, count, self.layer)

    def _pool_null_spaces(self, scales: Tensor) -> Tensor:
        """Average the scales over each factor's null space, whose basis is rounding's choice."""
        for values in (eigen.values.unsqueeze(-1) for eigen in self.eigens()):
            if values.shape[2] > 1:
                null = values <= 16 * torch.finfo(values.dtype).eps * values.amax(2, keepdim=True)
                rows = scales.unflatten(1, values.shape[1:3])
                mean = (rows * null).sum(2, keepdim=True) / null.sum(2, keepdim=True).clamp_min(1)
                scales = torch.where(null, mean, rows).flatten(1, 2)
            scales = scales.mT
        return scales

    def _change_basis(self, eigens: Sequence[Eigen]) -> None:
        """Store new eigenvectors, and carry any scales over until they are measured there.

        What is carried is their ratio to the eigenvalue products, by the squared overlaps of old
        and new directions. That is exact when directions only change places. Carrying the scales
        themselves would smear the largest over all the others.
        """
        pairs, ratio = list(zip(self.eigens(), eigens, strict=True)), None
        if self.has_scales and self.state["ready"]:
            products, floor = self._products_and_floor()
            overlaps = Kronecker(*(Factor.of((a.basis.mT @ b.basis).square_()) for a, b in pairs))
            ratio = overlaps.multiply((self.spectrum() + floor) / (products + floor))
        for old, new in pairs:
            old.values.copy_(new.values)
            old.basis.copy_(new.basis)
        if self.has_scales:
            scales, floor = self._products_and_floor()
            if ratio is not None:
                scales = self._normalized((ratio * (scales + floor) - floor).clamp_min_(0))
            self.spectrum().copy_(scales)

    def _products_and_floor(self) -> tuple[Tensor, Tensor]:
        products = self._normalized(self._eigenvalue_products())
        means = (x.mean((1, 2), keepdim=True) for x in (products, self.spectrum()))
        tiny = torch.finfo(products.dtype).tiny
        return products, (_FLOOR * torch.maximum(*means)).clamp_min(tiny)


def refresh_together(
    powers: Mapping[Any, Power], ranks: Ranks, owners: Mapping[Any, int] = MappingProxyType({})
) -> list[bool]:
    """Refresh preconditioners of one form, each on one rank. Return which succeeded, on all ranks.

    One that is in `owners` is refreshed by its owner, and stays there. The others are divided
    among the ranks by their cost, and sent to all.
    """
    if not powers:
        return []
    shared = [x for x in powers if x not in owners]
    costs = [[decomposition_cost(x.factors())] for x in shared]
    workers = {**owners, **dict(zip(shared, ranks.divide(costs), strict=True))}
    mine = {x: power for x, power in powers.items() if workers[x] == ranks.rank}
    first = next(iter(powers))
    succeeded = dict(zip(mine, first.refresh(mine), strict=True))
    sent = [x for x in shared if x.sides]
    ranks.broadcast_from_owners((workers[x], result) for x in sent for result in x.results())
    return ranks.any([succeeded.get(x, False) for x in powers], first.layer.parameters[0].device)
