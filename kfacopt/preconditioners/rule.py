"""What the optimizer asks of an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from kfacopt.curvature.block import CurvatureBlock, State
from kfacopt.curvature.structure import choose_structures
from kfacopt.layers.discovery import Block
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket


@dataclass(frozen=True)
class UpdateRule(ABC):
    """Decides what each block keeps, and turns gradients into steps. It holds no state."""

    kind: type[CurvatureBlock]
    max_factor_dim: int | None

    true_scale: ClassVar[bool] = False
    """Whether it needs the curvature of the very loss in `.grad`: its scale, and nothing stale."""

    @property
    def grafted(self) -> bool:
        """Whether it needs Adam's moments beside the curvature."""
        return False

    def curvature(self, block: Block, role: Role, state: State) -> CurvatureBlock | None:
        """What is kept for the block, or None if it is left to AdamW."""
        structures = choose_structures(block.layer, self.max_factor_dim)
        exponents = self.exponents(block, role)
        return self.kind(block, role, state, structures, self.true_scale, exponents)

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        """The powers of the two factors whose roots it multiplies by, if it does."""
        return ()

    @abstractmethod
    def step(self, buckets: Sequence[Bucket]) -> None:
        """Move the parameters that the buckets have selected. This never waits for the device."""
