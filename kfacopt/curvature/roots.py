"""K-FAC's factors with one power of each, for an update that needs no eigenbasis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.curvature.block import CurvatureBlock, Shapes, State
from kfacopt.curvature.eigen import Eigen
from kfacopt.curvature.estimator import Estimator
from kfacopt.curvature.factor import Factor, Kronecker
from kfacopt.curvature.scaling import divide

_ROUNDINGS = 512
"""The least damping, in roundings of the top eigenvalue.

A product leaks rounding error from the top direction into all others. With less damping than this,
the roots would make that error the largest part of the step.
"""


_CAUTION = 2
"""How many rows count as one independent sample. A sequence's or an image's are much alike."""


def shrinkage(values: Tensor, size: int, variance: Tensor) -> Tensor:
    """`[G]`: how much of the spread of eigenvalues `[G, blocks, width]` is chance, from 0 to 1.

    For n rows, blocks S and the mean eigenvalue m, it is `Σ (tr² S + tr S²) / (n Σ ‖S - m I‖²)`, as
    in oracle approximating shrinkage (Chen et al., 2010). Unless the eigenvalues move so far toward
    m, the directions that a few rows happened to miss take all of the step.
    """
    relative = divide(values, values.sum((1, 2)) / size)
    squares = relative.square().sum((1, 2))
    chance = _CAUTION * variance * (relative.sum(2).square().sum(1) + squares)
    return (chance / (squares - size).clamp_min(1e-6)).clamp_max(1)


class RootBlock(CurvatureBlock):
    """Keeps `(factor / its mean eigenvalue + damping)⁻ᵖ` for each side, in place of its basis.

    The factor is first shrunk toward the identity, by `shrinkage`.

    That is two matrices for a side and not three. The state says which damping and exponents the
    roots were made with, and other ones take a new decomposition.
    """

    def curvature_shapes(self) -> Shapes:
        return {"variance": (1,)} | {
            f"{name}_{kind}": side.shape(self.groups)
            for name, side in self.structures.items()
            for kind in ("factor", "root")
        }

    def new_state(self) -> State:
        return super().new_state() | self._made_with(damping=0.0)

    def update_averages(self, estimator: Estimator, scale: float, decay: float) -> None:
        """`variance` is that of such an average, if each row's were 1."""
        super().update_averages(estimator, scale, decay)
        self.state["variance"].mul_(decay**2).add_((1 - decay) ** 2 / estimator.rows.clamp_min(1))

    def suits(self, damping: float) -> bool:
        return self._made_with(damping).items() <= self.state.items()

    def set_decomposition(self, eigens: Sequence[Eigen], damping: float) -> None:
        sides = zip(self.structures.items(), eigens, self.exponents, strict=True)
        for (name, side), eigen, exponent in sides:
            floor = _ROUNDINGS * torch.finfo(eigen.values.dtype).eps if side.width > 1 else 0
            chance = shrinkage(eigen.values, side.size, self.state["variance"]).view(-1, 1, 1)
            root = eigen.root(exponent, damping, side.size, self.layer, floor, chance)
            self.state[f"{name}_root"].copy_(root)
        self.state.update(self._made_with(damping))

    def roots(self, damping: float) -> Kronecker:
        return Kronecker(*(Factor.of(self.state[f"{name}_root"]) for name in self.structures))

    def _made_with(self, damping: float) -> dict[str, float]:
        output, input_ = self.exponents
        return {"damping": float(damping), "output_exponent": output, "input_exponent": input_}
