"""K-FAC (Martens and Grosse, 2015): a block's curvature as the running average of `BB ⊗ AA`."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar

from torch import Tensor

from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.eigen import Eigen, decompose_blocks, eigenbasis, eigenvalue_products
from kfacopt.estimation.estimator import Estimator
from kfacopt.estimation.factor import Factor, Kronecker
from kfacopt.estimation.scaling import normalize, trace
from kfacopt.estimation.structure import Structures
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import Block
from kfacopt.layers.found import as_sought
from kfacopt.layers.roles import Role
from kfacopt.precision import zeros

State = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


class Visibility(IntEnum):
    """How a matrix's uses are seen. Checkpoints hold the number."""

    CALLED = 0
    """As calls of its module."""
    SOUGHT = 1
    """As operations."""
    OPAQUE = 2
    """Not at all, though it is taken to multiply something, as in a fused kernel."""
    UNMULTIPLIED = 3
    """It is a bare parameter that met no matrix product, such as a table of positions."""


class CurvatureBlock:
    """The curvature of one matrix of parameters, `[G, O, I]`. All that lasts is in `state`.

    Args:
        true_scale: Whether the averages keep their scale. If not, each step counts alike in them.
        exponents: The power of each side that `roots` gives.
        extras: The update's own entries in the state, each with its first value or tensor's shape.
    """

    treatment: ClassVar[str] = "Kronecker"
    has_factors: ClassVar[bool] = True
    has_scales: ClassVar[bool] = False
    """Whether it measures per-sample gradients."""
    takes_statistics: ClassVar[bool] = True

    owner: int | None = None
    """The rank that holds its tensors, unless all do."""
    is_held = True
    """Whether this rank does. Every rank has the rest of its state."""
    is_private = False
    """Whether its uses may not be looked at. It then steps as one whose uses cannot be seen."""
    role = Role.HIDDEN
    fixed_role: Role | None = Role.HIDDEN
    """The role that its type or its parameter group gives it. None leaves that to its use."""

    def __init__(
        self,
        block: Block,
        state: State,
        sides: Structures,
        true_scale: bool,
        exponents: Sequence[float] = (),
        extras: State | None = None,
    ) -> None:
        self.block, self.layer, self.state = block, block.layer, state
        self.exponents, self._extras = exponents, extras or {}
        self.optional: bool = self._extras.get("optional", False)
        """Whether the update can go without this curvature."""
        self.structures, self.true_scale = sides if self.has_factors else {}, true_scale
        self.groups, self.outputs, self.inputs = block.layer.shape
        self.decompositions = 0
        """How many it has been given, for those who keep anything derived from them."""

    @property
    def parameter(self) -> Tensor:
        """The parameter that the state is filed under, and whose device it is on."""
        return self.layer.parameters[0]

    @property
    def can_step(self) -> bool:
        """Until then its parameters take AdamW steps."""
        is_opaque = self.visibility is Visibility.OPAQUE
        return bool(self.state["ready"] or (self.optional and self.state["rows"]) or is_opaque)

    @property
    def lacks_role(self) -> bool:
        """Whether a forward pass has yet to show if it is a head."""
        return self.fixed_role is None and not self.state["has_role"]

    @property
    def visibility(self) -> Visibility:
        return Visibility.OPAQUE if self.is_private else Visibility(self.state.get("visibility", 0))

    @property
    def is_unknown(self) -> bool:
        """Whether no use of it has been seen yet, or known to be missed."""
        was_seen = self.state["collections"] or self.state.get("mean_rows") or self.can_step
        return not was_seen and self.visibility < Visibility.OPAQUE

    @property
    def is_watched(self) -> bool:
        """Whether statistics can reach it."""
        is_sought = self.visibility is Visibility.SOUGHT
        return self.takes_statistics and (is_sought or any(x.compiles for x in self.block.layers))

    @property
    def watched_layers(self) -> list[Layer]:
        """Those to hook for its statistics. Each is sought as an operation if the block is."""
        layers = self.block.layers if self.takes_statistics else []
        if self.visibility is not Visibility.SOUGHT:
            return [layer for layer in layers if layer.compiles]
        return layers + [as_sought(layer) for layer in layers if not layer.by_operator]

    @property
    def separate_layers(self) -> int:
        """How many of its groups meet rows of their own."""
        return self.groups if self.layer.is_stack else 1

    @property
    def has_history(self) -> bool:
        return any(self.state.get(key) for key in ("offered", "collections", "mean_rows"))

    def state_shapes(self) -> Shapes:
        """Those of the tensors that this rank holds."""
        return self.whole_shapes() if self.is_held else {}

    def whole_shapes(self) -> Shapes:
        extras = {key: x for key, x in self._extras.items() if isinstance(x, tuple)}
        return self.curvature_shapes() | extras

    def curvature_shapes(self) -> Shapes:
        shapes = {}
        for name, side in self.structures.items():
            shapes[f"{name}_factor"] = shapes[f"{name}_basis"] = side.shape(self.groups)
            shapes[f"{name}_eigenvalues"] = side.shape(self.groups)[:-1]
        return shapes

    def new_state(self) -> State:
        tensors = {key: zeros(self.parameter, *shape) for key, shape in self.state_shapes().items()}
        return self.first_values() | tensors

    def first_values(self) -> State:
        """Those of the entries that are no tensors."""
        return {key: x for key, x in self._extras.items() if not isinstance(x, tuple)} | {
            "collections": 0,  # how many steps' statistics are in the averages
            "offered": False,  # whether it has been through a step that collects
            "stale": False,  # whether the averages have moved since the last decomposition
            "ready": False,  # whether it can precondition
        }

    def fits_choices(self) -> bool:
        """Whether the state was made under the same choices of what to keep, if there are any."""
        keys = "optional", "is_adapter"
        return all(self.state.get(key) == self._extras.get(key) for key in keys)

    def misfit(self) -> str | None:
        """What the state lacks or has in another shape, in words."""
        shapes = self.state_shapes()
        present = {key for key, value in self.state.items() if value is not None}
        if missing := {*self.first_values(), *shapes} - present:
            return f"no {min(missing)}"
        wrong = (key for key, shape in shapes.items() if self.state[key].shape != shape)
        key = next(wrong, None)
        return key and f"a {key} of shape {tuple(self.state[key].shape)}, not {shapes[key]}"

    def is_current(self) -> bool:
        """False once the layer has been resized, or its state emptied."""
        shape = self.groups, self.outputs, self.inputs
        return "adam_steps" in self.state and self.layer.shape == shape

    def matches_damping(self, damping: float) -> bool:
        """Whether the last decomposition serves this damping."""
        return True

    def describe(self) -> str:
        """The sizes of what is kept, for people."""
        product = " ⊗ ".join(map(str, self.structures.values()))
        return product if self.groups == 1 else f"{self.groups} × ({product})"

    def update_averages(self, estimator: Estimator, scale: Tensor | float, weight: Tensor) -> None:
        """Move the averages toward one step's sums. `scale` makes `Σ b bᵀ` the curvature's.

        `weight` is the sums' share. It is zero if they are not finite.
        """
        for average, factor in zip(self.factors(), estimator.factors(scale), strict=False):
            new = factor if self.true_scale else normalize(factor, trace(factor), self.layer)
            self._move(average, new, weight)

    def _move(self, average: Tensor, new: Tensor, weight: Tensor) -> None:
        """An expert that met no row keeps its average."""
        new.nan_to_num_(0, 0, 0)
        if self.layer.is_stack:
            weight = weight * new.any(dim=tuple(range(1, new.dim())), keepdim=True)
        average.lerp_(new, weight)

    def factors(self) -> list[Tensor]:
        return [self.state[f"{name}_factor"] for name in self.structures]

    def eigens(self) -> list[Eigen]:
        state = self.state
        return [Eigen(state[f"{x}_eigenvalues"], state[f"{x}_basis"]) for x in self.structures]

    @staticmethod
    def decompose(dampings: Mapping[Any, float], ranks: Ranks) -> list["CurvatureBlock"]:
        """Decompose the factors of these blocks of this kind, together. Returns any that failed."""
        found = decompose_blocks([block.factors() for block in dampings], ranks)
        for block, eigens in zip(dampings, found, strict=True):
            if eigens is not None:
                block.set_decomposition(eigens)
        return [block for block, eigens in zip(dampings, found, strict=True) if eigens is None]

    def note_decomposed(self, damping: float) -> None:
        """`decompose` has succeeded, here or on its owner."""
        self.state.update(ready=True, stale=False)

    def set_decomposition(self, eigens: Sequence[Eigen]) -> None:
        """Store the eigenvalues and eigenvectors of `factors()`."""
        for old, new in zip(self.eigens(), eigens, strict=True):
            old.values.copy_(new.values)
            old.basis.copy_(new.basis)
        self.decompositions += 1

    def eigenbasis(self, inverse: bool = False) -> Kronecker:
        """`Q_B ⊗ Q_A`, or its inverse."""
        return eigenbasis(self.eigens(), inverse)

    def spectrum(self) -> Tensor:
        """The curvature along each direction of the eigenbasis, `[G, O, I]`, padded."""
        return eigenvalue_products(self.eigens())

    def scale_in_basis(self, matrix: Tensor, scales: Tensor) -> Tensor:
        """`Q_B (scales ⊙ Q_Bᵀ M Q_A) Q_Aᵀ`."""
        scaled = self.eigenbasis().multiply(matrix) * scales
        return self.cropped(self.eigenbasis(inverse=True).multiply(scaled))

    def roots(self, damping: float) -> Kronecker:
        """`(factor / its mean eigenvalue + damping)⁻ᵖ` for each side."""
        sides = zip(self.eigens(), self.exponents, self.structures.values(), strict=True)
        return Kronecker(*(Factor.of(e.root(p, damping, s.size, self.layer)) for e, p, s in sides))

    def quadratic(self, matrix: Tensor) -> Tensor:
        """`vec(M)ᵀ F vec(M)` for the undamped curvature F."""
        return (self.eigenbasis().multiply(matrix).square() * self.spectrum()).sum()

    def cropped(self, matrix: Tensor) -> Tensor:
        """Without the padding of split sides."""
        is_whole = matrix.shape[1:] == (self.outputs, self.inputs)
        return matrix if is_whole else matrix[:, : self.outputs, : self.inputs]


class BareBlock(CurvatureBlock):
    """A matrix for which no curvature is kept. Its layers are never hooked."""

    has_factors = takes_statistics = False

    @property
    def can_step(self) -> bool:
        return bool(self.state["offered"] or self.is_private)
