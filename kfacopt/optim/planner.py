"""Builds an optimizer's plan, and allocates the state that the plan needs."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kfacopt import internals
from kfacopt.devices import working_dtype
from kfacopt.distributed import dtensors
from kfacopt.distributed.dtensors import is_sharded
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import ProcessGroup
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import (
    LayerTypes,
    Selection,
    Survey,
    checked_types,
    selected,
    survey,
    unwrap,
)
from kfacopt.layers.found import is_vector
from kfacopt.layers.roles import Role, adapters, role_by_type
from kfacopt.messages import listed
from kfacopt.optim import migrate
from kfacopt.optim.options import Settings, given_roles, settings_of
from kfacopt.optim.owners import Owners
from kfacopt.optim.plan import Plan, fits
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.matrix import MOMENTS, TrainedMatrix
from kfacopt.preconditioners.subgroup import allocate_moments

BY_DESIGN = "by design: curvature gains nothing for a norm, a lone bias or any other vector"
_MISFIT = "The saved curvature of {} is damaged or from another model, and starts afresh."


class Planner:
    """The planner builds a new plan whenever parameters are added, frozen, moved or replaced.

    Every trainable parameter has `momentum` and `adam_steps` in the optimizer's state. A matrix's
    entries are filed under its first parameter. All are allocated as soon as their shapes are
    known, because `torch.distributed.checkpoint` loads only into state that exists.
    """

    def __init__(
        self,
        model: nn.Module | None,
        layer_types: LayerTypes,
        skip: Selection,
        process_group: ProcessGroup | None,
        shard: bool | None,
    ) -> None:
        self.owners, self.placement = Owners(shard), Placement(process_group, model)
        self.models = [] if model is None else [unwrap(model)]
        """The model that was given, or the outermost modules that have been called."""
        self._layer_types = checked_types(layer_types)
        self._skipped = selected(skip, self.models, "skip")
        self.is_private = False
        """Whether a `PrivateOptimizer` wraps the optimizer, so that no statistics may be taken."""
        self.in_lockstep = False
        """Whether backward passes hold collectives, so that all ranks must make the same ones."""
        self.unplaced: set[Tensor] = set()
        """Parameters whose module may yet be found."""
        self.bare: set[Tensor] = set()
        """Parameters that were used while no module that ran held them."""
        self.problems: list[str] = []
        """What the user has yet to be warned of."""
        self.has_warned_of_fisher = False
        self.is_compiled = model is not None and any(
            hasattr(x, internals.COMPILED_CHILD) for x in model.modules()
        )
        """Whether any of the model is known to run as a compiled graph."""
        self._placed: set[Tensor] = set()
        self.plan = Plan()

    def serve(self, optimizer: Optimizer) -> None:
        """Plan for this optimizer. The reference is weak, so that dropping it ends its hooks."""
        self.optimizer: Optimizer = weakref.proxy(optimizer)

    def __getstate__(self) -> dict[str, Any]:
        """Keep just enough of the plan for a copy to know which frozen parameters have state."""
        plan = Plan(
            parameters=self.plan.parameters,
            states={p: {} for p in self.plan.states},
            groups=self.plan.groups,
        )
        return vars(self) | {"optimizer": None, "plan": plan}

    @property
    def settings(self) -> Settings:
        return settings_of(**self.optimizer.param_groups[0]["settings"])

    def current(self) -> Plan:
        """Return a plan for the parameters as they are now."""
        optimizer, plan = self.optimizer, self.plan
        is_current = plan.matches(optimizer.param_groups, optimizer.state)
        if not (is_current and plan.models == self.models and self.owners.match(self.placement)):
            self.build()
        return self.plan

    def with_adopted(self) -> Plan:
        """Return a plan that has the modules adopted so far. This is cheap at any moment."""
        return self.plan if len(self.plan.models) == len(self.models) else self.build()

    def update_treatments(self) -> None:
        """Rebuild the plan if the state now calls for another treatment of any matrix."""
        rule, pairs = self.settings.rule, self.plan.treatments.items()
        if any(rule.treatment(matrix) != old for matrix, old in pairs):
            self.build()

    def adopt(self, module: nn.Module) -> list[Layer] | None:
        """Take on a module that is about to run, if it holds a parameter not yet placed.

        Returns the layers that are then to be tapped.
        """
        parameters: set[Tensor] = set(module.parameters()) if self.unplaced else set()
        if not (new := parameters & self.unplaced):
            return None
        if unwrap(module) is not module:
            self.is_compiled |= hasattr(module, internals.COMPILED_CHILD)
            self.placement.note_wrapper(module)
            return None
        dtensors.refuse_other_kinds([module], new)
        if self.models and not self.in_lockstep and parameters.isdisjoint(self._placed):
            # A model may be called in many parts, and a plan for each would take quadratic time.
            self.models.append(module)
            self._placed |= parameters
            self.unplaced -= new
            matrices = self._survey([module], new, self.plan.roles).matrices
            return [layer for matrix in matrices for layer in matrix.layers]
        parts = set(module.modules())
        self.models = [model for model in self.models if model not in parts] + [module]
        return watched_layers(self.build())

    def warn_of(self, message: str, matrices: Iterable[TrainedMatrix]) -> None:
        if names := [matrix.layer.name for matrix in matrices]:
            self.problems.append(message.format(listed(names)))

    @torch.inference_mode(False)  # layers may first be found in a validation pass
    def build(self) -> Plan:
        """Build the plan anew. A matrix that is laid out as before keeps its state."""
        groups, state, old = self.optimizer.param_groups, self.optimizer.state, self.plan
        by_parameter = {p: group for group in groups for p in group["params"]}
        parameters, trainable = list(by_parameter), old.trainable_among(groups)
        generation, survey, roles = old.generation, old.survey, given_roles(groups)
        if not old.has_same_parameters(groups, state):
            generation = object()
            self._change_parameters(parameters, trainable)
        if generation is not old.generation or old.models != self.models:
            survey = self._survey(self.models, set(trainable), roles)
            self._update_placement(trainable)
        for parameter in trainable:
            state[parameter].setdefault("adam_steps", 0)
            move_state(state[parameter], parameter)
        matrices = self.matrices(survey, trainable, state)
        self.owners.choose(matrices, trainable, self.unplaced, state, self.placement.ranks)
        self._allocate(trainable, matrices)
        treatments = {matrix: self.settings.rule.treatment(matrix) for matrix in matrices}
        states, models = {p: state[p] for p in trainable}, list(self.models)
        self.plan = Plan(
            generation, parameters, states, roles, models, survey, treatments, by_parameter
        )
        return self.plan

    def matrices(
        self, survey: Survey, trainable: Sequence[Tensor], state: Mapping[Any, State]
    ) -> list[TrainedMatrix]:
        """Return the matrices that this state would have. Nothing is allocated or changed."""
        # Ranks may have met the modules in different orders, but their groups are alike.
        places = {parameter: index for index, parameter in enumerate(trainable)}
        candidates = sorted(survey.matrices, key=lambda x: places[x.layer.parameters[0]])
        roles = given_roles(self.optimizer.param_groups)
        matrices = self.settings.rule.matrices(candidates, state, roles, survey.adapters)
        for matrix in matrices:
            matrix.is_private = self.is_private
        return matrices

    def _change_parameters(self, parameters: list[Tensor], trainable: list[Tensor]) -> None:
        """Follow a change of parameters. One that is new, resized or stateless starts afresh."""
        groups, state = self.optimizer.param_groups, self.optimizer.state
        if not self.models and (root := dtensors.fsdp_root(trainable)):
            self.models = [root]  # a sharded resume loads into state before any forward
        dtensors.reshard(self.models)
        if removed := state.keys() - set(parameters):
            dtensors.refuse_replacements(self.models, removed, set(trainable) - state.keys())
        dtensors.refuse_other_kinds(self.models, trainable)
        fresh = [p for p in trainable if not fits(state.get(p, {}), p)]
        for parameter in (*removed, *fresh):
            state.pop(parameter, None)
        for group in groups if len(fresh) == len(trainable) > 0 else ():
            group["step"] = 0  # so that the intervals start short again
        if len(parameters) == len(self.plan.parameters):
            swaps = dict(zip(self.plan.parameters, parameters, strict=True))
            gone = swaps.keys() - set(parameters)
            self._skipped = {swaps[p] if p in gone else p for p in self._skipped}

    def _survey(
        self, models: Sequence[nn.Module], wanted: set[Tensor], roles: Mapping[Tensor, Role]
    ) -> Survey:
        dtensors.reshard(models)
        skipped = self._skipped | {p for p, role in roles.items() if role is Role.ADAMW}
        is_natural = self.settings.is_natural
        found = survey(models, wanted, self._layer_types, skipped, set() if is_natural else wanted)
        if not is_natural:
            found.adapters = adapters(models)
            vectors = {p for p in found.reasons.keys() - skipped if is_vector(p)}
            for matrix in found.matrices:
                if role_by_type(matrix) is Role.ADAMW:
                    vectors.update(matrix.layer.parameters)
            found.reasons |= dict.fromkeys(vectors, BY_DESIGN)
        return found

    def _update_placement(self, trainable: Sequence[Tensor]) -> None:
        # A frozen layer that is split takes part in backward passes too.
        self._placed = {p for model in self.models for p in model.parameters()}
        self.unplaced = set(trainable) - self._placed - self.bare
        self.placement.note_shards(every := [*trainable, *self._placed], self.models)
        modules = (module for model in self.models for module in model.modules())
        self.in_lockstep = any(map(is_sharded, every)) or any(
            isinstance(module, nn.SyncBatchNorm) for module in modules
        )

    def _allocate(self, trainable: Sequence[Tensor], matrices: Sequence[TrainedMatrix]) -> None:
        state, ranks = self.optimizer.state, self.placement.ranks
        in_matrices: dict[Tensor, TrainedMatrix] = {
            p: x for x in matrices for p in x.layer.parameters
        }
        for parameter in trainable:
            saved, matrix = state[parameter], in_matrices.get(parameter)
            takes_adamw = matrix is None and parameter in self._placed
            if takes_adamw:
                migrate.complete_moments(saved)
            if takes_adamw or (matrix is not None and matrix.may_need_adamw):
                allocate_moments(saved, parameter)
            elif "momentum" not in saved.keys() | self.owners.foreign(parameter, saved, ranks):
                saved["momentum"] = torch.zeros_like(parameter, dtype=working_dtype(parameter))
        for matrix in matrices:
            states = [state[p] for p in matrix.layer.parameters]
            migrate.complete(matrix, states)
            is_alike = matrix.choices().items() <= matrix.state.items()
            # State that was loaded before its layer was known has not been checked until now.
            if (misfit := matrix.misfit()) and is_alike and matrix.has_history:
                self.warn_of(_MISFIT, [matrix])
            for saved in states if misfit or not is_alike else states[1:]:
                for key in saved.keys() - MOMENTS:
                    del saved[key]
            if misfit or not is_alike:
                matrix.state.update(matrix.new_state())
        self.owners.drop_foreign_state(state, ranks)


def watched_layers(plan: Plan) -> list[Layer]:
    """Return the layers to tap on a step that collects."""
    return [layer for matrix in plan.treatments for layer in matrix.watched_layers()]


def move_state(state: State, parameter: Tensor) -> None:
    """Bring a parameter's state to its device and working precision."""
    first, dtype = state.get("momentum"), working_dtype(parameter)
    if first is not None and (first.device != parameter.device or first.dtype != dtype):
        tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
        state.update({key: value.to(parameter.device, dtype) for key, value in tensors.items()})
