"""Sorts the parameters into buckets and subgroups, and hands each to its rule."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor

from kfacopt.devices import traits
from kfacopt.distributed.sharding import is_sharded
from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.grouping import alike
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.bucket import Bucket, Exchange, Subgroup
from kfacopt.preconditioners.effort import Effort
from kfacopt.preconditioners.rule import UpdateRule


class Update:
    """Sorts the parameters into buckets, and applies one step to them all.

    It is built again when the parameters, their groups or the place of their state change.
    """

    def __init__(
        self,
        efforts: Mapping[CurvatureBlock, Effort],
        trainable: Sequence[Tensor],
        groups: Mapping[Tensor, dict[str, Any]],
        state: Mapping[Any, State],
    ) -> None:
        """`groups` has every parameter's group, trainable or not."""
        numbers = {parameter: number for number, parameter in enumerate(groups)}

        def place(p: Tensor) -> Hashable:
            return id(groups[p]), p.dtype, p.device, is_sharded(p)

        def kind(block: CurvatureBlock) -> Hashable:
            parameters = ((p.shape, place(p)) for p in block.layer.parameters)
            # With no owner, a sharded block goes alone, so that a rank gathers one layer at most.
            is_alone = block.owner is None and is_sharded(block.parameter)
            return (
                id(block) if is_alone else block.owner,
                type(block.layer),
                block.state["layout"],
                block.layer.units,
                block.layer.is_bare,
                efforts[block],
                *parameters,
            )

        def subgroup(parameters: Sequence[Tensor]) -> Subgroup:
            states, group = [state[p] for p in parameters], groups[parameters[0]]
            own = [numbers[p] for p in parameters]
            places, are_shards = range(len(parameters)), is_sharded(parameters[0])
            return Subgroup(list(parameters), states, group, places, own, are_shards)

        def bucket(members: list[CurvatureBlock]) -> Bucket:
            matrices = (block.layer.parameters for block in members)
            return Bucket(
                members, list(map(subgroup, zip(*matrices, strict=True))), efforts[members[0]]
            )

        self.buckets = list(map(bucket, alike(efforts, kind, _largest_tensor)))
        self._subgroups = list(map(subgroup, alike(trainable, place, Tensor.numel)))
        self.devices = {parameter.device for parameter in trainable}
        self._checked_dampings: list[float] | None = None

    def needs_roots(self) -> bool:
        """Whether any block was last decomposed with another damping than its group's."""
        dampings = [float(bucket.damping) for bucket in self.buckets]
        if dampings != self._checked_dampings:
            self._checked_dampings = dampings if all(map(_matches_damping, self.buckets)) else None
        return self._checked_dampings is None

    def apply(self, rule: UpdateRule, exchange: Exchange) -> None:
        """One step for every parameter that has a gradient: AdamW's, if it has no curvature."""
        selected = {bucket: subgroups for bucket in self.buckets if (subgroups := bucket.select())}
        covered: set[Tensor] = set()
        for bucket, subgroups in selected.items():
            for subgroup in subgroups:
                covered.update(subgroup.parameters)
                for state in subgroup.states:
                    if "second_moment" in state and not rule.grafted:
                        adamw.release(state, adamw.needs_room(bucket.curvature), rule.true_scale)
        rule.step(list(selected), exchange)
        exchange.share_weights(list(selected))
        for whole in self._subgroups:
            if (
                subgroup := whole.with_gradients(p not in covered for p in whole.parameters)
            ).places:
                subgroup.descend(adamw.directions(subgroup))


def _matches_damping(bucket: Bucket) -> bool:
    return all(
        block.matches_damping(bucket.damping) for block in bucket.blocks if block.state["ready"]
    )


def _largest_tensor(block: CurvatureBlock) -> int:
    """Its number of entries. A thin layer's factors outgrow its weight."""
    entries = max(map(math.prod, (block.parameter.shape, *block.whole_shapes().values())))
    return entries * traits(block.parameter.device).bucket_weight
