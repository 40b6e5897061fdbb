"""The error that each optimizer reaches on `examples/poisson.py`, in as long as `KFAC` takes."""

import argparse
import math
import runpy
import time
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.race import search
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.training import schedule
from benchmarks.tables import Table

# By its path, as some installed packages take the name "examples".
_EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "poisson.py"))
network, physics_loss, points, relative_error = itemgetter(
    "network", "physics_loss", "points", "relative_error"
)(_EXAMPLE)

WORKLOAD: Any = SimpleNamespace(loss=None, options={})
RACERS = {name: CONTESTANTS[name.lower()] for name in ("KFAC", "AdamW", "Muon", "SOAP")}
RACERS["KFAC, normalized"] = partial(CONTESTANTS["kfac"], update="normalized")
Outcome = tuple[float, float]
"""The relative error, and the processor's seconds."""


def first_order(name: str, steps: int, seed: int, lr: float) -> Outcome:
    """With new points at each step, and no weight decay."""
    torch.manual_seed(seed)
    model, start = network(), time.process_time()
    optimizers = RACERS[name](model, WORKLOAD, lr, weight_decay=0.0).optimizers
    factor = partial(schedule, steps=steps)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, factor) for own in optimizers]
    for _ in range(steps):
        model.zero_grad()
        physics_loss(model, *points()).backward()
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    return _error(model), time.process_time() - start


def lbfgs(dtype: torch.dtype, seconds: float, seed: int, count: int) -> Outcome:
    """On fixed points, as its line search needs. It runs until the time is spent."""
    torch.manual_seed(seed)
    model, start = network().to(dtype), time.process_time()
    fixed = [x.to(dtype) for x in points(count)]
    never = {"tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe", **never)

    def closure() -> torch.Tensor:
        model.zero_grad()
        (loss := physics_loss(model, *fixed)).backward()
        return loss

    while time.process_time() - start < seconds:
        optimizer.step(closure)
    return _error(model.float()), time.process_time() - start


def _error(model: torch.nn.Module) -> float:
    return error if math.isfinite(error := relative_error(model)) else math.inf


def steps_within(seconds: float, run: Callable[[int], Outcome], trial: int) -> int:
    run(2)
    return max(1, round(trial * seconds / run(trial)[1]))


def main(steps: int, seeds: int) -> None:
    def row(name: str, setting: str, length: str, run: Callable[[int], Outcome]) -> None:
        errors, times = zip(*map(run, range(1, seeds + 1)), strict=True)
        spread = f"{median(errors):.1e} ({min(errors):.1e} to {max(errors):.1e})"
        table.add(name, setting, length, f"{median(times):.1f}", spread)

    table = Table(["optimizer", "tuned", "steps", "seconds", "relative error (range)"], "poisson")
    seconds, trial = first_order("KFAC", steps, 0, 0.005)[1], max(1, steps // 5)
    for name in RACERS:
        timed = partial(first_order, name, seed=0, lr=0.005)
        count = steps if name == "KFAC" else steps_within(seconds, timed, trial)
        run = partial(first_order, name, count)
        grid = search.tune(lambda lr, run=run: run(0, lr)[0], 0.005)
        lr = min(grid, key=grid.__getitem__)
        row(name, f"lr {lr:g}", f"{count:,}", partial(run, lr=lr))
    for dtype in torch.float32, torch.float64:
        within = partial(lbfgs, dtype, seconds)
        best = min((within(0, count)[0], count) for count in (256, 512, 1024))[1]
        name = f"L-BFGS, {str(dtype).removeprefix('torch.')}"
        row(name, f"{best} points", "", partial(within, count=best))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.features.poisson", description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="KFAC's")
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    main(**vars(parser.parse_args()))
