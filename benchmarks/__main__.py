"""The command line: `python -m benchmarks {tune,race,transfer}`."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import data, search, workloads
from benchmarks.contestants import BASELINE, CONTESTANTS
from benchmarks.memory import peak_bytes
from benchmarks.training import Result, Run
from benchmarks.workloads import Workload


class Bench:
    """One workload, and the file that holds each contestant's grid of learning rates on it."""

    def __init__(self, workload: Workload, options: argparse.Namespace) -> None:
        self.workload, self.options = workload, options
        self.path = options.tuned / f"{workload.name}.json"
        self.tuned = json.loads(self.path.read_text()) if self.path.exists() else {}

    def best_lr(self, name: str) -> float:
        if name not in self.tuned:
            raise ValueError(f"{self.path} has no grid for {name}. Run the tune command first.")
        losses = self.tuned[name]["losses"]
        return float(min(losses, key=losses.get))

    def start(self, name: str, lr: float, steps: int, seed: int = 0) -> Run:
        return Run(self.workload, CONTESTANTS[name], lr, steps, seed, self.options.device)

    def run(self, name: str, lr: float, steps: int, seed: int = 0) -> Result:
        result = self.start(name, lr, steps, seed).finish()
        print(
            self.workload.name,
            name,
            f"lr={lr:.3g} seed={seed}",
            result,
            file=sys.stderr,
            flush=True,
        )
        return result

    def tune(self, names: Sequence[str]) -> list[list[str]]:
        """Find each contestant's best learning rate, and save it."""
        for name in names:
            short = self.options.steps or self.tuned.get(name, {}).get("steps")
            steps = self.workload.budget if name == BASELINE else short or self.workload.budget // 2
            centre = self.options.lr or (self.best_lr(BASELINE) if BASELINE in self.tuned else 0.01)
            losses = search.tune(lambda lr, n=name, s=steps: self.run(n, lr, s).loss, centre)
            self.tuned[name] = {
                "steps": steps,
                "losses": {lr: round(x, 4) for lr, x in losses.items()},
            }
            self.path.write_text(json.dumps(self.tuned, indent=2) + "\n")
        return [[name, str(self.tuned[name]["steps"]), f"{self.best_lr(name):g}"] for name in names]

    def race(self, names: Sequence[str]) -> list[list[str]]:
        """Time each contestant to the loss that AdamW reaches with the same seed."""
        budget, rivals = self.workload.budget, [name for name in names if name != BASELINE]
        lrs = {name: self.best_lr(name) for name in [BASELINE, *rivals]}
        # This also warms up every code path before anything is timed.
        device = torch.device(self.options.device)
        # The first three steps all collect and decompose.
        memory = {
            name: peak_bytes(lambda n=name: self.start(n, lrs[n], budget).train(3), device)
            for name in lrs
        }
        found: dict[str, list[search.Crossing]] = {name: [] for name in lrs}
        for seed in range(self.options.seeds):
            target = self.run(BASELINE, lrs[BASELINE], budget, seed)
            found[BASELINE].append(search.Crossing(budget, target.seconds, [target]))
            for name in rivals:
                guess = found[name][-1].runs[-1].steps if seed else self.tuned[name]["steps"]
                run = partial(self.run, name, lrs[name], seed=seed)
                found[name].append(search.cross(run, target.loss, guess, int(1.2 * budget)))

        def step_time(name: str) -> float:
            return median(run.seconds / run.steps for one in found[name] for run in one.runs)

        rows = []
        for name, lr in lrs.items():
            gains = [
                base.seconds / one.seconds
                for base, one in zip(found[BASELINE], found[name], strict=True)
            ]
            steps, seconds = (
                median(getattr(one, key) for one in found[name]) for key in ("steps", "seconds")
            )
            reached = math.isfinite(steps)
            rows.append([
                name,
                f"{lr:g}",
                f"{steps:,.0f}" if reached else f"over {int(1.2 * budget):,}",
                f"{seconds:.1f}" if reached else "missed",
                f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
                f"{step_time(name) / step_time(BASELINE):.2f}",
                f"{memory[name] / memory[BASELINE]:.2f}",
            ])  # fmt: skip
        return rows

    def transfer(self, names: Sequence[str]) -> list[list[str]]:
        """The loss after AdamW's budget of steps, at AdamW's best learning rate and at a third."""
        lr, budget = self.best_lr(BASELINE), self.workload.budget
        return [[n, *(f"{self.run(n, x, budget).loss:.4g}" for x in (lr, lr / 3))] for n in names]


HEADERS = {
    "tune": ["steps", "best lr"],
    "race": ["lr", "steps", "seconds", "speed-up (range)", "step cost", "peak memory"],
    "transfer": ["loss at AdamW's lr", "at a third of it"],
}


def load(name: str, options: argparse.Namespace) -> Workload:
    if name != "gpt":
        return getattr(workloads, name)(options.fashion_mnist)
    if options.text is None:
        raise ValueError("The gpt workload needs --text, the path of Tiny Shakespeare.")
    return workloads.gpt(data.read_text(options.text))


def main(arguments: Sequence[str] | None = None) -> None:
    names = ["gpt", "cnn", "autoencoder"]
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    parser.add_argument("command", choices=HEADERS)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for gpt")
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--tuned", type=Path, default=Path(__file__).parent / "tuned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3, help="for race")
    parser.add_argument("--steps", type=int, help="for tune: the run length of all but AdamW")
    parser.add_argument("--lr", type=float, help="for tune: the grid's centre, if not AdamW's best")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    try:
        benches = [Bench(load(name, options), options) for name in options.workloads]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    header = ["workload", "optimizer", *HEADERS[options.command]]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for bench in benches:
        for row in getattr(bench, options.command)(options.contestants):
            print("|", " | ".join([bench.workload.name, *row]), "|", flush=True)


if __name__ == "__main__":
    main()
