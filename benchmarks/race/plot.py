"""Draws the README's plot from the race's stored results."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import tables

DOCS = Path(__file__).parents[2] / "docs"
SERIES = {
    "kfac": ("KFAC, untuned, at AdamW's lr", "tab:red", "o"),
    "muon-tuned": ("Muon, fully tuned", "tab:green", "s"),
    "adamw-tuned": ("AdamW, fully tuned", "tab:blue", "^"),
}
PANELS = "times fewer steps", "times less time, on one CPU thread"
TICKS = 0.25, 0.5, 1, 2, 4, 8

Gains = dict[str, dict[str, tuple[float, float]]]
"""By workload and contestant, the gain over AdamW as usually written: in steps, and in time."""


def read() -> Gains:
    header, *lines = tables.read("race")
    rows = [dict(zip(header, line, strict=True)) for line in lines]
    steps = {(x["workload"], x["optimizer"]): float(x["steps (range)"].split()[0]) for x in rows}
    gains: Gains = {}
    for row, (workload, name) in zip(rows, steps, strict=True):
        fewer = steps[workload, "adamw"] / steps[workload, name]
        gains.setdefault(workload, {})[name] = fewer, float(row["speed-up"])
    return gains


def draw(gains: Gains, path: Path) -> None:
    figure, pair = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    for panel, axes in enumerate(pair):
        axes.axvline(1, color="tab:gray", label="AdamW, only lr tuned")
        for offset, (name, (label, color, marker)) in enumerate(SERIES.items(), -1):
            values = [by_name[name][panel] for by_name in gains.values()]
            places = [place + 0.15 * offset for place in range(len(gains))]
            axes.plot(values, places, marker, color=color, label=label)
        axes.set(xscale="log", xlabel=PANELS[panel], ylim=(len(gains) - 0.5, -0.5))
        axes.set_xticks(TICKS, [f"{tick:g}" for tick in TICKS])
        axes.set_yticks(range(len(gains)), list(gains))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(*pair[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.race.plot", description=__doc__)
    parser.add_argument("--out", type=Path, default=DOCS / "speed.png")
    draw(read(), parser.parse_args().out)
