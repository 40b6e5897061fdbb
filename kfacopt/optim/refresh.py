"""Brings the curvature up to date within `step()`: running averages, then roots or eigenbases."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kfacopt.distributed.ranks import ALONE
from kfacopt.estimation.block import CurvatureBlock
from kfacopt.estimation.estimator import Estimator, sum_over_ranks, sum_to_owners
from kfacopt.layers.roles import Role
from kfacopt.optim.backlog import NOT_FINITE, Findings
from kfacopt.optim.collector import Collector
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import Plan
from kfacopt.optim.schedule import decomposes
from kfacopt.optim.settings import Settings
from kfacopt.precision import working_dtype

_EMPIRICAL = (
    "The curvature of {} is the empirical Fisher. loss= gives none, as {}. That trains well; leave "
    "out loss= to accept it. For the GGN, see output=, class_dim=, and loss= for several heads."
)
_FAILED = (
    "The eigendecomposition failed for {}, in float64 too. The last good basis stays in use; a "
    "layer that has none yet takes AdamW steps."
)


class Refresh:
    """One step's refresh. It waits for the device only if it may have something to decompose.

    Every decision rests on the state or on values summed over the ranks, so all ranks make the
    same ones, and the same collectives.
    """

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._blocks, self._ranks = list(plan.blocks.values()), plan.placement.ranks
        self._damping = {b: bucket.damping for bucket in plan.update.buckets for b in bucket.blocks}
        self._settings, self._rule, self._backlog = settings, plan.rule, plan.backlog
        self._owners, self._data_size = plan.owners, plan.placement.data_size
        self._scale: Tensor | float = 1.0
        self._weights: dict[CurvatureBlock, Tensor] = {}

    def run(self, collector: Collector | None, objective: Objective, step: int) -> bool:
        """Returns whether what the blocks have earned is to be reviewed."""
        awaiting: list[CurvatureBlock] = []
        reviews = False
        if collector and any(b.takes_statistics or not b.state["offered"] for b in self._blocks):
            self._average(collector, objective)
            if reviews := self._must_read_now(collector):
                awaiting = list(filter(collector.awaits_basis, self._backlog.read()))
        if self._backlog and any(decomposes(self._settings, step, b) for b in self._ready_blocks()):
            self._backlog.read()

        def is_due(block: CurvatureBlock) -> bool:
            state = block.state
            if state["ready"] and not block.matches_damping(self._damping[block]):
                return True
            is_first = collector is not None and not state["ready"]
            return state["stale"] and (is_first or decomposes(self._settings, step, block))

        if due := list(filter(is_due, self._blocks)):
            self._backlog.read()
            self._decompose(due)
        if collector and awaiting:
            self._measure_in_new_basis(collector, awaiting)
        return reviews or bool(due)

    def _ready_blocks(self) -> list[CurvatureBlock]:
        """Their averages may have moved on the device, in collections that are still unread."""
        return [block for block in self._blocks if block.state["ready"]]

    def _must_read_now(self, collector: Collector) -> bool:
        """Whether this step's findings may decide something in this step."""

        def is_undecided(block: CurvatureBlock) -> bool:
            is_ready = block.state["ready"] if collector.measures(block) else block.can_step
            may_be_used = self._ranks.size > 1 or _has_gradient(block)
            may_be_used &= block.is_watched or not block.takes_statistics
            is_new = not block.state["offered"] or (may_be_used and not is_ready)
            is_new |= may_be_used and block.lacks_role
            return is_new or collector.awaits_basis(block)

        # With nothing ever to decompose, there would be no later step at which to read them.
        return any(map(is_undecided, self._blocks)) or not self._ready_blocks()

    def _average(self, collector: Collector, objective: Objective) -> None:
        """Sum over the ranks, and move the averages of the blocks whose sums are sound."""
        blocks = self._blocks
        if collector.empirical and not collector.is_incomplete:
            cause = collector.mismatch or "they do not lead to logits that it reads"
            affected = (block for block in blocks if block.parameter in collector.empirical)
            self._backlog.report_once(_EMPIRICAL, affected, cause)
        # What this rank did not meet, another may have.
        is_alone = self._ranks.size == 1
        estimators = {
            block: collector.estimator(block)
            for block in filter(collector.measures, blocks)
            if block.parameter in collector.measured or not is_alone
        }

        kinds = collector.missed.strays, collector.missed.fused, collector.flipped

        def facts(block: CurvatureBlock) -> Sequence[float]:
            rows = collector.rows[block.parameter]
            is_seen = block.parameter in collector.measured if collector.measures(block) else rows
            is_used = block.is_watched and _has_gradient(block)
            role = collector.flow.role(block.parameter) if block.lacks_role else None
            is_likely = block.lacks_role and collector.flow.is_likely_head(block.parameter)
            roles = role is Role.HEAD, role is Role.HIDDEN, is_likely
            return is_used, is_seen, rows, *(block.parameter in x for x in kinds), *roles

        overall = 0, 0, collector.is_incomplete, collector.had_forward, *[0] * 5
        tally = self._on_device([overall, *map(facts, blocks)])
        for place, value in zip(tally[0], (collector.count, collector.empty_batches), strict=False):
            place += value.to(place) if isinstance(value, Tensor) else value
        if collector.padding:
            none = tally.new_zeros((), dtype=torch.long)
            padding = [collector.padding.get(b.parameter, none).to(none.device) for b in blocks]
            tally[1:, 2].sub_(torch.stack(padding))
        totals = self._totals(estimators, tally)
        self._sum(estimators, tally, totals)
        (count, empty, incomplete, forwards, *_), (used, seen, rows, *uses) = tally[0], tally[1:].T
        seen = (seen > 0) & (used > 0) & ((count > 0) | (empty == 0))

        known = [(block.state["collections"], block in estimators) for block in blocks]
        counts, has_sums = self._on_device(known).T
        is_finite, is_offered = totals.isfinite(), seen & (has_sums > 0)
        averaged, broken = is_offered & is_finite, is_offered & ~is_finite
        if self._backlog.averaged is not None:
            counts = counts + self._backlog.averaged.to(counts)
        weights = self._settings.weight(counts) * averaged
        self._scale = objective.scale(count, self._data_size)
        for block, weight in zip(blocks, weights.unbind(), strict=True):
            if block in estimators and block.is_held:
                self._weights[block] = weight
                self._update(block, estimators[block])
        shared = (x.expand_as(seen) for x in (empty + incomplete > 0, forwards))
        findings = Findings._make([used, seen, rows, *uses, averaged, broken, *shared])
        self._backlog.add(blocks, self._rule, findings)

    def _totals(self, estimators: Mapping[CurvatureBlock, Estimator], like: Tensor) -> Tensor:
        """A number for each block, which is finite if its sums are."""
        none = like.new_zeros(())
        own = (_total(estimators[b]).to(none) if b in estimators else none for b in self._blocks)
        return torch.stack(list(own))

    def _sum(self, estimators: Mapping[CurvatureBlock, Estimator], *others: Tensor) -> None:
        """Over the ranks. All get the others, and each block's holders its sums."""
        sum_over_ranks([x for b, x in estimators.items() if b.owner is None], self._ranks, *others)
        owned = {x: block.owner for block, x in estimators.items() if block.owner is not None}
        sum_to_owners(owned, self._ranks)

    def _update(self, block: CurvatureBlock, estimator: Estimator) -> None:
        like = block.state["momentum"]
        scale, weight = self._scale, self._weights[block].to(like.device, like.dtype)
        block.update_averages(
            estimator, scale.to(weight) if isinstance(scale, Tensor) else scale, weight
        )

    def _on_device(self, table: Sequence[Sequence[float]]) -> Tensor:
        like = self._blocks[0].parameter
        on_host = torch.tensor(table, dtype=working_dtype(like), device="cpu")
        return on_host.to(like.device, non_blocking=True)

    def _decompose(self, due: Sequence[CurvatureBlock]) -> None:
        shared = {block: self._damping[block] for block in due if block.owner is None}
        failed = due[0].decompose(shared, self._ranks)
        if owned := [block for block in due if block.owner is not None]:
            own = {block: self._damping[block] for block in owned if block.is_held}
            failed_here = due[0].decompose(own, ALONE)
            marks = self._on_device([[block in failed_here for block in owned]])[0]
            self._ranks.all_reduce_sum([marks])
            failed += [block for block, mark in zip(owned, marks.tolist(), strict=True) if mark]
        for block in set(due).difference(failed):
            block.note_decomposed(self._damping[block])
        self._backlog.report(_FAILED, failed)

    def _measure_in_new_basis(self, collector: Collector, blocks: Sequence[CurvatureBlock]) -> None:
        self._owners.lend(blocks, self._ranks)
        blocks = [block for block in blocks if block.owner is None or block.state["ready"]]
        late = {b: Estimator(b.block, {}, basis=b.eigenbasis()) for b in blocks}
        for block, estimator in late.items():
            for joined in collector.deferred.get(block.parameter, ()):
                estimator.add_output_grads(joined)
        self._sum(late, totals := self._totals(late, self._on_device([[0]])))
        is_finite = dict(zip(self._blocks, totals.isfinite().tolist(), strict=True))
        finite = [is_finite[block] for block in late]
        for block, estimator in late.items():
            if is_finite[block] and block.is_held:
                self._update(block, estimator)
        self._backlog.report(NOT_FINITE, (b for b, ok in zip(late, finite, strict=True) if not ok))


def _total(estimator: Estimator) -> Tensor:
    return torch.stack([x.sum() for x in estimator.sums]).sum()


def _has_gradient(block: CurvatureBlock) -> bool:
    return any(p.grad is not None for p in block.layer.parameters)
