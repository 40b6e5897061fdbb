"""One workload's benchmark. Losses are found first, off the clock; `race` then does the timing."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.memory import peak_bytes, state_bytes
from benchmarks.race import records, search
from benchmarks.race.contestants import AT_BASELINES_LR, BASELINE, CONTESTANTS, TUNED_DECAY
from benchmarks.race.records import Record
from benchmarks.race.training import Run, interleave
from benchmarks.race.workloads import Workload

Rows = Iterator[list[str]]

SEEDS = 3, 4, 5
"""Learning rates are tuned on seed 0, and the package's defaults were chosen on 0 to 2."""
WARM_UP = 40
"""Steps that the slowest step is not looked for in."""
SAMPLE = 100
"""The steps that are timed of a contestant that missed."""


class Bench:
    def __init__(self, workload: Workload, folder: Path, device: str = "cpu") -> None:
        self.workload, self.device = workload, device
        self.path = folder / f"{workload.name}.json"

    def tune(self, names: Sequence[str], steps: int | None, centre: float | None) -> Rows:
        """Find each contestant's best learning rate. Outdated crossings are discarded."""
        for name in names:
            old = records.read(self.path).get(name, Record(self.workload.budget // 2))
            length = self.workload.budget if name == BASELINE else steps or old.steps
            record = Record(length, options=old.options)
            self._tune(name, record, centre or (old.lr if old.grid else 0.01))
            records.write(self.path, name, record)
            for other, outdated in records.read(self.path).items() if name == BASELINE else ():
                records.write(self.path, other, replace(outdated, crossings=[]))
            yield [name, str(length), f"{record.lr:g}", f"{min(record.grid.values()):.4g}"]

    def _tune(self, name: str, record: Record, centre: float) -> None:
        """Fill in the grid. Where weight decay is tuned too, that follows, and then `lr` again."""

        @cache
        def loss(lr: float, **options: float) -> float:
            trial = replace(record, options=record.options | options)
            return self._loss(name, trial, record.steps, 0, lr)

        def find_lr(centre: float, **options: float) -> None:
            grid = search.tune(partial(loss, **options), centre)
            record.grid = {str(lr): value for lr, value in grid.items()}
            record.options = record.options | options

        if name in AT_BASELINES_LR:
            lr = self._record(BASELINE).lr
            record.grid = {str(lr): loss(lr)}
        elif name in TUNED_DECAY:
            find_lr(centre, weight_decay=record.options.get("weight_decay", 0.1))
            decays = {decay: loss(record.lr, weight_decay=decay) for decay in search.WEIGHT_DECAYS}
            record.decays = {str(decay): value for decay, value in decays.items()}
            find_lr(record.lr, weight_decay=min(decays, key=decays.__getitem__))
        else:
            find_lr(centre)

    def compare(self, names: Sequence[str]) -> Rows:
        """Find each contestant's loss after as many steps as AdamW takes."""
        for name in names:
            losses = (self._recorded_loss(name, seed, self.workload.budget) for seed in SEEDS)
            yield [name, ", ".join(f"{loss:.4g}" for loss in losses)]

    def search(self, names: Sequence[str]) -> Rows:
        """Find the steps to the loss that AdamW reaches with the same seed.

        No contestant's step is much cheaper than AdamW's, so none gets more steps. One that misses
        with the first seed is out of the running, and is spared the others.
        """
        budget = self.workload.budget
        for name in names:
            found = [float(budget)] * len(SEEDS) if name == BASELINE else []
            for index, seed in enumerate(SEEDS):
                target = self._recorded_loss(BASELINE, seed, budget)
                if name == BASELINE or found == [math.inf]:
                    continue
                record = self._record(name)
                first = int(min(budget, 1.1 * median(found))) if found else record.steps
                # A run that has been made already is a free start.
                first = min(map(int, chain(*record.losses[index : index + 1])), default=first)
                loss_after = partial(self._recorded_loss, name, seed)
                found.append(search.cross(loss_after, target, first, budget))
            record = self._record(name)
            record.crossings = [round(x, 1) if math.isfinite(x) else None for x in found]
            records.write(self.path, name, record)
            yield [name, ", ".join(f"{x:.0f}" if math.isfinite(x) else "missed" for x in found)]

    def race(self, names: Sequence[str]) -> Rows:
        """Time one complete run of each contestant, of the median length that reaches the loss."""
        budget, names = self.workload.budget, list(dict.fromkeys([BASELINE, *names]))
        tuned = {name: self._record(name, "crossings", "search") for name in names}
        crossings = {name: [x or math.inf for x in tuned[name].crossings] for name in names}
        steps = {name: median(crossings[name]) for name in names}
        # This also warms up every code path before anything is timed.
        memory = {name: self._peak_memory(name, tuned[name]) for name in names}
        runs = {
            name: self._start(name, tuned[name], round(min(steps[name], budget))) for name in names
        }
        interleave({
            runs[name]: runs[name].steps if steps[name] < math.inf else min(SAMPLE, budget)
            for name in names
        })  # fmt: skip
        state = {name: state_bytes(run.learner.optimizers) for name, run in runs.items()}
        for name, run in runs.items():
            cost = mean(run.step_times) / mean(runs[BASELINE].step_times)
            gains = sorted(budget / (x * cost) for x in crossings[name])
            settled = run.step_times[WARM_UP:] or run.step_times
            if steps[name] < math.inf:
                gain = f"{median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f})"
                outcome = [f"{steps[name]:,.0f}", f"{run.seconds:.1f}", gain]
            else:
                index = crossings[name].index(math.inf)
                ends = (f"{tuned[n].losses[index][str(budget)]:.4g}" for n in (name, BASELINE))
                outcome = [f"over {budget:,}", "", "missed: {} against {}".format(*ends)]
            ratios = cost, max(settled) / median(settled), memory[name] / memory[BASELINE]
            ratios += (state[name] / state[BASELINE],)
            yield [name, f"{tuned[name].lr:g}", *outcome, *(f"{x:.2f}" for x in ratios)]

    def _record(self, name: str, field: str = "grid", command: str = "tune") -> Record:
        record = records.read(self.path).get(name)
        if record is None or not getattr(record, field):
            raise ValueError(f"{self.path} has no {field} for {name}. Run `{command}` first.")
        return record

    def _start(
        self, name: str, record: Record, steps: int, seed: int = 0, lr: float | None = None
    ) -> Run:
        contestant = partial(CONTESTANTS[name], **self.workload.options | record.options)
        return Run(self.workload, contestant, lr or record.lr, steps, seed, self.device)

    def _loss(self, name: str, record: Record, steps: int, seed: int, lr: float) -> float:
        loss = float(f"{self._start(name, record, steps, seed, lr).finish():.6g}")
        print(self.workload.name, name, f"{lr=:.3g} {steps=} {seed=} {loss=}", file=sys.stderr)
        return loss

    def _recorded_loss(self, name: str, seed: int, steps: int) -> float:
        """A run is made once, so that a search can be stopped and taken up again."""
        record = self._record(name)
        record.losses += [{} for _ in SEEDS[len(record.losses) :]]
        losses = record.losses[SEEDS.index(seed)]
        if str(steps) not in losses:
            losses[str(steps)] = self._loss(name, record, steps, seed, record.lr)
            records.write(self.path, name, record)
        return losses[str(steps)]

    def _peak_memory(self, name: str, record: Record) -> int:
        """Every contestant has collected and decomposed within its first three steps."""
        start = partial(self._start, name, record, self.workload.budget)
        return peak_bytes(lambda: start().train(3), torch.device(self.device))
