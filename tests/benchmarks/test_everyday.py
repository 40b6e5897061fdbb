"""The benchmark of everyday use: its tasks train, and the manual shows what it stored."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.everyday import __main__ as command_line
from benchmarks.everyday import runs, tasks
from kfacopt import KFAC

pytestmark = pytest.mark.float32

ROOT = Path(__file__).parents[2]
SYNTHETIC = "prices", "value", "gan", "graph", "recommender", "forecaster"


@pytest.mark.parametrize("name", SYNTHETIC)
def test_a_short_run_lowers_the_loss(name):
    task = replace(tasks.load(name, None), steps=100, validations=1)
    untrained, trained = (runs.train(task, KFAC, lr, "scheduled", seed=0) for lr in (0, 0.01))
    assert trained < untrained < math.inf


def test_the_rates_end_at_adamws_best():
    """A step of Adam is `lr` long, so ten of them cover a distance of 0.1 best at 0.01."""

    def loss(model):
        return (model[0] - 0.1).abs().sum()

    task = tasks.Task(lambda: torch.nn.ParameterList([torch.zeros(1)]), [loss], loss, 10, 1)
    assert runs.rates(task, "constant") == [1e-4, 1e-3, 1e-2]


def test_the_command_stores_its_runs_and_prints_their_ratios(tmp_path, monkeypatch, capsys):
    short = replace(tasks.load("friedman", None), steps=3, validations=1)
    monkeypatch.setattr(tasks, "load", lambda name, sources: short)
    command_line.main(["run", "--tasks", "friedman", "--results", str(tmp_path)])
    stored = json.loads((tmp_path / "friedman.json").read_text())
    ours, theirs = (next(iter(stored[name]["constant"].values())) for name in ("kfac", "adamw"))
    assert f"| {sorted(ours)[1] / sorted(theirs)[1]:.2f}, " in capsys.readouterr().out


def test_the_manual_shows_the_stored_results(capsys):
    command_line.main(["table"])
    table = capsys.readouterr().out.split("\n\n")[0]
    assert table.count("\n") == len(tasks.TASKS) + 1
    assert table in (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
