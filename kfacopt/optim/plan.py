"""Which parameters are in which block, and the state that this takes."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.distributed import sharding
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import ProcessGroup
from kfacopt.distributed.transfer import routes
from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import (
    Block,
    LayerTypes,
    Selection,
    Survey,
    checked_types,
    selected,
    survey,
    unwrap,
)
from kfacopt.layers.found import is_vector
from kfacopt.layers.roles import Role, adapters
from kfacopt.optim import migrate
from kfacopt.optim.backlog import Backlog
from kfacopt.optim.groups import given_roles
from kfacopt.optim.owners import Owners
from kfacopt.optim.update import Update
from kfacopt.precision import working_dtype
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.bucket import Exchange
from kfacopt.preconditioners.effort import Effort
from kfacopt.preconditioners.exchange import OwnerExchange
from kfacopt.preconditioners.rule import UpdateRule

BY_DESIGN = "by design: curvature gains nothing for a norm, a lone bias or any other vector"
_MISFIT = "The saved curvature of {} is damaged or from another model, and starts afresh."


class Plan:
    """Follows the optimizer's parameters as they are added, frozen, thawed, moved or replaced.

    Every trainable parameter has `momentum` and `adam_steps` in the optimizer's state. A block's
    tensors are filed under its first parameter. All are allocated as soon as their shapes are
    known, because `torch.distributed.checkpoint` loads only into state that exists.
    """

    is_private = False
    """Whether a `PrivateOptimizer` wraps the optimizer, so that no statistics may be taken."""
    _changed_early = _looked_outdated = False
    _exchange: OwnerExchange | None = None

    def __init__(
        self,
        model: nn.Module | None,
        rule: UpdateRule,
        layer_types: LayerTypes,
        skip: Selection,
        process_group: ProcessGroup | None,
        shard: bool | None,
    ) -> None:
        self.owners = Owners(shard)
        self.models = [] if model is None else [unwrap(model)]
        self.placement = Placement(process_group, model)
        self.rule, self.layer_types = rule, checked_types(layer_types)
        self.skipped = selected(skip, self.models, "skip")
        self.given_roles: dict[Tensor, Role] = {}
        """Those that parameter groups name."""
        self.trainable: list[Tensor] = []
        self.survey = Survey()
        self.changes = 0
        """How often the set of trainable parameters has changed."""
        self.in_lockstep = False
        """Whether backward passes hold collectives, so that all ranks must make the same ones."""
        self.bare: set[Tensor] = set()
        """Parameters that were used while no module that ran held them."""
        self.unplaced: set[Tensor] = set()
        """Parameters whose module may yet be found."""
        self.blocks: dict[Tensor, CurvatureBlock] = {}
        """Each under its first parameter."""
        self.efforts: dict[CurvatureBlock, Effort] = {}
        self.update = Update({}, [], {}, {})
        self.backlog = Backlog()
        self._places: object = None
        self._parameters: list[Tensor] = []
        self._unsurveyed: MutableMapping[Any, State] | None = None
        """The state, while the blocks lack those of parts that have been adopted."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy is given its rule, and then makes the rest again in `rebuild`."""
        remade = "rule", "blocks", "efforts", "update", "backlog", "_unsurveyed", "_exchange"
        return {key: value for key, value in vars(self).items() if key not in remade}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, backlog=Backlog(), _unsurveyed=None)

    @property
    def layers(self) -> Iterator[Layer]:
        """Those to hook when a step collects."""
        return (layer for block in self.blocks.values() for layer in block.watched_layers)

    def lacks_roles(self, state: Mapping[Any, State]) -> bool:
        """Whether the next forward pass may show a matrix's role."""
        unplaced = (p for p in self.unplaced if p not in self.given_roles and not is_vector(p))
        return self.rule.finds_weights and (
            any(block.lacks_role for block in self.blocks.values())
            or any(not state[parameter].get("offered") for parameter in unplaced)
        )

    def note_bare(self, parameters: set[Tensor]) -> None:
        self.bare |= parameters
        self.unplaced -= parameters

    def looks_outdated(self, groups: Sequence[dict[str, Any]], state: Mapping[Any, State]) -> bool:
        """Whether the first parameter or its state is gone. Cheap enough for any moment."""
        first = next((group["params"][0] for group in groups if group["params"]), None)
        is_swapped = any(first is not parameter for parameter in self._parameters[:1])
        is_cleared = any(not state.get(parameter) for parameter in self.trainable[:1])
        return is_swapped or is_cleared or self._looked_outdated

    def sync_early(
        self, groups: Sequence[dict[str, Any]], state: MutableMapping[Any, State]
    ) -> None:
        """Sync, but leave `looks_outdated` and the next sync to answer as they would have."""
        looked_outdated = self.looks_outdated(groups, state)
        self._changed_early = self.sync_parameters(groups, state)
        self._looked_outdated = looked_outdated

    @torch.inference_mode(False)
    def sync_parameters(
        self, groups: Sequence[dict[str, Any]], state: MutableMapping[Any, State]
    ) -> bool:
        """Follow any change to the parameters or the state. Returns whether the blocks are new.

        A parameter that is new, resized or without state starts afresh.
        """
        self.catch_up()
        parameters = {p: group for group in groups for p in group["params"]}
        trainable = [p for p in parameters if p.requires_grad or p.grad is not None]
        if len(trainable) < len(parameters):
            kept = {*trainable, *self._resting(set(trainable))}
            trainable = [p for p in parameters if p in kept]
        fresh = [p for p in trainable if not _fits(state.get(p, {}), p)]
        changed = list(map(id, trainable)) != list(map(id, self.trainable)) or bool(fresh)
        roles = given_roles(groups)
        changed |= roles != self.given_roles
        self.given_roles = roles
        if changed := changed or any(b.state is not state.get(p) for p, b in self.blocks.items()):
            self._change_to(list(parameters), trainable, fresh, state)
            for group in groups if len(fresh) == len(trainable) > 0 else ():
                group["step"] = 0  # so that the intervals start short again
        elif self.owners.shard and self.owners.size != self.placement.ranks.size:
            self.rebuild(state)  # the group has been made, or found, since
        self._parameters = list(parameters)
        for parameter in trainable:
            move_state(state[parameter], parameter)
        places = [(id(parameters[p]), id(state[p]), p.dtype, p.device) for p in trainable]
        if places != self._places or not all(b.owns_state() for b in self.update.buckets):
            self.update = Update(self.efforts, trainable, parameters, state)
            self._places = places
        changed |= self._changed_early
        self._changed_early = self._looked_outdated = False
        return changed

    def _change_to(
        self,
        parameters: list[Tensor],
        trainable: list[Tensor],
        fresh: list[Tensor],
        state: MutableMapping[Any, State],
    ) -> None:
        sharding.reshard(self.models)
        if removed := state.keys() - set(parameters):
            sharding.refuse_replacements(self.models, removed, set(trainable) - state.keys())
        sharding.refuse_other_kinds(self.models, trainable)
        self.placement.note_shards(trainable)
        self.backlog.read()
        for parameter in (*removed, *fresh):
            state.pop(parameter, None)
        if len(parameters) == len(self._parameters):
            swaps = dict(zip(self._parameters, parameters, strict=True))
            gone = swaps.keys() - set(parameters)
            self.skipped = {swaps[p] if p in gone else p for p in self.skipped}
        self.trainable = trainable
        self.changes += 1
        self.rebuild(state)

    def review_efforts(self) -> bool:
        """Choose them again. If any has changed, `sync_parameters` has to follow."""
        for block in self.blocks.values():
            self.rule.adopt_rows(block)
        before, self.efforts = self.efforts, {b: self.rule.effort(b) for b in self.blocks.values()}
        if changed := self.efforts != before:
            self._places = None
        return changed

    def _resting(self, active: set[Tensor]) -> set[Tensor]:
        """Frozen parameters that keep their place, as a loop may thaw them on every other step.

        One that shares its matrix with a parameter still in training has to leave it.
        """
        matrices = (block.layer.parameters for block in self.survey.blocks)
        in_use = {p for matrix in matrices if not active.isdisjoint(matrix) for p in matrix}
        return set(self.trainable) - active - in_use

    def adopt(self, module: nn.Module, state: MutableMapping[Any, State]) -> list[Layer] | None:
        """Take on a module that is about to run, if it holds a parameter not yet placed.

        Returns the layers that are then to be hooked.
        """
        own: set[Tensor] = set(module.parameters()) if self.unplaced else set()
        if not (new := own & self.unplaced):
            return None
        if unwrap(module) is not module:
            self.placement.note_wrapper(module)
            return None
        sharding.refuse_other_kinds([module], new)
        if self.models and not self.in_lockstep and not any(p in self.survey.names for p in own):
            # One more of many parts. To survey them all each time would take quadratic time.
            part = self._survey([module], new)
            self.models.append(module)
            self.survey.names |= part.names
            self.unplaced -= new
            self._unsurveyed = state
            return [layer for block in part.blocks for layer in block.layers]
        parts = set(module.modules())
        self.models = [model for model in self.models if model not in parts] + [module]
        self.rebuild(state)
        return list(self.layers)

    def allocate_ahead(self, state: MutableMapping[Any, State]) -> None:
        """Allocate what a sharded resume will load into, though no forward has shown the model."""
        if not self.models and (root := sharding.root_of(self.trainable)) is not None:
            self.models = [root]
            self.rebuild(state)
            self.models = []  # a forward may yet show one that encloses it
            self.rebuild(state)

    def catch_up(self) -> None:
        """Give the adopted parts their blocks."""
        if self._unsurveyed is not None:
            self.rebuild(self._unsurveyed)

    @torch.inference_mode(False)  # layers may first be found in a validation pass
    def rebuild(self, state: MutableMapping[Any, State]) -> None:
        """Survey the models again. A block that is laid out as before keeps its state."""
        self.backlog.read()
        self.survey = self._survey(self.models, set(self.trainable))
        self.unplaced = set(self.trainable) - self.survey.names.keys() - self.bare
        self._unsurveyed = None
        # A frozen layer that is split takes part in backward passes too.
        every = [*self.trainable, *(p for model in self.models for p in model.parameters())]
        self.placement.note_shards(every)
        self.in_lockstep = any(map(sharding.is_sharded, every)) or any(
            isinstance(module, nn.SyncBatchNorm) for m in self.models for module in m.modules()
        )
        if self.in_lockstep:
            self.placement.take_as_known()
        self.placement.note_tensor_parallelism(self.models, every)
        for parameter in self.trainable:
            state[parameter].setdefault("adam_steps", 0)
        self.blocks = self._blocks_of(self.survey, state)
        self._places = self._exchange = None
        self._choose_owners(state)
        for block in self.survey.blocks:
            if block.layer.parameters[0] not in self.blocks:
                self.survey.reasons |= dict.fromkeys(block.layer.parameters, BY_DESIGN)
        for parameter in self.survey.reasons.keys() - self._left_to_adamw:
            if self.rule.finds_weights and is_vector(parameter):
                self.survey.reasons[parameter] = BY_DESIGN
        for parameter in self.trainable:
            own = state[parameter]
            if parameter in self.survey.reasons:
                migrate.complete_moments(own)
            foreign = self.owners.foreign(parameter, own, self.placement.ranks)
            may_need = parameter in self.blocks and adamw.needs_room(self.blocks[parameter])
            if may_need or parameter in self.survey.reasons or self.rule.grafted:
                adamw.allocate(own, parameter)
            elif "momentum" not in own and "momentum" not in foreign:
                own["momentum"] = torch.zeros_like(parameter, dtype=working_dtype(parameter))
        for first, curvature in self.blocks.items():
            for other in curvature.layer.parameters[1:]:
                _drop_block(state[other])
            own = state[first]
            migrate.complete(curvature, [state[p] for p in curvature.layer.parameters])
            is_alike = own.get("layout") == layout(curvature.block) and curvature.fits_choices()
            # As when it was loaded before its layer was known. One with no history loses nothing.
            if is_alike and curvature.misfit() and curvature.has_history:
                self.backlog.report(_MISFIT, [curvature])
            if not is_alike or curvature.misfit():
                _drop_block(own)
                own.update(curvature.new_state(), layout=layout(curvature.block))
        self.owners.recall(state, self.placement.ranks)
        self.efforts = {block: self.rule.effort(block) for block in self.blocks.values()}

    @property
    def shards(self) -> bool:
        """Whether blocks have owners."""
        return self.owners.applies(self.rule.shards, self.trainable, self.placement.ranks)

    def exchange(self) -> Exchange:
        """The first call after a change may be a collective."""
        ranks = self.placement.ranks
        if not (blocks := [block for block in self.blocks.values() if block.owner is not None]):
            return Exchange()
        if self._exchange is None or self._exchange.ranks.size != ranks.size:
            owners = {
                p: b.owner or 0
                for b in blocks
                for p in b.layer.parameters
                if sharding.is_sharded(p)
            }
            found = routes(list(owners), list(owners.values()), ranks) if owners else []
            if not all(route.is_whole for route in found):
                raise ValueError(
                    "The ranks of process_group do not hold all of each parameter between them. "
                    "Pass all the ranks that train the model, or shard=False."
                )
            self._exchange = OwnerExchange(ranks, dict(zip(owners, found, strict=True)))
        return self._exchange

    def _choose_owners(self, state: Mapping[Any, State]) -> None:
        owners, ranks, blocks = self.owners, self.placement.ranks, list(self.blocks.values())
        in_blocks = {p for block in blocks for p in block.layer.parameters}
        # One that is frozen, or whose module has yet to be found again, keeps its owner.
        left = set(self.trainable) - in_blocks - self.unplaced
        owners.held = {p: x for p, x in owners.held.items() if p in state and p not in left}
        # If it may take AdamW steps, every rank has to keep its moments, unless they are sharded.
        blocks = [b for b in blocks if sharding.is_sharded(b.parameter) or not adamw.needs_room(b)]
        owners.choose(blocks, ranks, self.shards, self.rule.grafted)
        owners.recall(state, ranks)

    def blocks_for(self, state: Mapping[Any, State]) -> dict[Tensor, CurvatureBlock]:
        """The blocks that another state would have. Nothing is allocated or changed."""
        blocks = self._blocks_of(self._survey(self.models, set(self.trainable)), state)
        self.owners.mark(blocks.values(), self.placement.ranks)
        return blocks

    def _blocks_of(self, found: Survey, state: Mapping[Any, State]) -> dict[Tensor, CurvatureBlock]:
        # Ranks may have met the modules in different orders, but their groups are alike.
        places = {parameter: index for index, parameter in enumerate(self.trainable)}
        found.blocks.sort(key=lambda block: places[block.layer.parameters[0]])
        blocks = self.rule.blocks(found.blocks, state, self.given_roles, adapters(self.models))
        for block in blocks:
            block.is_private = self.is_private
        return {block.parameter: block for block in blocks}

    @property
    def _left_to_adamw(self) -> set[Tensor]:
        return self.skipped | {p for p, role in self.given_roles.items() if role is Role.ADAMW}

    def _survey(self, models: Sequence[nn.Module], wanted: set[Tensor]) -> Survey:
        sharding.reshard(models)
        sought = wanted if self.rule.finds_weights else set()
        return survey(models, wanted, self.layer_types, self._left_to_adamw, sought)


def layout(block: Block) -> int:
    """Of one parameter, blocks with equal layouts have state of the same meaning.

    Checkpoints hold it, and some checkpointers take only numbers.
    """
    layer = block.layer
    flags = (layer.weight is not None) + 2 * (layer.bias is not None) + 4 * layer.transposed
    return 8 * layer.groups + flags


def describe_layout(code: int) -> str:
    has = [name for bit, name in ((1, "weight"), (2, "bias")) if code & bit]
    return f"{'transposed ' if code & 4 else ''}{' and '.join(has)} in {code // 8} group(s)"


def move_state(state: State, parameter: Tensor) -> None:
    """Bring a parameter's state to its device and working precision."""
    first, dtype = state.get("momentum"), working_dtype(parameter)
    if first is not None and (first.device != parameter.device or first.dtype != dtype):
        tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
        state.update({key: value.to(parameter.device, dtype) for key, value in tensors.items()})


def _fits(state: State, parameter: Tensor) -> bool:
    """Only its block's owner need have its momentum."""
    return "adam_steps" in state and state.get("momentum", parameter).shape == parameter.shape


def _drop_block(state: State) -> None:
    for key in state.keys() - {"momentum", "second_moment", "adam_steps"}:
        del state[key]
