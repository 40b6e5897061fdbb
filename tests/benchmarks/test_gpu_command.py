"""`python -m benchmarks.gpu` runs each of its parts on a CPU, and outlives those that fail."""

from functools import partial

import pytest
import torch

from benchmarks import gpu
from benchmarks.costs import measurements

pytestmark = pytest.mark.float32


needs_recent_torch = pytest.mark.skipif(torch.__version__ < "2.11", reason="to stay compiled")


@needs_recent_torch
def test_the_gpu_command_on_a_cpu(tmp_path):
    options = ["--device", "cpu", "--tiny", "--out", str(tmp_path / "gpu.md")]
    assert gpu.main([*options, "--parts", "tests", "gpt2"]) == 0
    report = (tmp_path / "gpu.md").read_text(encoding="utf-8")
    assert report.startswith("# cpu, torch")
    assert report.count("| kfac") == 2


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


def test_a_failure_is_in_the_report_though_a_later_test_hangs(tmp_path, monkeypatch):
    (file := tmp_path / "test_two.py").write_text(
        "import os, signal\n"
        "def test_first(): raise ValueError('the ' + 'cause')\n"
        "def test_second(): os.kill(os.getpid(), signal.SIGKILL)  # as the time limit does\n"
    )
    monkeypatch.setattr(gpu, "TESTS", [str(file)])
    lines = []
    gpu.run(*gpu.parts("cuda", False)["tests"], lines.append)
    assert "the cause" in "\n".join(lines)


def test_the_parts_fit_the_time():
    *certain, _ = gpu.parts("cuda", False).values()
    assert sum(limit for _, limit in certain) <= gpu.SECONDS < 600
