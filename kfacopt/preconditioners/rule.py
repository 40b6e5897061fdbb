"""What the optimizer asks of an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.estimation.structure import choose_structures
from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket, Exchange
from kfacopt.preconditioners.effort import Effort


@dataclass(frozen=True)
class UpdateRule(ABC):
    """Decides what each block keeps, and turns gradients into steps. It holds no state."""

    kind: type[CurvatureBlock]
    max_factor_dim: int | None

    true_scale: ClassVar[bool] = False
    """Whether it needs the curvature of the very loss in `.grad`: its scale, and nothing stale."""
    is_approximate: ClassVar[bool] = False
    """Whether it does as well with TF32's products, and with a sample of a large batch's rows."""
    shards: ClassVar[bool] = False
    """Whether its curvature is sharded by default, where the parameters are."""
    finds_weights: ClassVar[bool] = False
    """Whether it covers the matrices that only their operations show, or no logits lead to."""

    @property
    def grafted(self) -> bool:
        """Whether it needs Adam's moments beside the curvature."""
        return False

    def blocks(
        self,
        blocks: Sequence[Block],
        state: Mapping[Tensor, State],
        given_roles: Mapping[Tensor, Role],
        adapters: Collection[Tensor],
    ) -> list[CurvatureBlock]:
        """What is kept for each block that is not left to AdamW."""
        return [self._block(self.kind, block, state) for block in blocks]

    def _block(
        self,
        kind: type[CurvatureBlock],
        block: Block,
        state: Mapping[Tensor, State],
        extras: State | None = None,
    ) -> CurvatureBlock:
        sides = choose_structures(block.layer, self.max_factor_dim)
        saved, exponents = state[block.layer.parameters[0]], self.exponents(block, Role.HIDDEN)
        return kind(block, saved, sides, self.true_scale, exponents, extras)

    def effort(self, block: CurvatureBlock) -> Effort:
        """What is spent on the block, which follows from its state alone."""
        return Effort(whitens=not block.is_private)

    def adopt_role(self, block: CurvatureBlock) -> None:
        """Give the block the role that is fixed for it, or else the one that its use has shown."""
        other = Role.EMBEDDING if isinstance(block.layer, Embedding) else Role.HIDDEN
        block.role = block.fixed_role or (Role.HEAD if block.state.get("is_head") else other)
        block.exponents = self.exponents(block.block, block.role)

    def note_rows(self, block: CurvatureBlock, rows: float) -> None:  # noqa: B027
        """A step that collects has brought the block so many rows, over all ranks."""

    def adopt_rows(self, block: CurvatureBlock) -> None:  # noqa: B027
        """Let the rows noted so far decide its effort. This comes at the same steps in any run."""

    def seek(self, block: CurvatureBlock) -> bool:
        """Have the block's operations looked for from now on, if that is new and possible."""
        return False

    def note_unseen(self, block: CurvatureBlock, is_fused: bool) -> None:  # noqa: B027
        """Its first gradient came with no statistics. `is_fused` if a custom kernel takes it."""

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        """The powers of the two factors that `Bucket.precondition` divides by, if it is used."""
        return ()

    @abstractmethod
    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        """Move the parameters that the buckets have selected. This never waits for the device."""
