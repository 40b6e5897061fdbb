"""The manual's snippets and the examples run, and do what they say."""

import ast
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kfacopt
from kfacopt import curvature, diagnostics, layers, privacy, stats
from kfacopt.optim.options import RULES
from kfacopt.preconditioners.orthogonal import Orthogonal

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}

pytestmark = pytest.mark.float32


def snippets(path):
    return "".join(re.findall(r"```python\n(.*?)```", path.read_text(encoding="utf-8"), re.DOTALL))


def output_of(example, monkeypatch, capsys, *arguments):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return capsys.readouterr().out


def number(pattern, text):
    return float(re.findall(pattern.replace("#", r"([\d.]+)"), text)[-1])


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(path):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings}


def torchrun(*arguments, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", *map(str, arguments)]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=200, **options)


# tests/integration/test_recipes.py runs frameworks.md, and checks what it trains.
@pytest.mark.parametrize(
    "page", [name for name, path in PAGES.items() if snippets(path) and name != "frameworks.md"]
)
def test_snippets(page):
    exec(compile(snippets(PAGES[page]), page, "exec"), {})


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_and_paths(page):
    path, broken = PAGES.get(page, ROOT / page), []
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([^)]*))?\)", prose(path)):
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}".rstrip("#"))
    files = re.findall(r"(?:examples|tests)/[\w/]+\.py", path.read_text(encoding="utf-8"))
    assert broken + [x for x in files if not (ROOT / x).exists()] == []


def test_the_summary_that_the_manual_shows_is_real(capsys):
    exec(snippets(PAGES["switching.md"]), {})
    assert f"```text\n{capsys.readouterr().out}```" in PAGES["switching.md"].read_text("utf-8")


def test_the_messages_that_the_manual_quotes_are_real():
    trees = (ast.parse(path.read_text("utf-8")) for path in ROOT.glob("kfacopt/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    source = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r'^\| "(.*?)" \|', prose(PAGES["switching.md"]), re.MULTILINE)
    assert quoted
    assert [x for x in quoted if x not in source] == []


def test_an_update_rule_can_be_added_as_the_manual_says(monkeypatch):
    class Signs(Orthogonal):
        def exponents(self, matrix):  # the powers of BB and AA that `apply` divides by: ¼, ½ or ¾
            return 0.5, 0.5

        def direction(self, bucket, momentum):  # both are [matrices · groups, outputs, inputs]
            if bucket.treatment.whitens:
                momentum = bucket.preconditioner.apply(momentum, bucket.power)
            return momentum.sign()

    monkeypatch.setitem(RULES, "signs", Signs)
    model = torch.nn.Linear(4, 2)
    optimizer, before = kfacopt.KFAC(model, lr=0.1, update="signs"), model.weight.detach().clone()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    assert torch.allclose((model.weight - before).abs(), torch.tensor(0.07))


def test_the_api_page_has_every_name_and_argument():
    page = PAGES["api.md"].read_text(encoding="utf-8").replace("2**32", str(2**32))
    page = " ".join(page.split())
    for name, argument in inspect.signature(kfacopt.KFAC).parameters.items():
        assert name == "params" or f"`{name}={argument.default!r}`" in page
    for package in kfacopt, layers, stats, curvature, diagnostics, privacy:
        for name in package.__all__:
            arguments = inspect.signature(getattr(package, name)).parameters.values()
            signature = inspect.Signature([x.replace(annotation=x.empty) for x in arguments])
            is_described = package in (kfacopt, layers) or name in ("Report", "Operator")
            assert (f"`{name}`" if is_described else f"{name}{signature}") in page


@pytest.mark.parametrize(
    ("example", "pattern", "low", "high"),
    [
        ("mixed_precision.py", "loss #", 0, 0.5),
        ("with_lightning.py", "loss #", 0, 0.5),
        ("sample_norms.py", "# of the 20", 12, 20),
        ("hessian_blocks.py", "error #%", 1, 50),
    ],
)
def test_examples(example, pattern, low, high, monkeypatch, capsys):
    assert low <= number(pattern, output_of(example, monkeypatch, capsys)) <= high


def test_the_poisson_example(tmp_path, monkeypatch, capsys):
    clock = iter(range(10**6))
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))  # so that a step is a second
    text = output_of(
        "poisson.py", monkeypatch, capsys, "--seconds", 40, "--out", tmp_path / "a.png"
    )
    assert float(text.split()[-1]) < 1e-2
    assert (tmp_path / "a.png").stat().st_size > 10_000


@pytest.mark.parametrize("whiten", [[], ["--whiten", "noise"]])
def test_the_private_example(whiten, stripes, monkeypatch, capsys):
    # Batches of about 120 are drawn from the 600 stripes.
    options = "--steps", 12, "--noise", 0.5, "--batch-size", 12_000, "--lr", 100, *whiten
    with pytest.warns(RuntimeWarning, match="far from dataset_size"):
        text = output_of("private_training.py", monkeypatch, capsys, "--data", stripes, *options)
    assert number("accuracy #%", text) > 40  # chance is 10, and the noise has no seed


def test_the_diagnosed_example(stripes, tmp_path, monkeypatch, capsys):
    options = "--data", stripes, "--out", tmp_path, "--rounds", 1
    text = output_of("diagnosed_run.py", monkeypatch, capsys, *options)
    assert number("the loss is #\\.", text) == pytest.approx(2.3, abs=0.1)
    assert (tmp_path / "report.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("example", "pattern"),
    [("flipped_labels.py", "self-influence: #%"), ("laplace_calibration.py", "accuracy #%")],
)
def test_the_curvature_examples(example, pattern, stripes, tmp_path, monkeypatch, capsys):
    text = output_of(example, monkeypatch, capsys, "--data", stripes, "--out", tmp_path / "a.png")
    assert number(pattern, text) > 90
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_the_planted_facts_are_found(tmp_path, monkeypatch, capsys):
    """A tiny model of bytes stands in for distilgpt2."""
    hf, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    alphabet = ["end", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    splitter = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, [])
    )
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    hf.PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="end").save_pretrained(tmp_path)
    config = hf.GPT2Config(vocab_size=257, n_embd=64, n_layer=2, n_head=2, n_positions=80)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    options = ROOT / "LICENSE", "--model", tmp_path
    lines = output_of("influential_passages.py", monkeypatch, capsys, *options).splitlines()
    # A random model hardly tells passages apart, so the fact need only be among the three shown.
    for query, *shown in zip(*(lines[n::4] for n in range(4)), strict=True):
        assert query.split()[-2:] in [line.split()[-2:] for line in shown]
    assert len(lines) == 12


def test_the_torchrun_example():
    first, second = re.findall(
        r"held-out loss (\S+)", torchrun("examples/distributed.py", "--tensor")
    )
    assert first == second
    assert float(first) < 0.5


def test_the_manuals_program_under_torchrun(tmp_path):
    ending = 'print(f"weight {model.module.weight[0, 0].item()}\\n", end="")\n'
    (script := tmp_path / "train.py").write_text(snippets(PAGES["distributed.md"]) + ending)
    text = torchrun(script, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    first, second = re.findall(r"weight (\S+)", text)
    assert first == second
    assert float(first) == pytest.approx(1, abs=0.2)
