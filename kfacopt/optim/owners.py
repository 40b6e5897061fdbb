"""Gives each block to one rank, which alone holds its curvature and works out its step.

KAISA (Pauloski et al., 2021) and Distributed Shampoo (Shi et al., 2023) divide their work so. A
whole matrix reaches its owner by an all-to-all, as in Dion's Muon (Ahn et al., 2025).
"""

import math
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kfacopt.distributed import sharding
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.block import CurvatureBlock, Shapes, State
from kfacopt.estimation.structure import has_vocabulary
from kfacopt.precision import zeros

_MOMENTS = "momentum", "second_moment"
_LEAST_SPLIT = 1024
"""A smaller tensor goes whole into every rank's checkpoint."""


def memory(block: CurvatureBlock) -> int:
    """How many numbers its owner holds."""
    return sum(math.prod(shape) for own in owned_shapes(block).values() for shape in own.values())


def work(block: CurvatureBlock) -> int:
    """About the multiply-adds of one step. Owners are chosen before the roles are known."""
    widths = sum(side.width for side in block.structures.values())
    polar = 2 * min(block.outputs, block.inputs) * (not has_vocabulary(block.layer))
    return math.prod(block.layer.shape) * (1 + widths + polar)


def owned_shapes(
    block: CurvatureBlock, moments: Sequence[str] = _MOMENTS[:1]
) -> dict[Tensor, Shapes]:
    """The tensors in each parameter's state that only the owner has. A shard's momentum stays."""
    found: dict[Tensor, Shapes] = {
        p: {} if sharding.is_sharded(p) else dict.fromkeys(moments, tuple(p.shape))
        for p in block.layer.parameters
    }
    found[block.parameter] |= block.whole_shapes()
    return found


def assign(
    blocks: Sequence[CurvatureBlock],
    ranks: int,
    fixed: Mapping[CurvatureBlock, int],
    memory: Callable[[CurvatureBlock], int] = memory,
) -> dict[CurvatureBlock, int]:
    """The largest first, to the rank whose greater share, of memory or of work, stays the least."""
    totals = [max(1, sum(map(cost, blocks))) for cost in (memory, work)]
    shares = {
        b: torch.tensor(
            [memory(b) / totals[0], work(b) / totals[1]], dtype=torch.float64, device="cpu"
        )
        for b in blocks
    }
    loads, owners = torch.zeros(ranks, 2, dtype=torch.float64, device="cpu"), dict(fixed)
    for block in sorted(blocks, key=lambda b: (b not in fixed, -float(shares[b].max()))):
        owner = owners.setdefault(block, int((loads + shares[block]).amax(1).argmin()))
        loads[owner] += shares[block]
    return owners


class Owners:
    """Who holds what. A block that has any history keeps its owner, so no state ever has to move.

    Args:
        shard: As the optimizer was given it.
    """

    def __init__(self, shard: bool | None) -> None:
        if not isinstance(shard, bool | None):
            raise ValueError(f"shard must be True, False or None, not {shard!r}.")
        self.shard, self.size, self.rank = shard, 1, 0
        """`size` and `rank` are those in the group which they were chosen for."""
        self.held: dict[Tensor, tuple[int, Shapes]] = {}
        """For each parameter of a block, its owner and the tensors that only that one holds."""
        self.has_lent = False
        """Whether every rank has the eigenbases, which it needs to measure EKFAC's scales."""

    def applies(self, is_default: bool, parameters: Iterable[Tensor], ranks: Ranks) -> bool:
        """`is_default` says whether the update is one that shards where the parameters do."""
        by_default = self.shard is None and is_default and any(map(sharding.is_sharded, parameters))
        return ranks.size > 1 and (by_default or bool(self.shard))

    def choose(
        self, blocks: Sequence[CurvatureBlock], ranks: Ranks, applies: bool, grafted: bool
    ) -> None:
        if not applies or ranks.size != self.size:
            self.held, self.size, self.rank = {}, ranks.size, ranks.rank
        fixed = {
            b: self.held[b.parameter][0]
            for b in blocks
            if b.parameter in self.held and b.has_history
        }
        for block, owner in assign(blocks, ranks.size, fixed).items() if applies else ():
            self.held |= {
                p: (owner, shapes)
                for p, shapes in owned_shapes(block, () if grafted else _MOMENTS[:1]).items()
            }
        self.mark(blocks, ranks)

    def mark(self, blocks: Iterable[CurvatureBlock], ranks: Ranks) -> None:
        for block in blocks:
            if block.parameter in self.held:
                block.owner = self.held[block.parameter][0]
                block.is_held = block.owner == ranks.rank

    def foreign(self, parameter: Tensor, state: State, ranks: Ranks) -> set[str]:
        """The entries of its state that are another rank's."""
        owner, shapes = self.held.get(parameter, (ranks.rank, {}))
        return set() if owner == ranks.rank else _owned_keys(shapes, state)

    def lend(self, blocks: Iterable[CurvatureBlock], ranks: Ranks) -> None:
        """A collective. What is lent is in the state until `recall`."""
        owned: list[list[Tensor]] = [[] for _ in range(ranks.size)]
        for block in blocks:
            if block.owner is not None and block.has_scales and block.state["ready"]:
                for key, shape in _bases(block.whole_shapes()).items():
                    if not block.is_held:
                        block.state[key] = zeros(block.parameter, *shape)
                    owned[block.owner].append(block.state[key])
        ranks.broadcast_from_owners(owned)
        self.has_lent = True

    def recall(self, state: Mapping[Any, State], ranks: Ranks) -> None:
        """Drop all that is another rank's.

        A sharded parameter keeps the keys, as torch reads a flattened checkpoint by them.
        """
        for parameter in self.held:
            own = state.get(parameter, {})
            for key in self.foreign(parameter, own, ranks):
                own.pop(key, None)
                if own and sharding.is_sharded(parameter):
                    own[key] = None
        self.has_lent = False

    def to_save(self, parameter: Tensor, state: State, ranks: Ranks, spreads: bool) -> State:
        """A parameter's state for a checkpoint: only this rank's entries, unless it `spreads`.

        Then this is a collective, and the owner's entries are cut evenly among the ranks, as
        DTensors, which whatever saves or gathers sharded weights knows how to treat.
        """
        foreign = self.foreign(parameter, state, ranks)
        own = {key: value for key, value in state.items() if key not in foreign}
        if not (spreads and parameter in self.held):
            return own
        owner, shapes = self.held[parameter]
        keys = sorted(_owned_keys(shapes, state))
        wholes = [own[key] if key in own else zeros(parameter, *shapes[key]) for key in keys]
        ranks.broadcast_from_owners([wholes * (rank == owner) for rank in range(ranks.size)])
        for key, whole in zip(keys, wholes, strict=True):
            own[key] = ranks.spread(whole) if whole.numel() >= _LEAST_SPLIT else whole
        return own

    def follow(self, states: Mapping[Tensor, State], ranks: Ranks) -> None:
        """A collective. What one rank alone has loaded is that rank's: a thaw changes owners."""
        held = {p: self.held[p][1] for p in states if p in self.held}
        if held:
            has = [bool(_owned_keys(x, states[p]) & states[p].keys()) for p, x in held.items()]
            claims = ranks.all_gather(torch.tensor(has, device=next(iter(held)).device).long())
            self.held = self.held | {
                p: (own.index(1), held[p])
                for p, own in zip(held, claims.T.tolist(), strict=True)
                if sum(own) == 1
            }

    def check_rank(self, ranks: Ranks) -> None:
        """For a copy that may have been made elsewhere."""
        if self.held and (self.rank, self.size) != (ranks.rank, ranks.size):
            raise ValueError(
                f"This optimizer was pickled by rank {self.rank} of {self.size}, and holds only "
                "that rank's part. Save it with torch.distributed.checkpoint."
            )

    def to_load(self, states: MutableMapping[Tensor, State], ranks: Ranks) -> None:
        """The inverse of `to_save`, in place. It is a collective if anything was spread."""
        for parameter, saved in states.items():
            foreign = self.foreign(parameter, saved, ranks)
            own = {}
            for key, value in sorted(saved.items(), key=lambda item: str(item[0])):
                stays = key in _MOMENTS and sharding.is_sharded(parameter)
                whole = value if stays else sharding.gather_full(value)
                if key not in foreign:
                    own[key] = whole
            states[parameter] = own


def _owned_keys(shapes: Shapes, state: State) -> set[str]:
    """While a parameter takes AdamW steps for want of curvature, all ranks take them."""
    falls_back = "second_moment" in state and "second_moment" not in shapes
    return shapes.keys() - (_MOMENTS if falls_back else ())


def _bases(shapes: Shapes) -> Shapes:
    return {key: x for key, x in shapes.items() if key.endswith(("_basis", "_eigenvalues"))}
