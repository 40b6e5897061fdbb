"""Trains one everyday task, and finds the rates to compare at."""

import math
from collections.abc import Callable
from statistics import mean

import torch
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.everyday.tasks import Task
from benchmarks.race.training import schedule

SCHEDULES = {"constant": lambda step, steps: 1.0, "scheduled": schedule}
GRID = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3


def train(task: Task, kind: Callable[..., Optimizer], lr: float, shape: str, seed: int) -> float:
    """Return the validation loss after training with `kind(parameters, lr)`, or infinity."""
    torch.manual_seed(seed)
    model = task.model().train()
    parts = list(model.children()) if len(task.losses) > 1 else [model]
    optimizers = [kind(part.parameters(), lr, **task.options) for part in parts]
    schedulers = [LambdaLR(x, lambda step: SCHEDULES[shape](step, task.steps)) for x in optimizers]
    validations = []
    for left in reversed(range(task.steps)):
        for loss, scheduler in zip(task.losses, schedulers, strict=True):
            scheduler.optimizer.zero_grad()
            loss(model).backward()
            scheduler.optimizer.step()
            scheduler.step()
        if left in range(0, 5 * task.validations, 5):
            with torch.no_grad():
                validations.append(task.validate(model.eval()).item())
            model.train()
    result = mean(validations)
    return result if math.isfinite(result) else math.inf


def rates(task: Task, shape: str) -> list[float]:
    """Return a hundredth of AdamW's best rate on seed 0, a tenth of it, and that rate."""
    best = min(GRID, key=lambda lr: train(task, AdamW, lr, shape, seed=0))
    return [float(f"{best / divisor:.0e}") for divisor in (100, 10, 1)]
