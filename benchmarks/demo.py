"""KFAC against AdamW and a tuned Muon on a small GPT, trained on Python's own manual."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
from tqdm import tqdm

from benchmarks.race import contestants, workloads
from benchmarks.race.training import Run

ADAMW_LRS = (0.0035, 0.007, 0.014)
MUON_LRS = (0.014, 0.028, 0.057)
OPTIMIZERS = {
    "AdamW": contestants.adamw,
    # These are about what tuning finds for Muon on the race's decoders.
    "Muon": partial(contestants.muon, momentum=0.8, embedding_rate=4, head_rate=0.25),
    "KFAC": contestants.kfac,
}
SHARE = 0.4
"""Of AdamW's steps: a little more than the others need, as a loss settles only at a run's end."""
COLORS = {"AdamW": "tab:blue", "Muon": "tab:green", "KFAC": "tab:red"}
POINTS = 20

Curve = list[tuple[float, float]]
"""Seconds of training, and the validation loss by then."""


def manual() -> workloads.Workload:
    """Topics repeat each other, so each paragraph is kept once. Every fortieth one validates."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    held_out = "\n\n".join(paragraphs[::40])
    del paragraphs[::40]
    train = "\n\n".join(paragraphs)
    return workloads.gpt(train + held_out, train_characters=len(train))


def follow(run: Run, label: str) -> Curve:
    curve = []
    with tqdm(total=run.steps, desc=f"{label:<18}", unit="step") as bar:
        for point in range(1, POINTS + 1):
            steps = run.steps * point // POINTS - bar.n
            run.train(steps)
            curve.append((run.seconds, run.validate()))
            bar.set_postfix(loss=f"{curve[-1][1]:.3f}", refresh=False)
            bar.update(steps)
    return curve


def best_run(
    workload: workloads.Workload, name: str, lrs: Sequence[float], steps: int
) -> tuple[float, Curve]:
    """The learning rate that ends lowest, and its curve."""
    contestant = OPTIMIZERS[name]
    curves = {lr: follow(Run(workload, contestant, lr, steps), f"{name}, lr={lr}") for lr in lrs}
    return min(curves.items(), key=lambda item: item[1][-1][1])


def plot(runs: dict[str, tuple[float, Curve]], target: float, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, (lr, curve) in runs.items():
        axes.plot(*zip(*curve, strict=True), label=f"{name}, lr={lr}", color=COLORS[name])
    axes.axhline(target, color=COLORS["AdamW"], linestyle=":", label="AdamW's last loss")
    axes.set(xlabel="seconds of training", ylabel="validation loss", xlim=(0, None))
    axes.set_title("A character-level GPT on Python's manual")
    axes.legend()
    figure.savefig(path, dpi=120)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800, help="AdamW's; the others get fewer")
    parser.add_argument("--plot", type=Path, default="demo.png")
    options = parser.parse_args(arguments)
    workload = manual()

    print("AdamW and Muon try three learning rates each. KFAC takes AdamW's best, untuned.")
    runs = {"AdamW": best_run(workload, "AdamW", ADAMW_LRS, options.steps)}
    adamws_lr, (*_, (seconds, target)) = runs["AdamW"]
    for name, lrs in ("Muon", MUON_LRS), ("KFAC", [adamws_lr]):
        runs[name] = best_run(workload, name, lrs, math.ceil(SHARE * options.steps))

    print(f"\nAdamW's loss is {target:.3f}, after {seconds:.1f} s.")
    for name in "Muon", "KFAC":
        curve = runs[name][1]
        passed = next((time for time, loss in curve if loss <= target), None)
        outcome = "did not reach it"
        if passed is not None:
            outcome = f"reached it in {passed:.1f} s, {seconds / passed:.2f} times as fast"
        print(f"{name} {outcome}, and ended at {curve[-1][1]:.3f} after {curve[-1][0]:.1f} s.")
    plot(runs, target, options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
