"""The benchmarks store their rows, and the manual and the README show what is stored."""

import re
from collections import defaultdict
from statistics import mean

import pytest
import torch

from benchmarks import tables
from benchmarks.__main__ import WORKLOADS
from benchmarks.race import plot

pytestmark = pytest.mark.float32


def shown(header):
    """Returns the rows of all the manual's tables that have this header."""
    rows = []
    for page in plot.DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8").replace("`", "")
        for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
            lines = [[x.strip() for x in line[1:-1].split("|")] for line in table.splitlines()]
            rows += lines[2:] if lines[0] == list(header) else []
    return rows


def test_the_manuals_tables_have_the_stored_rows():
    stored = defaultdict(list)
    for name in {path.stem for path in tables.FOLDER.glob("*.csv")} - {"private_finetune"}:
        header, *rows = (row[:-1] for row in tables.read(name))
        stored[tuple(header)] += rows
    assert stored
    for header, rows in stored.items():
        assert sorted(shown(header)) == sorted(rows)


def test_the_manual_sums_up_the_stored_private_finetunes():
    runs = []
    header = "--trainers", "lr", "Three seeds, %", "Mean", "Other rates, first seed"
    for label, lr, seeds, average, others in shown(header):
        name, accuracies = re.match(r"[\w-]+", label)[0], seeds.split(", ")
        assert average.strip("*") == f"{mean(map(float, accuracies)):.1f}"
        runs += [["3", name, lr, str(seed), x] for seed, x in enumerate(accuracies)]
        runs += [["3", name, rate, "0", x] for x, rate in re.findall(r"(\S+) at ([\d.]+)", others)]
    assert sorted(runs) == sorted(row[:5] for row in tables.read("private_finetune")[1:])


def test_a_run_replaces_only_the_rows_that_it_measures(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    (tmp_path / "steps.csv").write_text("model,name,steps,source\ngpt,a,1,old\ngpt,b,2,old\n")
    tables.Table(["model", "name", "steps"], "steps", keys=2).add("gpt", "a", "1,200")
    _, (*replaced, source), kept = tables.read("steps")
    assert (replaced, kept) == (["gpt", "a", "1,200"], ["gpt", "b", "2", "old"])
    assert torch.__version__ in source
    tables.Table(["model", "loss"], "steps").add("cnn", "0.5")
    assert [row[:-1] for row in tables.read("steps")] == [["model", "loss"], ["cnn", "0.5"]]


def test_the_readmes_plot_can_be_drawn_from_the_races_table(tmp_path):
    gains = plot.read()
    assert list(gains) == list(WORKLOADS)
    assert all(by_name["adamw"] == (1, 1) for by_name in gains.values())
    plot.draw(gains, tmp_path / "speed.png")
    assert (tmp_path / "speed.png").stat().st_size > 10_000
