"""K-FAC's factors with one power of each, for an update that needs no eigenbasis."""

from collections.abc import Sequence

import torch

from kfacopt.curvature.block import CurvatureBlock, Shapes, State
from kfacopt.curvature.eigen import Eigen
from kfacopt.curvature.factor import Factor, Kronecker

_ROUNDINGS = 512
"""The least damping, in roundings of the top eigenvalue.

A product leaks rounding error from the top direction into all others. With less damping than this,
the roots would make that error the largest part of the step.
"""


class RootBlock(CurvatureBlock):
    """Keeps `(factor / its mean eigenvalue + damping)⁻ᵖ` for each side, in place of its basis.

    That is two matrices for a side and not three. The state says which damping and exponents the
    roots were made with, and other ones take a new decomposition.
    """

    def state_shapes(self) -> Shapes:
        return {
            f"{name}_{kind}": side.shape(self.groups)
            for name, side in self.structures.items()
            for kind in ("factor", "root")
        }

    def new_state(self) -> State:
        return super().new_state() | self._made_with(damping=0.0)

    def suits(self, damping: float) -> bool:
        return self._made_with(damping).items() <= self.state.items()

    def set_decomposition(self, eigens: Sequence[Eigen], damping: float) -> None:
        sides = zip(self.structures.items(), eigens, self.exponents, strict=True)
        for (name, side), eigen, exponent in sides:
            floor = _ROUNDINGS * torch.finfo(eigen.values.dtype).eps if side.width > 1 else 0
            root = eigen.root(exponent, damping, side.size, self.layer, floor)
            self.state[f"{name}_root"].copy_(root)
        self.state.update(self._made_with(damping))

    def roots(self, damping: float) -> Kronecker:
        return Kronecker(*(Factor.of(self.state[f"{name}_root"]) for name in self.structures))

    def _made_with(self, damping: float) -> dict[str, float]:
        output, input_ = self.exponents
        return {"damping": float(damping), "output_exponent": output, "input_exponent": input_}
