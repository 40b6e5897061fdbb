"""The manual's snippets and the examples run, and do what they say."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import kfacopt
from kfacopt import curvature, diagnostics, layers, privacy, stats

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


@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if snippets(path)])
def test_snippets(page):
    exec(compile(snippets(PAGES[page]), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths(page):
    text = PAGES[page].read_text(encoding="utf-8")
    assert all((PAGES[page].parent / x).exists() for x in re.findall(r"\]\(([\w./]+)[#)]", text))
    assert all((ROOT / x).exists() for x in re.findall(r"(?:examples|tests)/\w+\.py", text))


def test_the_api_page_has_every_name_and_argument():
    page = PAGES["api.md"].read_text(encoding="utf-8").replace("2**32", str(2**32))
    page = " ".join(page.split())
    for name, argument in inspect.signature(kfacopt.KFAC).parameters.items():
        assert name == "params" or f"| `{name}` | `{argument.default!r}` |" in page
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
    for query, best in zip(lines[::4], lines[1::4], strict=True):
        assert best.split()[-2:] == query.split()[-2:]
    assert len(lines) == 12


@pytest.mark.parametrize("layout", ["--shard", "--tensor"])
def test_the_torchrun_example(layout):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command += ["--local-addr", "127.0.0.1", "examples/distributed.py", layout]
    text = subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)
    first, second = re.findall(r"held-out loss (\S+)", text)
    assert first == second
    assert float(first) < 0.5
