"""Brings the curvature up to date within `step()`: running averages, then eigenbases."""

from collections.abc import Sequence
from itertools import islice

import torch

from kfacopt.distributed.decompositions import decompose_together
from kfacopt.distributed.ranks import Ranks
from kfacopt.optim.collector import Collector
from kfacopt.optim.objective import Objective
from kfacopt.optim.schedule import decomposing
from kfacopt.optim.settings import Settings
from kfacopt.preconditioners.base import Preconditioner, Sums


class Refresh:
    """One step's refresh. `problems` holds what the user should be warned of afterwards.

    Every decision rests on the state or on values summed over the ranks, so all ranks make the
    same ones, and the same collectives.
    """

    def __init__(
        self, preconditioners: Sequence[Preconditioner], settings: Settings, ranks: Ranks
    ) -> None:
        self._preconditioners, self._settings, self._ranks = preconditioners, settings, ranks
        self.problems: list[str] = []

    def run(self, collector: Collector | None, objective: Objective, step: int) -> None:
        due = set(decomposing(self._settings, step, self._preconditioners))
        if collector is None or not self._preconditioners:
            self._decompose([p for p in self._preconditioners if p in due and p.state["stale"]])
            return

        self._report_strays(collector)
        reached, count = self._gather(collector)
        scale = objective.scale(count, self._ranks.size) if self._settings.natural else 1.0
        decays = {p: self._settings.decay(p.state["collections"]) for p in reached}
        late = {p: p.zeros(p.moment_shapes()) for p in reached if collector.awaits_basis(p)}
        for preconditioner, sums in reached.items():
            preconditioner.absorb_factors(sums, scale, decays[preconditioner])
            if preconditioner.moment_shapes().keys() <= sums.keys():
                preconditioner.absorb_moments(sums, scale, decays[preconditioner])
            preconditioner.state["collections"] += 1
            preconditioner.state["stale"] = True

        stale = [p for p in self._preconditioners if p.state["stale"]]
        self._decompose([p for p in stale if p in due or not p.state["ready"]])

        for preconditioner, sums in late.items():
            for joined in collector.deferred.get(preconditioner.parameter, ()):
                preconditioner.add_moments(sums, joined)
        self._ranks.add_up([tensor for sums in late.values() for tensor in sums.values()])
        for preconditioner, sums in self._finite(late).items():
            preconditioner.absorb_moments(sums, scale, decays[preconditioner])

    def _gather(self, collector: Collector) -> tuple[dict[Preconditioner, Sums], float]:
        """The step's sums over all ranks, for the blocks that have any, and the data's count."""
        everyone = self._preconditioners
        # What this rank did not meet, another may have.
        sums = {
            p: collector.sums_of(p)
            for p in everyone
            if self._ranks.size > 1 or p.parameter in collector.measured
        }
        flags = [(p.parameter in collector.measured, _has_gradient(p)) for p in everyone]
        tally = everyone[0].zeros({"tally": (len(everyone) + 1, 2)})["tally"]
        tally.copy_(
            torch.tensor([(collector.count, collector.met_empty_batch), *flags], dtype=tally.dtype)
        )
        self._ranks.add_up(
            [tally, *(tensor for own in sums.values() for tensor in own.values())],
            symmetric={
                tensor for own in sums.values() for tensor in own.values() if tensor.dim() == 4
            },
        )
        (count, met_empty_batch), *totals = tally.tolist()
        in_use = {p: measured for p, (measured, used) in zip(everyone, totals, strict=True) if used}
        if not met_empty_batch:
            self._report_missing([p for p, measured in in_use.items() if not measured])
        if any(in_use.values()) or not met_empty_batch:
            for preconditioner in everyone:
                preconditioner.state["offered"] = True
        return self._finite({p: sums[p] for p, measured in in_use.items() if measured}), count

    def _finite(self, sums: dict[Preconditioner, Sums]) -> dict[Preconditioner, Sums]:
        """Those sums that may enter an average, found with one transfer to the host."""
        if not sums:
            return sums
        totals = [torch.stack([x.sum() for x in own.values()]).sum() for own in sums.values()]
        finite = torch.stack([total.isfinite().to(totals[0].device) for total in totals]).tolist()
        usable = {p: own for (p, own), ok in zip(sums.items(), finite, strict=True) if ok}
        self._report(
            [p for p in sums if p not in usable],
            "The statistics of {} were not finite, and were left out of the curvature.",
        )
        return usable

    def _decompose(self, due: Sequence[Preconditioner]) -> None:
        results = iter(
            decompose_together([factor for p in due for factor in p.factors()], self._ranks)
        )
        failed = []
        for preconditioner in due:
            own = list(islice(results, len(preconditioner.factors())))
            if any(eigen is None for eigen in own):
                failed.append(preconditioner)
            else:
                preconditioner.rebase([eigen for eigen in own if eigen is not None])
                preconditioner.state.update(ready=True, stale=False)
        self._report(
            failed,
            "The eigendecomposition failed for {}, in float64 too. The last good basis stays in "
            "use; a layer that has none yet takes AdamW steps.",
        )

    def _report_strays(self, collector: Collector) -> None:
        new = (p for p in self._preconditioners if not p.state["offered"])
        self._report(
            [
                p
                for p in new
                if p.parameter in collector.measured
                and not collector.strays.isdisjoint(p.block.layer.parameters)
            ],
            "The parameters of {} are also used outside their layers, as by F.linear(x, "
            "layer.weight), and the curvature misses those uses. Tie the weight to an nn.Linear "
            "and call that, or name the layers in skip= to train them with AdamW.",
        )

    def _report_missing(self, missing: Sequence[Preconditioner]) -> None:
        self._report(
            [p for p in missing if not p.state["collections"]],
            "{} had gradients but no statistics, and will take AdamW steps until that changes. "
            "A layer is seen only if it is called as a module, after the optimizer is built, and "
            "reached by .backward(); with loss=, it must also lead to the model's logits. Name "
            "layers in skip= to accept this.",
        )

    def _report(self, affected: Sequence[Preconditioner], message: str) -> None:
        if affected:
            names = ", ".join(repr(p.block.layer.name or "the model") for p in affected[:5])
            more = f" and {len(affected) - 5} more" if len(affected) > 5 else ""
            self.problems.append(message.format(names + more))


def _has_gradient(preconditioner: Preconditioner) -> bool:
    return any(p.grad is not None for p in preconditioner.block.layer.parameters)
