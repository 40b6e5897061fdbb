"""The curvature's diagonal."""

from collections.abc import Sequence

from torch import Tensor

from kfacopt.contractions import squared_gradient_sum
from kfacopt.layers.call import Chunk
from kfacopt.layers.rows import widened
from kfacopt.preconditioners.base import Preconditioner, Shapes, Sums

_OWN_SHARE = 0.01


class Diagonal(Preconditioner):
    """`Σₙ g[n]²`, over the samples and the curvature passes."""

    treatment = "diagonal"
    uses_moments = True
    grafted = True

    def moment_shapes(self) -> Shapes:
        return {"diagonal": (self.groups, self.outputs, self.inputs)}

    def state_shapes(self) -> Shapes:
        return self.moment_shapes()

    def describe(self) -> str:
        return f"diag {self.groups * self.outputs * self.inputs}"

    def add_moments(self, sums: Sums, chunks: Sequence[Chunk]) -> None:
        # A layer that shares the weight but not the bias lacks the last column.
        pairs = [(b, widened(a, self.inputs)) for b, a in self.pairs(chunks)]
        sums["diagonal"] += squared_gradient_sum(pairs)

    def absorb_moments(self, sums: Sums, scale: float, decay: float) -> None:
        diagonal = sums["diagonal"] * scale
        if self.recipe.exponent is not None:
            diagonal = self.to_unit_mean(diagonal, self.outputs * self.inputs)
        self.state["diagonal"].lerp_(diagonal, 1 - decay)

    def solve(self, matrix: Tensor, damping: float) -> Tensor:
        damped: Tensor = self.state["diagonal"] + damping
        if self.recipe.exponent is None:
            return matrix / damped
        # The diagonal is a few steps old. A token or unit that has come alive since then would
        # take up the layer's whole step, so each entry's own square counts for a little too.
        damped.add_(
            self.to_unit_mean(matrix.square(), self.outputs * self.inputs), alpha=_OWN_SHARE
        )
        return damped.pow_(-self.recipe.exponent).mul_(matrix)

    def quadratic(self, matrix: Tensor) -> Tensor:
        return (matrix.square() * self.state["diagonal"]).sum()
