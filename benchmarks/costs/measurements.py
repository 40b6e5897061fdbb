"""The timed parts of `benchmarks.gpu`. Each prints a table, a row at a time."""

import argparse
import gc
import math
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.costs import large
from benchmarks.costs.large import ROUND, Case
from benchmarks.race import search, workloads
from benchmarks.race.bench import START
from benchmarks.race.contestants import BASELINE, CONTESTANTS, TUNED
from benchmarks.race.training import Run, clock
from benchmarks.tables import Table
from kfacopt.estimation.decomposition import by_products

Rows = Iterator[Callable[[], list[str]]]
"""Each row is worked out when it is called, so that it can fail alone."""

RACERS = {
    BASELINE: (1, {"lr": 0.00088}),
    "kfac": (3, {}),
    "muon-tuned": (3, {"lr": 0.02, "embedding_rate": 8.0, "head_rate": 0.125}),
    "adamw-tuned": (2, {"lr": 0.00088, "embedding_rate": 32.0}),
}
"""By how much each is likely to shorten the run, and where its tuning starts."""


def table(header: list[str], rows: Iterable[Callable[[], list[str]]]) -> int:
    """Returns how many rows failed."""
    printed = Table(header)
    failures = 0
    for row in rows:
        try:
            printed.add(*row())
        except Exception:
            traceback.print_exc(limit=-4)
            failures += 1
        gc.collect()
    return failures


def phase_times(case: Case, name: str, device: torch.device, compiles: bool, steps: int) -> Tensor:
    """`[steps, 3]`: milliseconds of forward, backward and step. The host waits only at the end."""
    torch.manual_seed(0)
    with device:
        model, (x, y) = case.build(), case.batch()
    optimizers = large.optimizers_for(name, model)
    loss_of = partial(large.loss_of, torch.compile(model, fullgraph=True) if compiles else model)

    def mark() -> object:
        if device.type != "cuda":
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    marks = [mark()]
    for _ in range(steps):
        model.zero_grad()
        loss = loss_of(x, y)
        marks.append(mark())
        loss.backward()
        marks.append(mark())
        for optimizer in optimizers:
            optimizer.step()
        marks.append(mark())
    clock(device)
    if not loss.isfinite() or "eagerly" in str(getattr(optimizers[0], "summary", str)()):
        raise RuntimeError(f"{name} diverged, or did not stay compiled.")
    spans = [
        1e3 * (b - a) if isinstance(a, float) else a.elapsed_time(b) for a, b in pairwise(marks)
    ]
    return torch.tensor(spans).view(steps, 3)


def costs(device: torch.device, is_tiny: bool, model: int, compiles: bool = False) -> int:
    """The last round is settled. Its steps are of two kinds, each given by its three phases."""
    label, case = list((large.TINY if is_tiny else large.CASES).items())[model]
    baselines: dict[str, tuple[float, float]] = {}

    def row(name: str) -> list[str]:
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        # Ours has settled after two rounds, and the rivals have warmed up after three steps.
        warm_up = 0 if is_tiny else 2 * ROUND if name.startswith("kfac") else 3
        times = phase_times(case, name, device, compiles, warm_up + ROUND)
        last, peak = times[-ROUND:], torch.cuda.max_memory_allocated(device) if on_gpu else math.nan
        cost = last.sum(1).mean().item()
        if name == BASELINE:
            baselines[label] = cost, peak
        base_cost, base_peak = baselines.get(label, (math.nan, math.nan))
        kinds = last[1:], last[:1]
        figures = cost, cost / base_cost, peak / 2**30, peak / base_peak, times[3:].sum(1).mean()
        phases = (" + ".join(f"{x:.1f}" for x in kind.mean(0)) for kind in kinds)
        return [label, name, *(f"{x:.2f}" for x in figures), *phases]

    header = ["model", "optimizer", "ms", "ratio", "peak, GiB", "ratio", "ms from step 3 on"]
    header += ["plain: forward + backward + step", "collecting"]
    names = sorted(large.OPTIMIZERS, key=lambda name: "fused" in name)  # as compiling takes long
    return table(header, (partial(row, name) for name in names))


def roots(device: torch.device, is_tiny: bool) -> int:
    """Both ways to `A^-¼`, at a condition number of 10,000."""

    def by_eigh(matrices: Tensor, exponent: float) -> Tensor:
        values, basis = torch.linalg.eigh(matrices)
        return basis * values.pow(-exponent).unsqueeze(1) @ basis.mT

    def row(count: int, width: int) -> list[str]:
        basis = torch.linalg.qr(torch.randn(width, width, dtype=torch.float64)).Q
        values = torch.logspace(0, -12, width, dtype=torch.float64) ** 4 + 1e-4
        matrices = (basis * values @ basis.T).to(device, torch.float32).repeat(count, 1, 1)
        cells, exact = [f"{count} × {width}"], basis * values**-0.25 @ basis.T
        for method in by_eigh, by_products:
            error = (method(matrices, 0.25)[0].cpu() - exact).norm() / exact.norm()
            start = clock(device)
            method(matrices, 0.25)
            cells += [f"{1e3 * (clock(device) - start):.1f}", f"{error:.0e}"]
        return cells

    shapes = [(2, 8)] if is_tiny else [(64, 128), (96, 384), (16, 1024)]
    header = ["matrices", "eigh, ms", "error", "products, ms", "error"]
    return table(header, (partial(row, *shape) for shape in shapes))


class InBfloat16(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x).float()


def race(device: torch.device, is_tiny: bool) -> int:
    """A decoder of 11 million parameters races on one seed, by the method of the CPU's race.

    Each rival is tuned just before its row, and the bare line takes AdamW's rate.
    """
    width, tokens, budget, depth = (8, 64, 4, 1) if is_tiny else (384, 8192, 200, 6)
    plain = workloads.source_code("decoder", width, tokens, budget, depth)
    validation = tuple(x[:2] for x in plain.validation) if is_tiny else plain.validation
    workload = replace(plain, model=lambda: InBfloat16(plain.model()), validation=validation)

    @cache
    def finished(name: str, steps: int, lr: float, **options: float) -> tuple[float, float]:
        run = Run(workload, partial(CONTESTANTS[name], **options), lr, steps, device=str(device))
        return run.finish(), run.seconds

    @cache
    def best(name: str) -> search.Options:
        if name not in TUNED:
            return best(BASELINE)
        steps, start = budget // RACERS[name][0], START | RACERS[name][1]
        names = TUNED[name][: 1 if is_tiny else None]
        start = {key: start[key] for key in sorted(names)}
        return search.tune(lambda **x: finished(name, steps, **x)[0], start, names)

    def row(name: str) -> list[str]:
        options, (target, baseline) = best(name), finished(BASELINE, budget, **best(BASELINE))
        run, first = partial(finished, name, **options), budget // RACERS[name][0]
        steps = (
            budget if name == BASELINE else search.cross(lambda n: run(n)[0], target, first, budget)
        )
        if math.isinf(steps):
            return [name, str(options), f"over {budget}", "", "missed"]
        seconds = run(round(steps))[1]
        return [name, str(options), f"{steps:.0f}", f"{seconds:.1f}", f"{baseline / seconds:.2f}"]

    for name in RACERS:  # so that no timed run loads a kernel
        finished(name, 3, 0.001)
    header = ["optimizer", "options", "steps to AdamW's loss", "seconds", "speed-up"]
    return table(header, (partial(row, name) for name in RACERS))


PARTS = {
    "gpt2": partial(costs, model=0),
    "resnet": partial(costs, model=1),
    "compiled": partial(costs, model=0, compiles=True),
    "roots": roots,
    "race": race,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if options.tiny:
        torch.set_num_threads(1)
    sys.exit(PARTS[options.part](options.device, options.tiny))
