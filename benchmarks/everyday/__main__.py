"""Compares the bare line `KFAC(model.parameters(), lr)` with AdamW on the everyday tasks."""

import argparse
import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks.everyday import runs, tasks
from benchmarks.race.bench import SEEDS
from kfacopt import EKFAC, KFAC, DiagGGN

OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "kfac": KFAC,
    "ekfac": EKFAC,
    "diag-ggn": partial(DiagGGN, curvature="empirical"),
}

Losses = dict[str, dict[str, dict[str, list[float]]]]
"""One task's: by optimizer, schedule and rate, the validation loss of each seed."""


def measure(name: str, sources: tasks.Sources, optimizers: Sequence[str], losses: Losses) -> None:
    """Run these optimizers into `losses`. AdamW runs first if it has not, and sets the rates."""
    task = tasks.load(name, sources)
    for optimizer in dict.fromkeys(["adamw"] * ("adamw" not in losses) + list(optimizers)):
        results = {}
        for shape in runs.SCHEDULES:
            if optimizer == "adamw":
                rates = tasks.FIXED_RATES.get(name) or runs.rates(task, shape)
            else:
                rates = list(map(float, losses["adamw"][shape]))
            train = partial(runs.train, task, OPTIMIZERS[optimizer], shape=shape)
            results[shape] = {
                str(lr): [float(f"{train(lr, seed=seed):.5g}") for seed in SEEDS] for lr in rates
            }
        losses[optimizer] = results


def ratios(losses: Losses, optimizer: str, shape: str) -> list[float]:
    """Return the optimizer's median loss over AdamW's, at each rate."""
    ours, adamw = losses[optimizer][shape], losses["adamw"][shape]
    return [median(ours[lr]) / median(adamw[lr]) for lr in adamw]


def table(results: dict[str, Losses], optimizer: str) -> Iterator[str]:
    columns = (f"{shape}: highest `lr` | loss over AdamW's" for shape in runs.SCHEDULES)
    yield f"| task | {' | '.join(columns)} |"
    yield "|---" * 5 + "|"
    every: list[float] = []
    for name, losses in results.items():
        cells = [name + " †" * (tasks.TASKS[name] in tasks.HELD_OUT)]
        for shape in runs.SCHEDULES:
            every += (row := ratios(losses, optimizer, shape))
            highest = max(map(float, losses["adamw"][shape]))
            cells += [f"{highest:g}", ", ".join(f"{ratio:.2f}" for ratio in row)]
        yield f"| {' | '.join(cells)} |"
    below, above = sum(ratio < 1 for ratio in every), sum(ratio > 1.05 for ratio in every)
    yield f"\n{optimizer}: of {len(every)} cells, {below} are below AdamW, {above} over 5% above."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.everyday", description=__doc__)
    parser.add_argument("command", choices=["run", "table"], help="table prints what is stored")
    parser.add_argument("--tasks", nargs="+", choices=tasks.TASKS, default=list(tasks.TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=["kfac"])
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for the language models")
    parser.add_argument("--banking77", type=Path, help="the folder of its train.csv and test.csv")
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    sources, results = tasks.Sources(options.fashion_mnist, options.text, options.banking77), {}
    try:
        for name in options.tasks:
            path = options.results / f"{name}.json"
            results[name] = json.loads(path.read_bytes()) if path.exists() else {}
            if options.command == "run":
                measure(name, sources, options.optimizers, results[name])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(results[name]) + "\n")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for optimizer in (name for name in options.optimizers if name != "adamw"):
        measured = {name: losses for name, losses in results.items() if optimizer in losses}
        print(*table(measured, optimizer), sep="\n")


if __name__ == "__main__":
    main()
