"""What the optimizer keeps for one matrix of parameters."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import IntEnum
from numbers import Real

from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.found import as_found
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.curvature import Power, Preconditioner, Shapes, State


class Visibility(IntEnum):
    """How a matrix's uses are seen. Checkpoints hold the number."""

    CALLED = 0
    """Its module's calls are tapped."""
    SOUGHT = 1
    """The torch functions that use it are tapped."""
    OPAQUE = 2
    """No use can be tapped, but it is assumed to be in a product, as inside a fused kernel."""
    UNMULTIPLIED = 3
    """It is a bare parameter that met no matrix product, such as a table of positions."""


MOMENTS = {"momentum", "second_moment", "adam_steps"}
"""The state's keys that belong to each parameter. All other keys belong to its matrix."""

FIRST_VALUES: State = {
    "offered": False,  # whether it has been through a step that collects
    "collections": 0,  # how many steps' statistics are in the averages
    "stale": False,  # whether the averages have moved since the last decomposition
    "ready": False,  # whether there has been a decomposition
    "rows": 0.0,  # the running mean of a step's rows, over all ranks
    "has_role": False,  # whether a forward pass has shown if it is a head
    "is_head": False,
    "is_flipped": False,  # whether its rows stand for its inputs, as a bare parameter's may
    **Power()._asdict(),  # the damping and exponents of the last decomposition
}
"""The numbers in a new matrix's state. Every rank has them, whichever holds its tensors."""


@dataclass(eq=False)
class TrainedMatrix:
    """This is a view of the state that is filed under a matrix's first parameter."""

    weights: WeightMatrix
    preconditioner: Preconditioner
    fixed_role: Role | None = Role.HIDDEN
    """The role that its type or its parameter group gives it. None leaves that to its use."""
    is_optional: bool = False
    """Whether it goes without curvature where that would not pay."""
    is_adapter: bool = False
    extras: State = field(default_factory=dict)
    """The update's own entries in the state, each with its first value or its tensor's shape."""
    is_private: bool = False
    """Whether a `PrivateOptimizer` forbids tapping it. It then steps as an opaque matrix does."""
    owner: int | None = None
    """The rank that holds its tensors, unless all do."""
    is_held: bool = True
    """Whether this rank holds them."""

    def __post_init__(self) -> None:
        self.layer, self.state = self.weights.layer, self.preconditioner.state
        self.parameter: Tensor = self.layer.parameters[0]
        self.shape = self.layer.shape
        self.keeps_curvature = bool(self.preconditioner.shapes())

    @property
    def layout(self) -> int:
        """The layer's layout, coded as an integer because some checkpointers take only numbers."""
        layer = self.layer
        flags = (layer.weight is not None) + 2 * (layer.bias is not None) + 4 * layer.transposed
        return 8 * layer.groups + flags

    @property
    def geometry(self) -> Hashable:
        """A key that matrices share if they can be stacked in one tensor."""
        layer, shapes = self.layer, (p.shape for p in self.layer.parameters)
        return type(layer), self.layout, layer.units, layer.is_bare, *shapes

    @property
    def role(self) -> Role:
        other = Role.EMBEDDING if isinstance(self.layer, Embedding) else Role.HIDDEN
        return self.fixed_role or (Role.HEAD if self.state["is_head"] else other)

    @property
    def lacks_role(self) -> bool:
        return self.fixed_role is None and not self.state["has_role"]

    @property
    def visibility(self) -> Visibility:
        return Visibility.OPAQUE if self.is_private else Visibility(self.state["visibility"])

    @property
    def can_step(self) -> bool:
        """Whether the update rule can step it. Until then its parameters take AdamW steps."""
        state = self.state
        if state["ready"] or (self.is_optional and state["rows"]):
            return True
        needs_no_curvature = state["offered"] and not self.keeps_curvature
        return self.visibility is Visibility.OPAQUE or needs_no_curvature

    @property
    def is_unknown(self) -> bool:
        """Whether it has had no statistics yet, and has not been marked as impossible to tap."""
        was_seen = self.state["collections"] or self.state["rows"] or self.can_step
        return not was_seen and self.visibility < Visibility.OPAQUE

    @property
    def has_history(self) -> bool:
        return any(self.state.get(key) for key in ("offered", "collections", "rows"))

    @property
    def may_need_adamw(self) -> bool:
        """Whether Adam's moments are allocated up front, so that the state's keys never change."""
        return self.layer.is_bare and self.parameter.dim() == 2

    def watched_layers(self) -> list[Layer]:
        """Return the layers to tap for its statistics."""
        layers = self.weights.layers if self.keeps_curvature else []
        if self.visibility is not Visibility.SOUGHT:
            return [layer for layer in layers if not layer.is_found]
        return layers + [as_found(layer) for layer in layers if not layer.by_operator]

    def shapes(self) -> Shapes:
        """Return the shapes of the tensors that its holder has."""
        extras = {key: x for key, x in self.extras.items() if isinstance(x, tuple)}
        return self.preconditioner.shapes() | extras

    def held_shapes(self) -> Shapes:
        return self.shapes() if self.is_held else {}

    def choices(self) -> State:
        """Return the entries that decide what is kept. Saved state fits only if it has the same."""
        return {"layout": self.layout, "optional": self.is_optional, "is_adapter": self.is_adapter}

    def new_state(self) -> State:
        tensors = {key: zeros(self.parameter, *shape) for key, shape in self.held_shapes().items()}
        return self._first_values() | tensors

    def misfit(self) -> str | None:
        """Return, in words, what the state lacks or has in another form."""
        for key in self._first_values():
            if not isinstance(self.state.get(key), Real):
                return f"no {key}"
        for key, shape in self.held_shapes().items():
            if not isinstance(tensor := self.state.get(key), Tensor):
                return f"no {key}"
            if tensor.shape != shape:
                return f"a {key} of shape {tuple(tensor.shape)}, not {shape}"
        return None

    def _first_values(self) -> State:
        extras = {key: x for key, x in self.extras.items() if not isinstance(x, tuple)}
        return FIRST_VALUES | self.choices() | extras | {"visibility": int(self.weights.is_found)}
