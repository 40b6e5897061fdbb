"""Momentum, divided by a power of the curvature, and given a length that is known beforehand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kfacopt.estimation.scales import DiagonalBlock
from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.bucket import Bucket, Exchange, Source, Subgroup
from kfacopt.preconditioners.rule import UpdateRule
from kfacopt.preconditioners.step_size import cap_tokens, keep_masked_entries, lengths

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
        for _, subgroup, steps in exchange.steps(buckets, sources, self._direction):
            subgroup.descend(steps)

    def _direction(self, bucket: Bucket, *matrices: Tensor) -> Tensor:
        """From Adam's step, if it is grafted, and the momentum."""
        direction = (bucket.precondition if bucket.effort.whitens else Tensor.clone)(matrices[-1])
        units = len(bucket.blocks) * bucket.layer.units, -1
        parts, momentum = direction.unflatten(0, units), matrices[-1].unflatten(0, units)
        if self.grafted:  # a diagonal leaves masked entries as they are
            wanted = lengths(matrices[0].unflatten(0, units))
        else:
            free_entries = keep_masked_entries(
                parts, momentum.square(), lengths(momentum).square_()
            )
            wanted = free_entries.sqrt_().mul_(STEP_RMS)
        scale = wanted.div_(lengths(parts)).nan_to_num_(0, 0)
        # Momentum alone, however faded, would be stretched to a full step.
        scale.view(len(bucket.norms[0]), -1).mul_(bucket.norms[0].unsqueeze(1) != 0)
        parts *= scale
        is_capped = isinstance(bucket.layer, Embedding) and not self.grafted
        return cap_tokens(direction) if is_capped else direction

    def _with_momentum(self, subgroup: Subgroup) -> Sequence[Tensor]:
        return subgroup.nesterov(subgroup.group["momentum"], is_updated=self.grafted)
