"""KFAC against AdamW on a small GPT, with the English of Python's own manual as its data."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
from tqdm import tqdm

from benchmarks import workloads
from benchmarks.contestants import CONTESTANTS
from benchmarks.training import Run

ADAMW_LRS = (0.0035, 0.007, 0.014)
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


def plot(adamw: dict[float, Curve], best_lr: float, kfac: Curve, path: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for lr, curve in adamw.items():
        style = {"color": "tab:blue"} if lr == best_lr else {"color": "0.75", "linewidth": 1}
        axes.plot(*zip(*curve, strict=True), label=f"AdamW, lr={lr}", **style)
    axes.plot(*zip(*kfac, strict=True), label=f"KFAC, lr={best_lr}", color="tab:red", linewidth=2)
    axes.axhline(adamw[best_lr][-1][1], color="tab:blue", linestyle=":", label="AdamW's best loss")
    axes.set(xlabel="seconds of training", ylabel="validation loss", xlim=(0, None))
    axes.set_title("A character-level GPT on Python's manual")
    axes.legend()
    figure.savefig(path, dpi=120)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="AdamW's; KFAC gets half as many")
    parser.add_argument("--plot", type=Path, default="demo.png")
    options = parser.parse_args(arguments)
    workload = manual()

    print("AdamW tries three learning rates. KFAC then takes the best of them, untuned.")
    adamw = {
        lr: follow(Run(workload, CONTESTANTS["adamw"], lr, options.steps), f"AdamW, lr={lr}")
        for lr in ADAMW_LRS
    }
    lr = min(adamw, key=lambda lr: adamw[lr][-1][1])
    kfac = follow(Run(workload, CONTESTANTS["kfac"], lr, options.steps // 2), f"KFAC, lr={lr}")

    seconds, target = adamw[lr][-1]
    print(f"\nAdamW: loss {target:.3f} after {seconds:.1f} s")
    print(f"KFAC:  loss {kfac[-1][1]:.3f} after {kfac[-1][0]:.1f} s")
    passed = next((time for time, loss in kfac if loss <= target), None)
    if passed is None:
        print("KFAC did not reach AdamW's loss.")
    else:
        print(f"KFAC reached AdamW's loss in {passed:.1f} s, {seconds / passed:.2f} times as fast.")
    plot(adamw, lr, kfac, options.plot)
    print(f"The plot is in {options.plot}.")


if __name__ == "__main__":
    main()
