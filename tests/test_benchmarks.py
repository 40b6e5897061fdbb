"""The benchmark's searches against closed forms, and its commands on tiny inputs."""

import gzip
import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import __main__ as command_line
from benchmarks import data, demo, privacy, rounds, search, stats, workloads
from benchmarks.training import Result

pytestmark = pytest.mark.float32


@pytest.mark.parametrize("best", [0.00031, 0.01, 0.16])
def test_the_grid_grows_until_its_best_point_is_inside(best):
    losses = search.tune(lambda lr: math.log(lr / best) ** 2, centre=0.01)
    assert min(losses) < min(losses, key=losses.get) == best < max(losses)


@pytest.mark.parametrize("guess", [50, 900])
def test_the_crossing_is_interpolated_between_complete_runs(guess):
    def run(steps):
        return Result(steps, seconds=2 * steps, loss=1000 - steps)

    crossing = search.cross(run, 667, guess, longest=1000)
    assert (crossing.steps, crossing.seconds) == pytest.approx((333, 666))
    assert search.cross(run, -1, guess, longest=1000).seconds == math.inf


def test_tune_then_race(stripes, tmp_path, monkeypatch, capsys):
    small = replace(workloads.cnn(stripes), budget=6, batch_size=8)
    small = replace(small, validation=tuple(x[:16] for x in small.validation))
    monkeypatch.setattr(workloads, "cnn", lambda folder: small)
    options = ["--workloads", "cnn", "--contestants", "adamw", "kfac", "--tuned", str(tmp_path)]
    command_line.main(["tune", *options])
    assert list(json.loads((tmp_path / "cnn.json").read_text())) == ["adamw", "kfac"]
    command_line.main(["race", "--seeds", "1", *options])
    *_, baseline, rival = capsys.readouterr().out.splitlines()
    assert baseline.endswith("| 1.00 (1.00 to 1.00) | 1.00 | 1.00 |")
    assert rival.startswith("| cnn | kfac |")


def test_the_demo(tmp_path, capsys):
    demo.main(["--steps", "4", "--plot", str(tmp_path / "demo.png")])
    assert "AdamW's loss" in capsys.readouterr().out
    assert (tmp_path / "demo.png").stat().st_size > 10_000


LABELS = b"\0\0\x08\x01\0\0\0\x05abcde"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LABELS[:-2], "has 3 bytes of data"),
        (LABELS[:6], "is not an IDX file"),
        (gzip.compress(LABELS, mtime=0)[:-9], "is damaged"),
    ],
    ids=["data", "header", "gzip"],
)
def test_a_truncated_idx_file_is_refused(content, message, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.read_idx(tmp_path, "labels")


TINY = rounds.Case(
    partial(rounds.GPTWithBatchedPositions, 9, 5, 8, 1),
    lambda: (torch.randint(9, (6, 5)), torch.randint(9, (6, 5))),
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("peer", ["Opacus, hooks", "Opacus, ghost", "vmap"])
def test_the_private_contestants_take_the_same_step(peer, monkeypatch):
    def moved(name):
        def task(model, x, y):
            before = torch.nn.utils.parameters_to_vector(model.parameters())
            privacy.TASKS[name](model, x, y)()
            return (torch.nn.utils.parameters_to_vector(model.parameters()) - before) / privacy.LR

        return TINY.start(task, torch.get_default_device())

    monkeypatch.setattr(privacy, "NOISE", 0.0)
    torch.testing.assert_close(moved(peer), moved("kfacopt"), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_contestants_find_the_same_norms():
    device = torch.get_default_device()
    ours, peer = (TINY.start(stats.TASKS[f"norms: {x}"], device)() for x in ("kfacopt", "vmap"))
    torch.testing.assert_close(6 * ours, peer)
