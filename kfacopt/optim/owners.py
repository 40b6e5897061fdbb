"""Gives each matrix to one rank, which alone holds its curvature and works out its step."""

import math
from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.distributed.dtensors import gather_full, is_sharded
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import Ranks
from kfacopt.distributed.transfer import find_routes
from kfacopt.estimation.factor import has_vocabulary
from kfacopt.preconditioners.bucket import Exchange
from kfacopt.preconditioners.curvature import Shapes, State
from kfacopt.preconditioners.exchange import OwnerExchange
from kfacopt.preconditioners.matrix import TrainedMatrix

_MOMENTS = "momentum", "second_moment"
_LEAST_SPLIT = 1024
"""A smaller tensor goes whole into every rank's checkpoint."""


def costs(matrix: TrainedMatrix) -> tuple[int, int]:
    """Return how many numbers the matrix's owner holds, and about the multiply-adds of one step."""
    memory = sum(math.prod(x) for shapes in owned_shapes(matrix).values() for x in shapes.values())
    widths = sum(side.width for side in matrix.preconditioner.sides.values())
    # Owners are chosen before the roles are known.
    polar = 2 * min(matrix.shape[1:]) * (not has_vocabulary(matrix.layer))
    return memory, math.prod(matrix.shape) * (1 + widths + polar)


def owned_shapes(matrix: TrainedMatrix) -> dict[Tensor, Shapes]:
    """Return the tensors of each parameter that only the owner has. A shard's momentum stays."""
    shapes: dict[Tensor, Shapes] = {
        p: {} if is_sharded(p) else {"momentum": tuple(p.shape)} for p in matrix.layer.parameters
    }
    shapes[matrix.parameter] |= matrix.shapes()
    return shapes


class Owners:
    """This assigns matrices to ranks. A matrix with history keeps its owner, so no state moves.

    Args:
        shard: Whether matrices have owners even where no parameter is sharded.
    """

    def __init__(self, shard: bool | None) -> None:
        if not isinstance(shard, bool | None):
            raise ValueError(f"shard must be True, False or None, not {shard!r}.")
        self._shard, self._size, self._rank = bool(shard), 1, 0
        self.are_used = False
        self.held: dict[Tensor, tuple[int, Shapes]] = {}
        """For each parameter of a matrix, its owner and the tensors that only that one holds."""
        self.has_lent = False
        """Whether every rank has the eigenbases, which it needs to measure EKFAC's scales."""
        self.exchange = Exchange()
        self._routed: object = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"exchange": Exchange(), "_routed": None}

    def match(self, placement: Placement) -> bool:
        """Return whether the owners were chosen for the present number of ranks."""
        return not self._shard or self._size == placement.ranks.size

    def choose(
        self,
        matrices: Sequence[TrainedMatrix],
        trainable: Collection[Tensor],
        unplaced: Collection[Tensor],
        state: Mapping[Any, State],
        ranks: Ranks,
    ) -> None:
        """Give each matrix an owner, if they are to have any."""
        self.are_used = ranks.size > 1 and (self._shard or any(map(is_sharded, trainable)))
        if not self.are_used or ranks.size != self._size:
            self.held, self._size, self._rank = {}, ranks.size, ranks.rank
        if not self.are_used:
            self.exchange, self._routed = Exchange(), None
            return
        # One that is frozen, or whose module has yet to be found again, keeps its owner.
        left = set(trainable).difference(unplaced, *(x.layer.parameters for x in matrices))
        self.held = {p: x for p, x in self.held.items() if p in state and p not in left}
        # If it may take AdamW steps, every rank has to keep its moments, unless they are sharded.
        matrices = [x for x in matrices if is_sharded(x.parameter) or not x.may_need_adamw]
        fixed = {
            index: self.held[matrix.parameter][0]
            for index, matrix in enumerate(matrices)
            if matrix.parameter in self.held and matrix.has_history
        }
        owners = ranks.divide(list(map(costs, matrices)), fixed)
        for matrix, owner in zip(matrices, owners, strict=True):
            self.held |= {p: (owner, shapes) for p, shapes in owned_shapes(matrix).items()}
        self.set_owners(matrices, ranks)
        self.drop_foreign_state(state, ranks)

    def set_owners(self, matrices: Iterable[TrainedMatrix], ranks: Ranks) -> None:
        for matrix in matrices:
            if matrix.parameter in self.held:
                matrix.owner = self.held[matrix.parameter][0]
                matrix.is_held = matrix.owner == ranks.rank

    def connect(self, matrices: Iterable[TrainedMatrix], ranks: Ranks) -> None:
        """Make `exchange` fit the owners. After they have changed, this is a collective."""
        parameters = (p for matrix in matrices for p in matrix.layer.parameters)
        owners = {p: self.held[p][0] for p in parameters if is_sharded(p) and p in self.held}
        if (key := (ranks.size, owners)) == self._routed:
            return
        routes = find_routes(list(owners), list(owners.values()), ranks) if owners else []
        if not all(route.is_whole for route in routes):
            raise ValueError(
                "The ranks of process_group do not hold all of each parameter between them. Pass "
                "all the ranks that train the model."
            )
        self.exchange = OwnerExchange(ranks, dict(zip(owners, routes, strict=True)))
        self._routed = key

    def foreign(self, parameter: Tensor, state: State, ranks: Ranks) -> set[str]:
        """Return the keys of the parameter's state whose tensors another rank holds."""
        owner, shapes = self.held.get(parameter, (ranks.rank, {}))
        return set() if owner == ranks.rank else _owned_keys(shapes, state)

    def broadcast_bases(self, matrices: Iterable[TrainedMatrix], ranks: Ranks) -> None:
        """Send all ranks the matrices' eigenbases, to keep until `drop_foreign_state`."""
        lent = []
        for matrix in matrices:
            needs_basis = matrix.preconditioner.has_scales and matrix.state["ready"]
            if matrix.owner is not None and needs_basis:
                for key, shape in matrix.shapes().items():
                    if key.endswith(("_basis", "_eigenvalues")):
                        if not matrix.is_held:
                            matrix.state[key] = zeros(matrix.parameter, *shape)
                        lent.append((matrix.owner, matrix.state[key]))
        ranks.broadcast_from_owners(lent)
        self.has_lent = True

    def drop_foreign_state(self, state: Mapping[Any, State], ranks: Ranks) -> None:
        """Drop the tensors that belong to other ranks.

        A sharded parameter keeps the keys, as torch reads a flattened checkpoint by them.
        """
        for parameter in self.held:
            kept = state.get(parameter, {})
            for key in self.foreign(parameter, kept, ranks):
                kept.pop(key, None)
                if kept and is_sharded(parameter):
                    kept[key] = None
        self.has_lent = False

    def to_save(self, parameter: Tensor, state: State, ranks: Ranks, spreads: bool) -> State:
        """Return a parameter's state to save: only this rank's entries, unless it `spreads`.

        Then this is a collective, and the owner's entries are cut evenly among the ranks, as
        DTensors, which whatever saves or gathers sharded weights knows how to treat.
        """
        foreign = self.foreign(parameter, state, ranks)
        kept = {key: value for key, value in state.items() if key not in foreign}
        if not (spreads and parameter in self.held):
            return kept
        owner, shapes = self.held[parameter]
        keys = sorted(_owned_keys(shapes, state))
        wholes = [kept[key] if key in kept else zeros(parameter, *shapes[key]) for key in keys]
        ranks.broadcast_from_owners(zip(repeat(owner), wholes))
        for key, whole in zip(keys, wholes, strict=True):
            kept[key] = ranks.spread(whole) if whole.numel() >= _LEAST_SPLIT else whole
        return kept

    def assign_from_checkpoint(self, states: Mapping[Tensor, State], ranks: Ranks) -> None:
        """Give each matrix to the rank whose checkpoint holds its state, in a collective."""
        # One whose layer is not known yet shows its owner by its momentum.
        held: dict[Tensor, Shapes] = {p: {"momentum": tuple(p.shape)} for p in states}
        held |= {p: self.held[p][1] for p in states if p in self.held}
        if self.are_used:
            has = [bool(_owned_keys(x, states[p]) & states[p].keys()) for p, x in held.items()]
            claims = ranks.all_gather(torch.tensor(has, device=next(iter(held)).device).long())
            self.held = self.held | {
                p: (by_rank.index(1), held[p])
                for p, by_rank in zip(held, claims.T.tolist(), strict=True)
                if sum(by_rank) == 1
            }

    def check_rank(self, ranks: Ranks) -> None:
        """Raise if another rank pickled this object."""
        if self.held and (self._rank, self._size) != (ranks.rank, ranks.size):
            raise ValueError(
                f"This optimizer was pickled by rank {self._rank} of {self._size}, and holds only "
                "that rank's part. Save it with torch.distributed.checkpoint."
            )

    def gather_loaded(self, states: MutableMapping[Tensor, State], ranks: Ranks) -> None:
        """Undo `to_save`, in place. It is a collective if anything was spread."""
        for parameter, saved in states.items():
            foreign = self.foreign(parameter, saved, ranks)
            kept = {}
            for key, value in sorted(saved.items(), key=lambda item: str(item[0])):
                stays = key in _MOMENTS and is_sharded(parameter)
                whole = value if stays else gather_full(value)
                if key not in foreign:
                    kept[key] = whole
            states[parameter] = kept


def _owned_keys(shapes: Shapes, state: State) -> set[str]:
    """Return the keys that only the owner holds. All ranks hold an AdamW fallback's moments."""
    falls_back = "second_moment" in state and "second_moment" not in shapes
    return shapes.keys() - (_MOMENTS if falls_back else ())
