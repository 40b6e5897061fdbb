"""The command line: `python -m benchmarks {tune,compare,search,race}`."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks import data
from benchmarks.race import pretrained, workloads
from benchmarks.race.bench import Bench
from benchmarks.race.contestants import CONTESTANTS, RACE
from benchmarks.race.workloads import Workload
from benchmarks.tables import Table

HEADERS = {
    "tune": ["steps", "best lr", "loss"],
    "compare": ["loss after AdamW's steps, by seed"],
    "search": ["steps to AdamW's loss, by seed"],
    "race": [
        "lr",
        "steps",
        "seconds",
        "speed-up (range)",
        "step cost",
        "slowest step",
        "memory",
        "state",
    ],
}
MAIN = {
    "gpt": (workloads.gpt, "text"),
    "subword": (workloads.subword, "text"),
    "llama": (workloads.llama, "text"),
    "cnn": (workloads.cnn, "fashion_mnist"),
    "augmented": (workloads.augmented, "fashion_mnist"),
    "autoencoder": (workloads.autoencoder, "fashion_mnist"),
}
WORKLOADS = MAIN | {
    "experts": (workloads.experts, "text"),
    "lstm": (workloads.lstm, "text"),
    **{f"width-{x}": (partial(workloads.of_width, x), "text") for x in (64, 128, 256)},
    "lora": (pretrained.lora, "banking77"),
    "lora-lm": (pretrained.lora_lm, "text"),
    "finetune": (pretrained.finetune, "banking77"),
    "finetune-16": (pretrained.finetune_16, "banking77"),
    "resnet": (pretrained.resnet, "fashion_mnist"),
    "factorization": (workloads.factorization, None),
}
"""What makes each, and the option that gives its data."""


def load(name: str, options: argparse.Namespace) -> Workload:
    make, option = WORKLOADS[name]
    if option is None:
        return make()
    if (path := getattr(options, option)) is None:
        raise ValueError(f"The {name} workload needs --{option}, the path of its data.")
    return make(data.read_text(path) if option == "text" else path)


def report(options: argparse.Namespace) -> None:
    benches = [Bench(load(n, options), options.tuned, options.device) for n in options.workloads]
    extra = (options.steps, options.lr) if options.command == "tune" else ()
    header = ["workload", "optimizer", *HEADERS[options.command]]
    table = Table(header, "race" if options.command == "race" else None, keys=2)
    for bench in benches:
        for row in getattr(bench, options.command)(options.contestants, *extra):
            table.add(bench.workload.name, *row)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="See docs/benchmarks.md.")
    parser.add_argument("command", choices=HEADERS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=MAIN)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=RACE)
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare, for the language models")
    parser.add_argument("--banking77", type=Path, help="the folder of its train.csv and test.csv")
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--tuned", type=Path, default=Path(__file__).parent / "race" / "tuned")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, help="for tune: the run length of all but AdamW")
    parser.add_argument(
        "--lr", type=float, help="for tune: the grid's centre, if not the last best"
    )
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    try:
        report(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
