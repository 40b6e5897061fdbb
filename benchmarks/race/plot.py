"""Draws the README's plot from the race's stored results."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import tables

DOCS = Path(__file__).parents[2] / "docs"
PANELS = {
    "From scratch": "gpt subword llama experts lstm cnn augmented autoencoder",
    "Fine-tuning": "lora lora-lm finetune finetune-16 resnet",
}
SERIES = {"KFAC": ("tab:red", "o"), "Muon": ("tab:green", "s"), "SOAP": ("tab:gray", "^")}
TICKS = 0.5, 1, 2, 4, 8, 16

Speedups = dict[tuple[str, str], tuple[float, ...]]


def read() -> Speedups:
    """Returns the median, least and greatest speed-up of each contestant that did not miss."""
    header, *rows = tables.read("race")
    column = header.index("speed-up (range)")
    found = {(row[0], row[1]): re.fullmatch(r"(.+) \((.+) to (.+)\)", row[column]) for row in rows}
    return {key: tuple(map(float, match.groups())) for key, match in found.items() if match}


def of(speedups: Speedups, workload: str, label: str) -> tuple[float, ...] | None:
    """Where it has no `lr` of its own, an optimizer has AdamW's."""
    name = label.lower()
    return speedups.get((workload, name)) or speedups.get((workload, f"{name}-untuned"))


def draw(speedups: Speedups, path: Path) -> None:
    panels = {title: names.split() for title, names in PANELS.items()}
    widths = list(map(len, panels.values()))
    figure, pair = plt.subplots(
        1, 2, figsize=(10, 3.6), sharey=True, width_ratios=widths, layout="constrained"
    )
    for axes, (title, workloads) in zip(pair, panels.items(), strict=True):
        axes.axhline(1, color="tab:blue", label="AdamW")
        for index, (label, (color, marker)) in enumerate(SERIES.items()):
            found = {x: of(speedups, name, label) for x, name in enumerate(workloads)}
            if points := [(x + 0.15 * index, *gains) for x, gains in found.items() if gains]:
                places, medians, lows, highs = zip(*points, strict=True)
                axes.vlines(places, lows, highs, color=color)
                axes.plot(places, medians, marker, color=color, label=label)
        axes.set(title=title, yscale="log", xlim=(-0.5, len(workloads) - 0.5))
        axes.set_xticks(range(len(workloads)), workloads, rotation=20)
        axes.set_yticks(TICKS, [f"{tick:g}" for tick in TICKS])
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    pair[0].set_ylabel("times sooner to AdamW's loss")
    pair[0].legend(loc="upper left", ncols=4)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.race.plot", description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "speed.png")
    draw(read(), parser.parse_args().out)
