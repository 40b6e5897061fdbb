"""The timed parts of `benchmarks.gpu`. Each prints a table, a row at a time."""

import argparse
import gc
import math
import sys
import sysconfig
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import pairwise, product
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.costs import large
from benchmarks.costs.large import ROUND, Case
from benchmarks.race import search, workloads
from benchmarks.race.contestants import BASELINE, CONTESTANTS
from benchmarks.race.training import Run, clock
from benchmarks.tables import Table
from kfacopt.estimation.decomposition import by_products

Rows = Iterator[Callable[[], list[str]]]
"""Each row is worked out when it is called, so that it can fail alone."""

RACERS = [BASELINE, "muon", "kfac"]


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
    optimizers = large.optimizers_for(name, model, **{"loss": None} if name == "kfac" else {})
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


def costs(device: torch.device, is_tiny: bool, compiles: bool) -> int:
    """The last round is settled. Its steps are of two kinds, each given by its three phases."""
    cases = list((large.TINY if is_tiny else large.CASES).items())
    baselines: dict[str, tuple[float, float]] = {}

    def row(label: str, case: Case, name: str) -> list[str]:
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        rounds = 1 if is_tiny else 4 if name == "kfac" else 2
        times = phase_times(case, name, device, compiles, rounds * ROUND)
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
    pairs = product(cases[:1] if is_tiny and compiles else cases, [BASELINE, "kfac", "muon"])
    return table(header, (partial(row, *case, name) for case, name in pairs))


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
    """A GPT learns the next byte of Python's standard library. Each has the best of three rates."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    train, held = (
        torch.frombuffer(
            bytearray(b"".join(f.read_bytes() for f in part)), dtype=torch.uint8
        ).long()
        for part in ([f for i, f in enumerate(files) if i % 20], files[::20])
    )
    width, depth, size, budget, length = (8, 1, 4, 4, 999) if is_tiny else (384, 4, 256, 240, None)
    gpt = partial(models.GPT, 256, workloads.CONTEXT, width, depth)
    texts = train[:length], held[: length or 200_000]
    workload = workloads.next_token("stdlib", lambda: InBfloat16(gpt()), *texts, size, budget)

    @cache
    def finished(name: str, lr: float, steps: int) -> tuple[float, float]:
        run = Run(workload, CONTESTANTS[name], lr, steps, device=str(device))
        return run.finish(), run.seconds

    def best(name: str, steps: int) -> float:
        return min((0.001, 0.003, 0.01), key=lambda lr: finished(name, lr, steps)[0])

    def row(name: str) -> list[str]:
        target, baseline = finished(BASELINE, best(BASELINE, budget), budget)
        first = budget if name == BASELINE else budget // 2
        lr = best(name, first)
        steps = search.cross(lambda n: finished(name, lr, n)[0], target, first, budget)
        if math.isinf(steps):
            return [name, f"{lr:g}", f"over {budget}", "", "missed"]
        seconds = finished(name, lr, round(steps))[1]
        return [name, f"{lr:g}", f"{steps:.0f}", f"{seconds:.1f}", f"{baseline / seconds:.2f}"]

    for name in RACERS:  # so that no timed run loads a kernel
        finished(name, 0.001, 3)
    header = ["optimizer", "lr", "steps to AdamW's loss", "seconds", "speed-up"]
    return table(header, (partial(row, name) for name in RACERS))


PARTS = {
    "eager": partial(costs, compiles=False),
    "compiled": partial(costs, compiles=True),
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
