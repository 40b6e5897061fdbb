"""Brings the curvature up to date within `step()`: running averages, then eigenbases."""

from collections.abc import Iterable, Sequence

import torch

from kfacopt.curvature.block import CurvatureBlock
from kfacopt.curvature.eigen import decompose_blocks
from kfacopt.curvature.estimator import Estimator, sum_over_ranks
from kfacopt.optim.collector import Collector
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import Plan
from kfacopt.optim.schedule import decomposes
from kfacopt.optim.settings import Settings
from kfacopt.precision import zeros

Estimators = dict[CurvatureBlock, Estimator]

_STRAY = (
    "The parameters of {} are also used outside their layers, as by F.linear(x, layer.weight), and "
    "the curvature misses those uses. Tie the weight to an nn.Linear and call that, or name the "
    "layers in skip= to train them with AdamW."
)
_MISSING = (
    "{} had gradients but no statistics, and will take AdamW steps until that changes. A layer is "
    "seen only if it is called as a module, after the optimizer is built, and reached by "
    ".backward(); with loss=, it must also lead to the model's logits. Name layers in skip= to "
    "accept this."
)
_NOT_FINITE = "The statistics of {} were not finite, and were left out of the curvature."
_FAILED = (
    "The eigendecomposition failed for {}, in float64 too. The last good basis stays in use; a "
    "layer that has none yet takes AdamW steps."
)


class Refresh:
    """One step's refresh. `problems` holds what the user should be warned of afterwards.

    Every decision rests on the state or on values summed over the ranks, so all ranks make the
    same ones, and the same collectives.
    """

    def __init__(self, plan: Plan, settings: Settings) -> None:
        self._blocks, self._ranks = list(plan.blocks.values()), plan.placement.ranks
        self._damping = {b: bucket.damping for bucket in plan.update.buckets for b in bucket.blocks}
        self._settings, self._rule = settings, plan.rule
        self.problems: list[str] = []
        self.changed = False
        """Whether any block's state may have."""

    def run(self, collector: Collector | None, objective: Objective, step: int) -> None:
        reached: Estimators = {}
        scale = 1.0
        if collector is not None and self._blocks:
            reached, count = self._gather(collector)
            scale = objective.scale(count, self._ranks.size)
        decays = {b: self._settings.decay(b.state["collections"]) for b in reached}
        awaiting = [b for b in reached if collector and collector.awaits_basis(b)]
        for block, estimator in reached.items():
            block.update_averages(estimator, scale, decays[block])
            block.state.update(collections=block.state["collections"] + 1, stale=True)

        def is_due(block: CurvatureBlock) -> bool:
            state = block.state
            if state["ready"] and not block.suits(self._damping[block]):
                return True
            is_first = collector is not None and not state["ready"]
            return state["stale"] and (is_first or decomposes(self._settings, step, block))

        due = list(filter(is_due, self._blocks))
        self.changed = collector is not None or bool(due)
        if not self.changed:
            return
        self._decompose(due)

        late = {b: Estimator(b.block, {}, basis=b.eigenbasis()) for b in awaiting}
        for block, estimator in late.items():
            for joined in collector.deferred.get(block.parameter, ()) if collector else ():
                estimator.add_output_grads(joined)
        sum_over_ranks(late.values(), self._ranks)
        for block, estimator in self._finite(late).items():
            block.update_averages(estimator, scale, decays[block])

    def _gather(self, collector: Collector) -> tuple[Estimators, float]:
        """The step's sums over all ranks, for the blocks that have any, and the data's count."""
        own = [b for b in self._blocks if b.parameter in collector.measured]
        new = (b for b in self._blocks if b.parameter in collector.rows and not b.state["offered"])
        self._report(_STRAY, (b for b in new if collector.strays.intersection(b.layer.parameters)))
        # What this rank did not meet, another may have.
        met = own if self._ranks.size == 1 else filter(collector.measures, self._blocks)
        estimators = {block: collector.estimator(block) for block in met}
        facts = [
            (b.parameter in collector.measured, collector.rows[b.parameter], _has_gradient(b))
            for b in self._blocks
        ]
        overall = collector.count, collector.met_empty_batch, 0
        tally = zeros(self._blocks[0].parameter).new_tensor([overall, *facts])
        sum_over_ranks(estimators.values(), self._ranks, tally)
        (count, met_empty_batch, _), *totals = tally.tolist()
        seen: dict[CurvatureBlock, bool] = {}
        for block, (measured, rows, used) in zip(self._blocks, totals, strict=True):
            if used and block.takes_statistics:
                seen[block] = bool(measured if collector.measures(block) else rows)
                if seen[block]:
                    self._rule.note_rows(block, rows)
        if not met_empty_batch:
            unseen = (b for b in seen if not (seen[b] or b.state["collections"] or b.can_step))
            self._report(_MISSING, unseen)
        if any(seen.values()) or not met_empty_batch:
            for block in self._blocks:
                block.state["offered"] = True
        return self._finite({b: x for b, x in estimators.items() if seen.get(b)}), count

    def _finite(self, estimators: Estimators) -> Estimators:
        """Those whose sums may enter an average, found with one transfer to the host."""
        if not estimators:
            return estimators
        totals = [torch.stack([x.sum() for x in e.sums]).sum() for e in estimators.values()]
        finite = torch.stack([total.isfinite().to(totals[0].device) for total in totals]).tolist()
        usable = {b: e for (b, e), ok in zip(estimators.items(), finite, strict=True) if ok}
        self._report(_NOT_FINITE, (b for b in estimators if b not in usable))
        return usable

    def _decompose(self, due: Sequence[CurvatureBlock]) -> None:
        results = decompose_blocks([block.factors() for block in due], self._ranks)
        for block, eigens in zip(due, results, strict=True):
            if eigens is not None:
                block.set_decomposition(eigens, self._damping[block])
                block.state.update(ready=True, stale=False)
        self._report(_FAILED, (b for b, own in zip(due, results, strict=True) if own is None))

    def _report(self, message: str, affected: Iterable[CurvatureBlock]) -> None:
        if names := [repr(block.layer.name or "the model") for block in affected]:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            self.problems.append(message.format(", ".join(names[:5]) + more))


def _has_gradient(block: CurvatureBlock) -> bool:
    return any(p.grad is not None for p in block.layer.parameters)
