"""Momentum, divided by a power of the curvature, and given a length that is known beforehand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kfacopt.estimation.scales import DiagonalBlock
from kfacopt.layers.discovery import Block
from kfacopt.layers.roles import Role
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.bucket import Bucket, Exchange, Source, Subgroup
from kfacopt.preconditioners.orthogonal import cap_tokens, reciprocal_
from kfacopt.preconditioners.rule import UpdateRule

STEP_RMS = 0.4
"""The root mean square of a step, in units of `lr`, set so that AdamW's `lr` suits."""

GRAFT_BETA2 = 0.95


@dataclass(frozen=True)
class Normalized(UpdateRule):
    """`(F / mean F + damping)⁻ᵖ M` for Nesterov's momentum M, rescaled in each layer."""

    exponent: float

    @property
    def grafted(self) -> bool:
        """A diagonal's step takes the length of Adam's (Agarwal et al., 2020), not a fixed one.

        A curvature that misses the stiff directions lets the weights oscillate along them. Adam's
        step then shrinks, and a fixed one does not.
        """
        return self.kind is DiagonalBlock

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        return self.exponent, self.exponent

    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        adams_step = partial(adamw.directions, beta2=GRAFT_BETA2)
        sources: list[Source] = [adams_step] if self.grafted else []
        sources.append(self._with_momentum)
        for bucket in buckets if self.grafted else ():
            for subgroup in () if exchange.takes_part(bucket) else bucket.selected:
                adams_step(subgroup)  # all ranks keep the moments, as AdamW steps may need them
        for bucket, subgroup, steps in exchange.steps(buckets, sources, self._direction):
            subgroup.descend(steps, self._size(bucket))

    def _size(self, bucket: Bucket) -> float:
        entries = math.prod(bucket.layer.shape) / bucket.layer.units
        return 1.0 if self.grafted else STEP_RMS * math.sqrt(entries)

    def _direction(self, bucket: Bucket, *matrices: Tensor) -> Tensor:
        """From Adam's step, if it is grafted, and the momentum."""
        count, units, role = len(bucket.blocks), bucket.layer.units, bucket.curvature.role
        length = partial(torch.linalg.vector_norm, dim=(2, 3, 4), keepdim=True)

        def by_unit(matrices: Tensor) -> Tensor:
            return matrices.unflatten(0, (count, units, -1))

        graft = length(by_unit(matrices[0])) if self.grafted else None
        direction = bucket.precondition(matrices[-1])
        parts = by_unit(direction)
        scale = reciprocal_(length(parts))
        # Momentum alone, however faded, would be stretched to a full step.
        scale *= (bucket.gradient_norms() != 0).view(-1, 1, 1, 1, 1)
        parts *= scale if graft is None else scale * graft
        if role in (Role.EMBEDDING, Role.TABLE) and not self.grafted:
            cap_tokens(direction, self._size(bucket))
        return direction

    def _with_momentum(self, subgroup: Subgroup) -> Sequence[Tensor]:
        return subgroup.nesterov(subgroup.group["momentum"], is_updated=self.grafted)
