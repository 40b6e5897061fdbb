"""K-FAC's factors with one power of each, for an update that needs no eigenbasis."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.block import CurvatureBlock, Shapes, State
from kfacopt.estimation.estimator import Estimator
from kfacopt.estimation.factor import Factor, Kronecker
from kfacopt.estimation.powers import ROUNDINGS, may_fail, powers
from kfacopt.estimation.scaling import divide, normalize, trace
from kfacopt.estimation.sharing import shared_out

_CAUTION = 2
"""How many rows count as one independent sample. A sequence's or an image's are much alike."""


def shrinkage(factor: Tensor, size: int, variance: Tensor) -> Tensor:
    """`[G]`: how much of the spread of a factor's eigenvalues is chance, from 0 to 1.

    For n rows, blocks S and the mean eigenvalue m, it is `Σ (tr² S + tr S²) / (n Σ ‖S - m I‖²)`, as
    in oracle approximating shrinkage (Chen et al., 2010). Unless the eigenvalues move so far toward
    m, the directions that a few rows happened to miss take all of the step.
    """
    relative = divide(factor, trace(factor) / size)
    squares = torch.linalg.vector_norm(relative, dim=(1, 2, 3)).square_()
    traces = relative.diagonal(dim1=2, dim2=3).sum(2)
    chance = _CAUTION * variance * (traces.square().sum(1) + squares)
    return (chance / (squares - size).clamp_min(1e-6)).clamp_max(1)


class RootBlock(CurvatureBlock):
    """Keeps `(factor / its mean eigenvalue + damping)⁻ᵖ` for each side, in place of its basis.

    The factor is first shrunk toward the identity, by `shrinkage`.

    That is two matrices for a side and not three. The state says which damping and exponents the
    roots were made with, and other ones take a new decomposition.
    """

    def curvature_shapes(self) -> Shapes:
        return {"variance": (self.separate_layers,)} | {
            f"{name}_{kind}": side.shape(self.groups)
            for name, side in self.structures.items()
            for kind in ("factor", "root")
        }

    def first_values(self) -> State:
        return super().first_values() | self._made_with(damping=0.0)

    def update_averages(self, estimator: Estimator, scale: Tensor | float, weight: Tensor) -> None:
        """`variance` is that of such an average, if each row's were 1."""
        super().update_averages(estimator, scale, weight)
        weight = weight * (estimator.rows > 0) if self.layer.is_stack else weight
        new = weight.square() / estimator.rows.clamp_min(1)
        self.state["variance"].mul_((1 - weight).square()).add_(new)

    def matches_damping(self, damping: float) -> bool:
        return self._made_with(damping).items() <= self.state.items()

    @staticmethod
    def decompose(dampings: Mapping["RootBlock", float], ranks: Ranks) -> list[CurvatureBlock]:
        damped = [x for block, damping in dampings.items() for x in block._damped(damping)]
        exponents = [exponent for block in dampings for exponent in block.exponents]

        def solve(indices: list[int]) -> list[tuple[Tensor]]:
            found = powers([damped[i] for i in indices], [exponents[i] for i in indices])
            return [(root.contiguous(),) for root in found]

        roots = [x for (x,) in shared_out(damped, solve, lambda x: [torch.empty_like(x)], ranks)]
        failed: list[CurvatureBlock] = []
        for block, *own in zip(dampings, roots[::2], roots[1::2], strict=True):
            if any(may_fail(root) and not root.sum().isfinite() for root in own):
                failed.append(block)
                continue
            for name, root in zip(block.structures, own, strict=True):
                block.state[f"{name}_root"].copy_(root)
        return failed

    def note_decomposed(self, damping: float) -> None:
        super().note_decomposed(damping)
        self.state.update(self._made_with(damping))

    def _damped(self, damping: float) -> Iterator[Tensor]:
        """Each side's factor, shrunk and damped.

        A product leaks rounding error from the top direction into all others. With less damping
        than `ROUNDINGS`, the roots would make that error the largest part of the step.
        """
        for factor, side in zip(self.factors(), self.structures.values(), strict=True):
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

    def roots(self, damping: float) -> Kronecker:
        return Kronecker(*(Factor.of(self.state[f"{name}_root"]) for name in self.structures))

    def _made_with(self, damping: float) -> dict[str, float]:
        output, input_ = self.exponents
        return {"damping": float(damping), "output_exponent": output, "input_exponent": input_}
