"""The race's searches against closed forms, and its commands and contestants on tiny inputs."""

import math
import random
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command_line
from benchmarks import demo, tables
from benchmarks.race import records, search, workloads
from benchmarks.race.bench import Bench
from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.training import Run

pytestmark = pytest.mark.float32


@pytest.mark.parametrize("best", [0.00031, 0.01, 0.16])
def test_the_grid_grows_until_its_best_point_is_inside(best):
    losses = search.tune(lambda lr: math.log(lr / best) ** 2, centre=0.01)
    assert min(losses) < min(losses, key=losses.get) == best < max(losses)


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
    small = replace(workloads.augmented(stripes), budget=6, batch_size=8)
    small = replace(small, validation=tuple(x[:16] for x in small.validation))
    monkeypatch.setitem(command_line.WORKLOADS, "augmented", (lambda: small, None))
    monkeypatch.setattr(tables, "FOLDER", tmp_path)
    options = ["--workloads", "augmented", "--contestants", "adamw", "kfac"]
    options += ["--tuned", str(tmp_path)]
    command_line.main(["tune", *options])
    assert list(records.read(tmp_path / "augmented.json")) == ["adamw", "kfac"]
    with pytest.raises(SystemExit):
        command_line.main(["race", *options])
    assert "Run `search` first" in capsys.readouterr().err
    command_line.main(["compare", *options])
    assert all("6" in x for x in records.read(tmp_path / "augmented.json")["kfac"].losses)
    command_line.main(["search", *options])
    command_line.main(["race", *options])
    *_, baseline, rival = capsys.readouterr().out.splitlines()
    assert "| 1.00 (1.00 to 1.00) | 1.00 |" in baseline
    assert rival.startswith("| augmented | kfac |")
    assert [f"| {' | '.join(row[:-1])} |" for row in tables.read("race")[1:]] == [baseline, rival]


def test_muons_decay_is_tuned_and_the_untuned_kfac_takes_adamws_lr(stripes, tmp_path, monkeypatch):
    def loss(self, name, record, steps, seed, lr):
        decay = record.options.get("weight_decay", 0.3)
        # Muon's best rate depends on its decay, so the grid has to be searched again.
        best = {"adamw": 0.005, "muon": 0.04 if decay == 0.3 else 0.02}.get(name, 1)
        return math.log(lr / best) ** 2 + 100 * (decay - 0.3) ** 2

    monkeypatch.setattr(Bench, "_loss", loss)
    list(Bench(workloads.cnn(stripes), tmp_path).tune(["adamw", "muon", "kfac-untuned"], 5, 0.01))
    found = records.read(tmp_path / "cnn.json")
    assert (found["muon"].lr, found["muon"].options) == (0.04, {"weight_decay": 0.3})
    assert found["kfac-untuned"].lr == 0.005


@pytest.mark.parametrize(
    "fields", ['"steps": "9"', '"steps": 9, "grid": {"0.01": NaN}', '"steps": 9, "option": {}']
)
def test_a_mistyped_record_is_refused(fields, tmp_path):
    (tmp_path / "cnn.json").write_text(f'{{"adamw": {{{fields}}}}}')
    with pytest.raises(ValueError, match=r"cnn\.json is damaged"):
        records.read(tmp_path / "cnn.json")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["sgd", "muon", "soap", "singd", "asdl"])
def test_a_peer_trains_every_parameter(name, stripes):
    if name == "muon" and not hasattr(torch.optim, "Muon"):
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
