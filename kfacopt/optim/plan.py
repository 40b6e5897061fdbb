"""The plan of a step: which parameters are in which matrix and bucket."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.devices import batches_by_kind, traits
from kfacopt.distributed.dtensors import is_sharded
from kfacopt.layers.discovery import Survey
from kfacopt.layers.roles import Role
from kfacopt.optim.options import Group, given_roles
from kfacopt.preconditioners.bucket import Bucket, Exchange
from kfacopt.preconditioners.curvature import Power, State
from kfacopt.preconditioners.matrix import TrainedMatrix
from kfacopt.preconditioners.policy import Treatment
from kfacopt.preconditioners.rule import UpdateRule
from kfacopt.preconditioners.subgroup import Subgroup


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan never changes. When `matches` fails, the planner builds another."""

    generation: object = field(default_factory=object)
    """Plans share this if their parameters and state are the same ones."""
    parameters: Sequence[Tensor] = ()
    states: Mapping[Tensor, State] = field(default_factory=dict)
    """Each trainable parameter's state."""
    roles: Mapping[Tensor, Role] = field(default_factory=dict)
    """The roles that parameter groups name."""
    models: Sequence[nn.Module] = ()
    survey: Survey = field(default_factory=Survey)
    treatments: Mapping[TrainedMatrix, Treatment] = field(default_factory=dict)
    groups: Mapping[Tensor, Group] = field(default_factory=dict)
    """Every parameter's group, trainable or not."""

    def __post_init__(self) -> None:
        """Make the buckets now, as they move the state's tensors into their own memory."""
        _ = self.buckets, self._forms

    @cached_property
    def trainable(self) -> list[Tensor]:
        return list(self.states)

    @cached_property
    def matrices(self) -> dict[Tensor, TrainedMatrix]:
        """The matrices, keyed by their first parameters."""
        return {matrix.parameter: matrix for matrix in self.treatments}

    @cached_property
    def devices(self) -> set[torch.device]:
        return {parameter.device for parameter in self.states}

    @cached_property
    def buckets(self) -> list[Bucket]:
        def kind(matrix: TrainedMatrix) -> Hashable:
            places = map(self._place, matrix.layer.parameters)
            return matrix.owner, self.treatments[matrix], matrix.geometry, *places

        def bucket(members: list[TrainedMatrix]) -> Bucket:
            columns = zip(*(member.layer.parameters for member in members), strict=True)
            return Bucket(members, list(map(self._subgroup, columns)), self.treatments[members[0]])

        return list(map(bucket, batches_by_kind(self.treatments, kind, _largest_tensor)))

    def matches(self, groups: Sequence[Group], state: Mapping[Any, State]) -> bool:
        """Return whether the parameters, their groups and their state are as the plan has them."""
        if not self.has_same_parameters(groups, state):
            return False
        by_parameter = {p: group for group in groups for p in group["params"]}
        forms = [_form(p, by_parameter[p], state[p]) for p in self.states]
        return forms == self._forms and all(bucket.owns_state() for bucket in self.buckets)

    def has_same_parameters(self, groups: Sequence[Group], state: Mapping[Any, State]) -> bool:
        """Return whether the same ones are trained, in the same roles and with the same state."""
        trainable = self.trainable_among(groups)
        return (
            list(map(id, trainable)) == list(map(id, self.states))
            and all(state.get(p) is saved and fits(saved, p) for p, saved in self.states.items())
            and given_roles(groups) == self.roles
        )

    def looks_outdated(self, groups: Sequence[Group], state: Mapping[Any, State]) -> bool:
        """Return whether the first parameter or its state is gone. This is cheap at any moment."""
        first = next((group["params"][0] for group in groups if group["params"]), None)
        is_swapped = any(first is not parameter for parameter in self.parameters[:1])
        saved = islice(self.states.items(), 1)
        return is_swapped or any(state.get(p) is not x or not fits(x, p) for p, x in saved)

    def trainable_among(self, groups: Sequence[Group]) -> list[Tensor]:
        """Return the parameters that have state. A frozen one keeps it, in case it is unfrozen.

        But one that shares its matrix with a parameter still in training has to leave that matrix.
        """
        parameters = [p for group in groups for p in group["params"]]
        active = [p for p in parameters if p.requires_grad or p.grad is not None]
        if len(active) == len(parameters):
            return active
        kept, matrices = set(active), (x.layer.parameters for x in self.survey.matrices)
        in_use = {p for matrix in matrices if not kept.isdisjoint(matrix) for p in matrix}
        kept |= self.states.keys() - in_use
        return [p for p in parameters if p in kept]

    def due_for_decomposition(
        self, collected: bool, is_scheduled: bool
    ) -> dict[TrainedMatrix, Power]:
        """Return the matrices to decompose in this step, each with its power."""
        due = {}
        for bucket in self.buckets:
            power = bucket.power._replace(damping=float(bucket.group["damping"]))
            for matrix in bucket.members:
                is_ready, is_stale = matrix.state["ready"], matrix.state["stale"]
                is_outdated = is_ready and not matrix.preconditioner.is_made_for(power)
                if is_outdated or (is_stale and (is_scheduled or (collected and not is_ready))):
                    due[matrix] = power
        return due

    def apply(self, rule: UpdateRule, exchange: Exchange, is_fused: bool) -> None:
        """Step every parameter that has a gradient: as AdamW does, if no bucket selects it."""
        buckets = [bucket for bucket in self.buckets if bucket.select()]
        for bucket in buckets:
            bucket.is_fused = is_fused and traits(bucket.members[0].parameter.device).compiles
        rule.step(buckets, exchange)
        exchange.share_weights(buckets)
        covered = {p for bucket in buckets for x in bucket.selected for p in x.parameters}
        for whole in self._subgroups:
            subgroup = whole.with_gradients(p not in covered for p in whole.parameters)
            if subgroup.parameters:
                subgroup.descend(subgroup.adam_directions())

    @cached_property
    def _forms(self) -> list[object]:
        return [_form(p, self.groups[p], state) for p, state in self.states.items()]

    @cached_property
    def _subgroups(self) -> list[Subgroup]:
        return list(map(self._subgroup, batches_by_kind(self.states, self._place, Tensor.numel)))

    @cached_property
    def _numbers(self) -> dict[Tensor, int]:
        return {parameter: number for number, parameter in enumerate(self.parameters)}

    def _place(self, parameter: Tensor) -> Hashable:
        return id(self.groups[parameter]), parameter.dtype, parameter.device, is_sharded(parameter)

    def _subgroup(self, parameters: Sequence[Tensor]) -> Subgroup:
        states, first = [self.states[p] for p in parameters], parameters[0]
        places, numbers = range(len(parameters)), [self._numbers[p] for p in parameters]
        group = self.groups[first]
        return Subgroup(list(parameters), states, group, places, numbers, is_sharded(first))


def fits(state: State, parameter: Tensor) -> bool:
    """Return whether this can be the parameter's state. Only its owner need have its momentum."""
    momentum = state.get("momentum", parameter)
    has_values = parameter.is_meta or not momentum.is_meta
    return "adam_steps" in state and momentum.shape == parameter.shape and has_values


def _form(parameter: Tensor, group: Group, state: State) -> object:
    momentum = state.get("momentum")
    kept = None if momentum is None else (momentum.dtype, momentum.device)
    return id(group), parameter.shape, parameter.dtype, parameter.device, kept


def _largest_tensor(matrix: TrainedMatrix) -> int:
    """Return the matrix's size in a bucket, by its largest tensor, which may be a factor."""
    entries = max(map(math.prod, (matrix.parameter.shape, *matrix.shapes().values())))
    return entries * traits(matrix.parameter.device).bucket_weight
