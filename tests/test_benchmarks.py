"""The benchmark's searches against closed forms, and its commands on tiny inputs."""

import gzip
import math
import random
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import __main__ as command_line
from benchmarks import data, demo, gpu, models
from benchmarks.costs import counting, estimate, large, measurements, scaling
from benchmarks.features import privacy, rounds, stats
from benchmarks.race import plot, pretrained, records, search, workloads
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


def test_llama_is_causal_and_knows_the_order_of_its_tokens():
    model, ids = models.llama(vocabulary=9, depth=1), torch.tensor([[1, 2, 3, 4], [2, 1, 3, 5]])
    logits = model(ids)
    torch.testing.assert_close(model(ids[:, :3]), logits[:, :3])
    assert not torch.allclose(logits[0, 2], logits[1, 2], atol=1e-3)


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


def test_augmentation_moves_and_mirrors_each_image():
    image = torch.zeros(1, 1, 9, 9)
    image[..., 4, 2] = 1
    moved = workloads.shift_and_flip(image.expand(999, -1, -1, -1), torch.Generator())
    assert (moved.sum((1, 2, 3)) == 1).all()
    places = {(row, column) for _, _, row, column in moved.nonzero().tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(9)}


def test_the_scaling_checks_arithmetic():
    """For one linear layer, the forward and the weight's gradient are one product each."""
    model, x = torch.nn.Linear(5, 3), torch.randn(7, 5)
    assert scaling.operations(lambda: model(x).sum().backward()) == 2 * (2 * 7 * 5 * 3)
    assert scaling.operations(lambda: torch.linalg.eigh(torch.eye(4).expand(2, 4, 4))) == 2 * 9 * 64


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_the_demo(tmp_path, capsys):
    demo.main(["--steps", "4", "--plot", str(tmp_path / "demo.png")])
    *_, adamw, muon, kfac, _ = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in (adamw, muon, kfac)] == ["AdamW's", "Muon", "KFAC"]
    assert (tmp_path / "demo.png").stat().st_size > 10_000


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


def test_banking77_keeps_quoted_commas_and_line_breaks(tmp_path):
    (tmp_path / "test.csv").write_bytes(b'text,category\r\n"a, b\r\nc",card\r\nd,fee\r\n')
    assert data.banking77(tmp_path, "test") == (["a, b\nc", "d"], ["card", "fee"])
    (tmp_path / "test.csv").write_text("text;category\na;card\n")
    with pytest.raises(ValueError, match="comma-separated"):
        data.banking77(tmp_path, "test")


def test_the_text_classifier_ignores_padding():
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    model = pretrained.TextClassifier(BertModel(config), 3).eval()
    torch.testing.assert_close(model(torch.tensor([[4, 5, 0, 0]])), model(torch.tensor([[4, 5]])))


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


def test_the_meter_counts_a_product_and_follows_memory():
    x = torch.ones(1000, 500)
    with counting.Meter() as meter:
        y = x.bfloat16() @ x.bfloat16().T
        y[0, 0].item()
    assert meter.counts.flops["bfloat16"] == 2 * 1000 * 1000 * 500
    assert (meter.counts.launches, meter.counts.waits) == (4, 1)
    assert (meter.bytes, meter.peak) == (2_000_000, 4_000_000)


def test_an_estimate_on_fake_tensors_has_the_counts_of_real_ones():
    case = large.TINY["GPT"]
    steps, _ = estimate.count(case, "kfac")
    with counting.as_on_a_gpu(meter := counting.Meter()):
        model, batch = case.build(), case.batch()
        (optimizer,) = large.optimizers_for("kfac", model)
        for _ in range(6):
            meter.take()
            model.zero_grad()
            large.loss_of(model, *batch).backward()
            optimizer.step()
    assert (len(steps), sum(step.waits for step in steps)) == (large.ROUND, 1)
    assert (steps[-1].launches, steps[-1].flops) == (meter.counts.launches, meter.counts.flops)


needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.11", reason="to stay compiled")


@needs_recent_torch
def test_the_gpu_command_on_a_cpu(tmp_path):
    options = ["--device", "cpu", "--tiny", "--out", str(tmp_path / "gpu.md")]
    assert gpu.main([*options, "--parts", "tests", "eager"]) == 0
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert report.startswith("# cpu, torch")
    assert report.count("| kfac |") == 2


@needs_recent_torch
@pytest.mark.parametrize("part", ["compiled", "roots", "race"])
def test_the_gpu_commands_other_parts(part, monkeypatch, capsys):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    assert measurements.PARTS[part](torch.device("cpu"), is_tiny=True) == 0
    assert ("| 2 × 8 |" if part == "roots" else "| kfac |") in capsys.readouterr().out


def test_the_gpu_command_outlives_parts_that_crash_or_hang(tmp_path, monkeypatch):
    scripts = {
        "a": "print(1); exit(3)",
        "b": "print(2); import time; time.sleep(99)",
        "c": "print(3)",
    }
    parts = {name: (["-c", script], 2 if name == "b" else 99) for name, script in scripts.items()}
    monkeypatch.setattr(gpu, "parts", lambda *_: parts)
    assert gpu.main(["--device", "cpu", "--out", str(tmp_path / "gpu.md")]) == 2
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert "1\n\n**This part failed with status 3" in report
    assert "**This part was stopped" in report
    assert report.endswith("## c\n\n3\n")
