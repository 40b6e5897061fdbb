"""The natural gradient (Amari, 1998), with the KL bound of Ba, Grosse and Martens (2017)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kfacopt.estimation.block import CurvatureBlock
from kfacopt.preconditioners.bucket import Bucket, Exchange, Subgroup
from kfacopt.preconditioners.rule import UpdateRule


@dataclass(frozen=True)
class Natural(UpdateRule):
    """`(F + damping)⁻¹ g`, shortened to the KL bound, then heavy-ball momentum."""

    kl_clip: float | None

    true_scale = True

    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        terms: list[Tensor] = []

        def solve(bucket: Bucket, grad: Tensor) -> Tensor:
            step = _solve(bucket.curvature, grad, bucket.damping)
            if self.kl_clip is not None:
                products = zip(bucket.subgroups, bucket.unpack(step * grad), strict=True)
                terms.extend(subgroup.group["lr"] ** 2 * part.sum() for subgroup, part in products)
            return step

        found = [
            (own, list(x)) for _, own, x in exchange.steps(buckets, [Subgroup.gradients], solve)
        ]
        if self.kl_clip is not None and buckets:
            total = exchange.total(terms, buckets[0].curvature.parameter)
            factor = (self.kl_clip / total.clamp_min(self.kl_clip)).sqrt()
            for _, steps in found:
                torch._foreach_mul_(steps, factor.to(steps[0].device))
        for subgroup, steps in found:
            velocities = subgroup.momenta()
            torch._foreach_mul_(velocities, subgroup.group["momentum"])
            torch._foreach_add_(velocities, steps)
            subgroup.descend(velocities)


def _solve(curvature: CurvatureBlock, grad: Tensor, damping: float) -> Tensor:
    damped = curvature.spectrum() + damping
    if any(side.width > 1 for side in curvature.structures.values()):
        # A rotation leaks rounding error from the top direction into all others. Dividing that by
        # less than its own size would make it the largest part of the step.
        damped.clamp_min_(damped.amax((1, 2), keepdim=True) * torch.finfo(damped.dtype).eps)
    return curvature.scale_in_basis(grad, damped.reciprocal_())
