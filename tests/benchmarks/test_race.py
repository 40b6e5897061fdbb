"""The race's searches against closed forms, and its commands and contestants on tiny inputs."""

import math
import random
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command_line
from benchmarks import demo, models, tables
from benchmarks.race import records, search, workloads
from benchmarks.race.bench import Bench
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.training import Run

pytestmark = pytest.mark.float32


@pytest.mark.parametrize("best", [0.00031, 0.01, 0.16])
def test_tuning_climbs_each_ladder_and_returns_to_the_rate(best):
    def loss(lr, momentum):
        # The best rate depends on the momentum, and the first rates diverge.
        shifted = best * (1 if momentum == 0.65 else 2)
        return math.inf if lr > 0.2 else math.log(lr / shifted) ** 2 + 999 * (momentum - 0.65) ** 2

    found = search.tune(loss, {"lr": 0.45, "momentum": 0.9}, ["lr", "momentum", "lr"])
    assert found == {"lr": best, "momentum": 0.65}


@pytest.mark.parametrize("first", [1, 50, 333, 900])
def test_the_crossing_is_interpolated_between_complete_runs(first):
    assert search.cross(lambda steps: 1000 - steps, 666.5, first, 1000) == pytest.approx(333.5)
    assert search.cross(lambda steps: 1000 - steps, -1, first, 1000) == math.inf
    # A curve is followed closely, as the last two runs are near each other.
    assert search.cross(lambda steps: 1 / steps, 1 / 333, first, 1000) == pytest.approx(333, 0.013)


def test_a_search_ends_on_noisy_or_diverging_runs():
    for seed in range(200):
        draw, seen = random.Random(seed), {}

        def loss_after(steps, draw=draw, seen=seen):
            assert steps not in seen
            seen[steps] = math.inf if draw.random() < 0.1 else 100 / steps * draw.uniform(0.5, 2)
            return seen[steps]

        found = search.cross(loss_after, 1.0, draw.randint(1, 400), 400)
        hits = [steps for steps, loss in seen.items() if loss <= 1]
        assert min(hits) / 1.25 - 1 <= found <= min(hits) if hits else found == math.inf


def test_tune_then_search_then_race(stripes, tmp_path, monkeypatch, capsys):
    small = replace(workloads.cnn(stripes), budget=6, batch_size=8)
    small = replace(small, validation=tuple(x[:16] for x in small.validation))
    monkeypatch.setitem(command_line.WORKLOADS, "cnn", (lambda: small, None))
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    options = ["--workloads", "cnn", "--contestants", "adamw", "kfac"]
    options += ["--tuned", str(tmp_path)]
    command_line.main(["tune", *options])
    assert list(records.read(tmp_path / "cnn.json")) == ["adamw", "kfac"]
    with pytest.raises(SystemExit):
        command_line.main(["race", *options])
    assert "Run `search` first" in capsys.readouterr().err
    command_line.main(["search", *options])
    command_line.main(["race", *options])
    *_, baseline, rival = capsys.readouterr().out.splitlines()
    assert "| 6 | 1.00 | 1.00 | 1.00 |" in baseline
    assert rival.startswith("| cnn | kfac |")
    assert [f"| {' | '.join(row[:-1])} |" for row in tables.read("race")[1:]] == [baseline, rival]


def test_the_rivals_are_tuned_and_the_bare_line_takes_adamws_lr(stripes, tmp_path, monkeypatch):
    best = {"lr": 0.04, "momentum": 0.65, "head_rate": 0.25, "weight_decay": 0.3}

    def loss(self, name, options, steps, seed):
        return sum(abs(value - best[key]) for key, value in options.items())

    monkeypatch.setattr(Bench, "_finish", loss)
    list(Bench(workloads.cnn(stripes), tmp_path).tune(list(CONTESTANTS)))
    found = {name: x.options for name, x in records.read(tmp_path / "cnn.json").items()}
    assert found["muon-tuned"] == found["adamw-tuned"] == best
    assert found["kfac"] == found["adamw"] == {"lr": 0.04}


def test_a_mistyped_record_is_refused(tmp_path):
    (tmp_path / "cnn.json").write_text('{"adamw": {"steps": 9, "option": {}}}')
    with pytest.raises(ValueError, match=r"cnn\.json is damaged"):
        records.read(tmp_path / "cnn.json")


def test_the_embeddings_and_the_head_have_rates_of_their_own():
    model = models.GPT(9, 4, width=8, depth=1)
    (optimizer,) = CONTESTANTS["adamw-tuned"](model, 1.0, embedding_rate=4, head_rate=0.5)
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    layers = model.tokens, model.positions, model.norm, model.head
    assert [rates[layer.weight] for layer in layers] == [4, 4, 1, 0.5]


@pytest.mark.parametrize("name", CONTESTANTS)
def test_a_contestant_trains_every_parameter(name, stripes):
    if name == "muon-tuned" and not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch 2.9")
    workload = replace(workloads.cnn(stripes), batch_size=16)
    run = Run(workload, CONTESTANTS[name], lr=0.01, steps=3)
    before = [p.detach().clone() for p in run.model.parameters()]
    assert math.isfinite(run.finish())
    assert not any(map(torch.equal, before, run.model.parameters()))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_the_demo(tmp_path, capsys):
    demo.main(["--steps", "4", "--plot", str(tmp_path / "demo.png")])
    *_, adamw, muon, kfac, _ = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in (adamw, muon, kfac)] == ["AdamW's", "Muon", "KFAC"]
    assert (tmp_path / "demo.png").stat().st_size > 10_000
