"""The manual and the README show the benchmarks' results."""

import re

import pytest

from benchmarks.race import plot

pytestmark = pytest.mark.float32


def test_the_readme_and_its_plot_show_the_races_tables(tmp_path):
    speedups = plot.read(plot.DOCS / "benchmarks.md")
    scratch, tuning = (names.split() for names in plot.PANELS.values())
    raced = [[plot.of(speedups, name, x)[0] for x in ("KFAC", "Muon")] for name in scratch]
    for row, name in zip(raced, tuning, strict=False):
        row.append(plot.of(speedups, name, "KFAC")[0])
    lines = (plot.DOCS.parent / "README.md").read_text(encoding="utf-8").splitlines()
    shown = [list(map(float, re.findall(r"\| (\d+\.\d+) ", line))) for line in lines]
    assert [row for row in shown if row] == raced
    plot.draw(speedups, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").stat().st_size > 10_000
