"""The command line: `python -m benchmarks {tune,search,race}`."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.race import pretrained, workloads
from benchmarks.race.bench import Bench
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.workloads import Workload
from benchmarks.tables import Table

HEADERS = {
    "tune": ["steps", "options"],
    "search": ["steps to AdamW's loss, by seed"],
    "race": ["steps (range)", "step cost", "speed-up", "memory"],
}


def _decoder(name: str, width: int, tokens: int, budget: int) -> tuple[partial[Workload], None]:
    return partial(workloads.source_code, name, width, tokens, budget), None


_BATCH_STEPS = {1024: 800, 8192: 240, 32768: 120}

WORKLOADS = {
    **{f"width-{x}": _decoder(f"width-{x}", x, 1024, 200) for x in (128, 256, 512)},
    **{f"batch-{x}": _decoder(f"batch-{x}", 64, x, steps) for x, steps in _BATCH_STEPS.items()},
    "autoencoder": (workloads.autoencoder, "fashion_mnist"),
    "cnn": (workloads.cnn, "fashion_mnist"),
    "lora": (pretrained.lora, "banking77"),
    "finetune": (pretrained.finetune, "banking77"),
}
"""What makes each, and the option that gives its data."""


def load(name: str, options: argparse.Namespace) -> Workload:
    make, option = WORKLOADS[name]
    if option is None:
        return make()
    if (path := getattr(options, option)) is None:
        raise ValueError(f"The {name} workload needs --{option}, the path of its data.")
    return make(path)


def report(options: argparse.Namespace) -> None:
    benches = [Bench(load(n, options), options.tuned, options.device) for n in options.workloads]
    extra = [options.steps] * (options.command == "tune")
    header = ["workload", "optimizer", *HEADERS[options.command]]
    table = Table(header, "race" if options.command == "race" else None, keys=2)
    for bench in benches:
        for row in getattr(bench, options.command)(options.contestants, *extra):
            table.add(bench.workload.name, *row)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    parser.add_argument("command", choices=HEADERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=[*CONTESTANTS])
    parser.add_argument("--banking77", type=Path, help="the folder of its train.csv and test.csv")
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--tuned", type=Path, default=Path(__file__).parent / "race" / "tuned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, help="for tune: the run length of all but AdamW")
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    try:
        report(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
