"""What the optimizer asks of a preconditioner."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from kfacopt.contractions import Pair
from kfacopt.layers.call import Chunk
from kfacopt.layers.discovery import Block
from kfacopt.precision import working_dtype
from kfacopt.preconditioners.eigen import Eigen

State = dict[str, Any]
Sums = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Recipe:
    """The choices that all preconditioners of one optimizer share."""

    exponent: float | None
    """The power of the curvature that the normalized update divides by. None keeps true scale."""
    max_factor_dim: int
    reduce: bool


class Preconditioner(ABC):
    """The curvature of one block, `[G, O, I]`. All that lasts is in `state`.

    It learns from two kinds of statistic, each a plain sum that can run over passes, micro-batches
    and ranks: factors, which give a basis, and second moments in a basis. A sum with four axes
    holds symmetric matrices.
    """

    treatment: ClassVar[str]
    uses_moments: ClassVar[bool]
    grafted: ClassVar[bool] = False
    """Whether a normalized step takes the length of Adam's, rather than a fixed one.

    A curvature that misses the stiff directions lets the weights oscillate along them. Adam's step
    then shrinks, and a fixed one does not.
    """

    def __init__(self, block: Block, state: State, recipe: Recipe) -> None:
        self.block, self.state, self.recipe = block, state, recipe
        self.groups, self.outputs, self.inputs = block.layer.shape
        self.units = block.layer.units
        self.members: Sequence[Any] = ()
        """What this was joined from, if it was."""

    def joined(self, others: Sequence["Preconditioner"]) -> "Preconditioner":
        """One that solves for this and others of its layout, with their groups end to end."""
        if not others:
            return self
        result, members = copy.copy(self), [self, *others]
        result.members, result.state = members, _JoinedState(members)
        result.groups, result.units = self.groups * len(members), self.units * len(members)
        return result

    @property
    def parameter(self) -> Tensor:
        """The parameter that the state is filed under, and whose device it is on."""
        return self.block.layer.parameters[0]

    @cached_property
    def largest_tensor(self) -> int:
        """Its number of entries. A thin layer's bases outgrow its weight."""
        return max(map(math.prod, (self.parameter.shape, *self.state_shapes().values())))

    def zeros(self, shapes: Shapes) -> Sums:
        like = self.parameter
        return {
            key: torch.zeros(shape, dtype=working_dtype(like), device=like.device)
            for key, shape in shapes.items()
        }

    @abstractmethod
    def state_shapes(self) -> Shapes: ...

    @abstractmethod
    def describe(self) -> str:
        """The sizes of what is kept, for people."""

    @abstractmethod
    def solve(self, matrix: Tensor, damping: float) -> Tensor:
        """The damped inverse curvature, or its power, times a matrix `[G, O, I]`."""

    @abstractmethod
    def quadratic(self, matrix: Tensor) -> Tensor:
        """`vec(M)ᵀ F vec(M)` for the undamped curvature F."""

    def cached(self) -> list[Tensor]:
        """Tensors held besides the state, because they are derived from it."""
        return []

    # Factors. A preconditioner without a basis leaves these alone.

    def factor_shapes(self) -> Shapes:
        return {}

    def add_activations(self, sums: Sums, chunks: Sequence[Chunk], ignored: Tensor | None) -> None:  # noqa: B027
        """Add to the sums what the layer saw, once for each forward."""

    def add_backprops(self, sums: Sums, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """Add to the sums what one curvature pass brought back."""

    def absorb_factors(self, sums: Sums, scale: float, decay: float) -> None:  # noqa: B027
        """Move the averages toward one step's sums. `scale` makes `Σ b bᵀ` the curvature's."""

    def factors(self) -> list[Tensor]:
        return []

    def rebase(self, eigens: Sequence[Eigen]) -> None:  # noqa: B027
        """Take on the decompositions of `factors()`."""

    # Second moments. A preconditioner that does not use them leaves these alone.

    def moment_shapes(self) -> Shapes:
        return {}

    def add_moments(self, sums: Sums, chunks: Sequence[Chunk]) -> None:  # noqa: B027
        """Add to the sums the squared per-sample gradients of one curvature pass."""

    def absorb_moments(self, sums: Sums, scale: float, decay: float) -> None:  # noqa: B027
        """As `absorb_factors`."""

    def pairs(self, chunks: Sequence[Chunk]) -> list[Pair]:
        """Each call's B and A, in the block's own orientation."""
        flips = self.block.flips
        return [(c.a(), c.b()) if flips(c.call.layer) else (c.b(), c.a()) for c in chunks]

    def over_units(self, values: Tensor) -> Tensor:
        """`[G]` values summed within each unit, again as `[G]`."""
        if self.units == self.groups:
            return values
        by_unit = values.view(self.units, -1)
        return by_unit.sum(1, keepdim=True).expand_as(by_unit).flatten()

    def to_unit_mean(self, values: Tensor, count: int) -> Tensor:
        """Non-negative `[G, ...]` values, `count` to a group, scaled to mean 1 in each unit."""
        mean = self.over_units(values.flatten(1).sum(1)) / (count * self.groups // self.units)
        return divide(values, mean)


class _JoinedState(State):
    """Concatenates only the tensors that are read."""

    def __init__(self, members: Sequence[Preconditioner]) -> None:
        self._members = members

    def __missing__(self, key: str) -> Tensor:
        return torch.cat([member.state[key] for member in self._members])


def divide(x: Tensor, by: Tensor) -> Tensor:
    """`[G, ...]` values over `[G]` non-negative divisors. Where a divisor is zero, zero."""
    usable = by >= torch.finfo(by.dtype).tiny
    return x * torch.where(usable, by.reciprocal(), 0).view(-1, *[1] * (x.dim() - 1))
