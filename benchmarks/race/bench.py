"""One workload's benchmark. Losses are found first, off the clock; `race` then does the timing."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean, median

import torch
from torch import nn

from benchmarks.memory import peak_bytes
from benchmarks.race import records, search
from benchmarks.race.contestants import BASELINE, CONTESTANTS, TUNED
from benchmarks.race.records import Record
from benchmarks.race.search import Options
from benchmarks.race.training import Run, interleave
from benchmarks.race.workloads import Workload

Rows = Iterator[list[str]]

SEEDS = 3, 4, 5
"""Rivals are tuned on seed 0, and the package's defaults were chosen on 0 to 2."""
SAMPLE = 20
"""So many steps are timed of a rival, whose steps all cost the same."""
START = {"lr": 0.005, "embedding_rate": 4.0, "momentum": 0.8, "head_rate": 1.0, "weight_decay": 0.1}


class Bench:
    """Every run's loss is stored as it comes, so a command can be stopped and taken up again."""

    def __init__(self, workload: Workload, folder: Path, device: str = "cpu") -> None:
        self.workload, self.device = workload, device
        self.path = folder / f"{workload.name}.json"

    def tune(self, names: Sequence[str], steps: int | None = None) -> Rows:
        """Find each rival's best options, in runs of so many steps. Ours are only reset."""
        budget, modules = self.workload.budget, self.workload.model().modules()
        has_table = any(isinstance(x, nn.Embedding) and x.weight.requires_grad for x in modules)
        for name in names:
            old = records.read(self.path).get(name, Record(budget // 2))
            length = budget if name == BASELINE else steps or old.steps
            if name in TUNED:
                keys = [key for key in TUNED[name] if has_table or key != "embedding_rate"]
                record = old if length == old.steps else Record(length, old.options)
                start = {key: old.options.get(key, START[key]) for key in keys}
                best = search.tune(partial(self._trial, name, record), start, keys)
                if best != record.options:
                    record = Record(length, best, record.trials)
            else:
                record = Record(length, self._record(BASELINE).options)
            records.write(self.path, name, record)
            if name == BASELINE and record.options != old.options:
                for other, outdated in records.read(self.path).items():
                    records.write(self.path, other, replace(outdated, crossings=[]))
            yield [name, str(length), _label(record.options)]

    def search(self, names: Sequence[str]) -> Rows:
        """Find the steps to the loss that AdamW reaches with the same seed, up to 1.5 times its."""
        budget = self.workload.budget
        for name in names:
            crossings: list[float] = []
            for seed in SEEDS:
                target, record = self._loss(BASELINE, seed, budget), self._record(name)
                first = int(min(budget, 1.1 * median(crossings))) if crossings else record.steps
                # A run that has been made already is a free start.
                first = next(map(int, record.losses.get(str(seed), ())), first)
                find = partial(search.cross, partial(self._loss, name, seed), target, first)
                crossings.append(budget if name == BASELINE else find(budget * 3 // 2))
            stored = [round(x, 1) if math.isfinite(x) else None for x in crossings]
            records.write(self.path, name, replace(self._record(name), crossings=stored))
            yield [name, ", ".join(f"{x:.0f}" for x in crossings)]

    def race(self, names: Sequence[str]) -> Rows:
        """Time the contestants by turns: ours over a whole run, of its median length."""
        budget, names = self.workload.budget, list(dict.fromkeys([BASELINE, *names]))
        tuned = {name: self._record(name, "crossings", "search") for name in names}
        crossings = {name: sorted(x or math.inf for x in tuned[name].crossings) for name in names}
        lengths = {name: round(min(median(crossings[name]), budget)) for name in names}
        start = {x: partial(self._start, x, tuned[x].options, lengths[x]) for x in names}
        # This also warms up every code path before anything is timed.
        memory = {name: self._peak_memory(start[name]) for name in names}
        runs = {name: start[name]() for name in names}
        timed = {x: min(SAMPLE, lengths[x]) if x in TUNED else lengths[x] for x in names}
        interleave({runs[name]: timed[name] for name in names}, SAMPLE)
        # A rival's first step allocates its state, which would count for too much in a sample.
        seconds = {x: (median if x in TUNED else mean)(runs[x].step_times) for x in names}
        for name, (least, middle, most) in crossings.items():
            cost = seconds[name] / seconds[BASELINE]
            steps = f"{middle:.0f}" + f" ({least:.0f} to {most:.0f})" * (name != BASELINE)
            ratios = cost, budget / (middle * cost), memory[name] / memory[BASELINE]
            yield [name, steps, *(f"{ratio:.2f}" for ratio in ratios)]

    def _record(self, name: str, field: str = "options", command: str = "tune") -> Record:
        record = records.read(self.path).get(name)
        if record is None or not getattr(record, field):
            raise ValueError(f"{self.path} has no {field} for {name}. Run `{command}` first.")
        return record

    def _start(self, name: str, options: Options, steps: int, seed: int = 0) -> Run:
        others = {key: value for key, value in options.items() if key != "lr"}
        contestant = partial(CONTESTANTS[name], **others)
        return Run(self.workload, contestant, options["lr"], steps, seed, self.device)

    def _finish(self, name: str, options: Options, steps: int, seed: int) -> float:
        loss = float(f"{self._start(name, options, steps, seed).finish():.6g}")
        print(
            self.workload.name, name, _label(options), f"{steps=} {seed=} {loss=}", file=sys.stderr
        )
        return loss

    def _trial(self, name: str, record: Record, **options: float) -> float:
        if (label := _label(options)) not in record.trials:
            record.trials[label] = self._finish(name, options, record.steps, 0)
            records.write(self.path, name, record)
        return record.trials[label]

    def _loss(self, name: str, seed: int, steps: int) -> float:
        record = self._record(name)
        losses = record.losses.setdefault(str(seed), {})
        if str(steps) not in losses:
            losses[str(steps)] = self._finish(name, record.options, steps, seed)
            records.write(self.path, name, record)
        return losses[str(steps)]

    def _peak_memory(self, start: partial[Run]) -> int:
        """Every contestant has collected and decomposed within its first two steps."""
        return peak_bytes(lambda: start().train(2), torch.device(self.device))


def _label(options: Options) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in sorted(options.items()))
