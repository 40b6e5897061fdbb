"""What the optimizer asks of an update rule."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from kfacopt.estimation.factor import Structures, choose_structures
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket, Exchange
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.matrix import TrainedMatrix
from kfacopt.preconditioners.policy import Treatment


@dataclass(frozen=True)
class UpdateRule(ABC):
    """A rule decides what each matrix keeps, and turns gradients into steps. It holds no state."""

    optimizer: str
    """`"KFAC"`, `"EKFAC"` or `"DiagGGN"`."""
    max_factor_dim: int | None
    has_ggn: bool
    """Whether the curvature is the GGN, and not the empirical Fisher."""
    kl_clip: float | None

    @abstractmethod
    def matrices(
        self,
        candidates: Sequence[WeightMatrix],
        state: Mapping[Tensor, State],
        given_roles: Mapping[Tensor, Role],
        adapters: Collection[Tensor],
    ) -> list[TrainedMatrix]:
        """Return what is kept for each matrix that is not left to AdamW. Nothing is allocated."""

    @abstractmethod
    def treatment(self, matrix: TrainedMatrix) -> Treatment:
        """Return how the matrix steps, which follows from its state alone."""

    @abstractmethod
    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        """Move the parameters that the buckets have selected. This never waits for the device."""

    def sides(self, layer: Layer) -> Structures:
        return {} if self.optimizer == "DiagGGN" else choose_structures(layer, self.max_factor_dim)
