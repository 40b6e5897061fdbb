"""Trains a small classifier long past a perfect fit, and prints its accuracy and largest logit."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import AdamW, Optimizer

from benchmarks.tables import Table
from kfacopt import KFAC

SAMPLES, TEST_SAMPLES, SEEDS = 256, 4000, 3

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": AdamW,  # the race's β₂ of 0.95 would let its logits run to thousands
    "kfac": partial(KFAC, loss="cross_entropy"),
    "kfac-empirical": KFAC,
}


def train(name: str, lr: float, steps: int, seed: int) -> tuple[float, float]:
    """An MLP 8-64-64-3 learns a random linear rule from one batch, at a constant `lr`."""
    torch.manual_seed(seed)
    x = torch.randn(SAMPLES + TEST_SAMPLES, 8)
    y = (x @ torch.randn(8, 3)).argmax(1)
    model = nn.Sequential(
        nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
    )
    optimizer = OPTIMIZERS[name](model.parameters(), lr)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:SAMPLES]), y[:SAMPLES]).backward()
        optimizer.step()
    logits = model(x[SAMPLES:])
    return 100 * (logits.argmax(1) == y[SAMPLES:]).double().mean().item(), logits.abs().max().item()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, nargs="+", default=[0.003, 0.01, 0.03])
    parser.add_argument("--steps", type=int, default=3000)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    table = Table(["test accuracy, % / largest logit", *OPTIMIZERS])
    for lr in options.lr:
        runs = ([train(n, lr, options.steps, seed) for seed in range(SEEDS)] for n in OPTIMIZERS)
        cells = ("{:.1f} / {:.0f}".format(*map(median, zip(*own, strict=True))) for own in runs)
        table.add(f"lr {lr:g}", *cells)


if __name__ == "__main__":
    main()
