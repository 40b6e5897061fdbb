"""The natural gradient (Amari, 1998), with the KL bound of Ba, Grosse and Martens (2017)."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket, Exchange, gradients
from kfacopt.preconditioners.curvature import Eigenbasis, State
from kfacopt.preconditioners.matrix import TrainedMatrix
from kfacopt.preconditioners.policy import Treatment
from kfacopt.preconditioners.rule import UpdateRule


class Natural(UpdateRule):
    """The step is `(F + damping)⁻¹ g`, shortened to the KL bound, with heavy-ball momentum."""

    def matrices(
        self,
        candidates: Sequence[WeightMatrix],
        state: Mapping[Tensor, State],
        given_roles: Mapping[Tensor, Role],
        adapters: Collection[Tensor],
    ) -> list[TrainedMatrix]:
        def eigenbasis(layer: Layer) -> Eigenbasis:
            sides, has_scales = self.sides(layer), self.optimizer != "KFAC"
            return Eigenbasis(layer, sides, state[layer.parameters[0]], True, has_scales)

        return [TrainedMatrix(weights, eigenbasis(weights.layer)) for weights in candidates]

    def treatment(self, matrix: TrainedMatrix) -> Treatment:
        return Treatment()

    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        terms: list[Tensor] = []

        def solve(bucket: Bucket, grad: Tensor) -> Tensor:
            assert isinstance(bucket.preconditioner, Eigenbasis)
            step = _solve(bucket.preconditioner, grad, bucket.power.damping)
            if self.kl_clip is not None:
                products = zip(bucket.subgroups, bucket.unpack(step * grad), strict=True)
                terms.extend(float(x.group["lr"]) ** 2 * part.sum() for x, part in products)
            return step

        solutions = exchange.steps(buckets, gradients, solve)
        solved = [(subgroup, list(steps)) for _, subgroup, steps in solutions]
        if self.kl_clip is not None and buckets:
            total = exchange.total(terms, buckets[0].members[0].parameter)
            factor = (self.kl_clip / total.clamp_min(self.kl_clip)).sqrt()
            for _, steps in solved:
                torch._foreach_mul_(steps, factor.to(steps[0].device))
        for subgroup, steps in solved:
            velocities = subgroup.momenta()
            torch._foreach_mul_(velocities, subgroup.group["momentum"])
            torch._foreach_add_(velocities, steps)
            subgroup.descend(velocities)


def _solve(curvature: Eigenbasis, grad: Tensor, damping: float) -> Tensor:
    damped = curvature.spectrum() + damping
    if any(side.width > 1 for side in curvature.sides.values()):
        # A rotation leaks rounding error from the top direction into all others. Dividing that by
        # less than its own size would make it the largest part of the step.
        damped.clamp_min_(damped.amax((1, 2), keepdim=True) * torch.finfo(damped.dtype).eps)
    return curvature.scale(grad, damped.reciprocal_())
