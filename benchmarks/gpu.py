"""Everything that only a GPU can show, in under ten minutes and with no network.

Each part is a process of its own with a time limit, so one that crashes or hangs costs only itself.
Every line is printed and added to the report as soon as it is known.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SECONDS = 570
TESTS = ["--all-cases", "tests/test_cuda.py", "tests/optim/test_precision.py"]


def parts(device: str, is_tiny: bool) -> dict[str, tuple[list[str], int]]:
    """Each with its arguments to Python and its most seconds. The most telling come first.

    The limits of all but the last add up to the default time. That one gets what is left.
    """
    common = ["-m", "benchmarks.costs.measurements", "--device", device, *["--tiny"] * is_tiny]
    pytest = [
        "-m",
        "pytest",
        "-q",
        "--tb=line",
        "-W",
        "ignore::UserWarning",
        "-p",
        "no:cacheprovider",
        "-p",
        "benchmarks.costs.prompt_failures",
    ]
    return {
        "gpt2": ([*common, "gpt2"], 200),
        "tests": ([*pytest, *TESTS, *["-k", "test_cuda or matmul"] * is_tiny], 100),
        "race": ([*common, "race"], 150),
        "resnet": ([*common, "resnet"], 100),
        "roots": ([*common, "roots"], 20),
        "compiled": ([*common, "compiled"], 400),
    }


def run(arguments: Sequence[str], limit: float, write: Callable[[str], None]) -> str | None:
    """Pass on the process's lines as they come. Returns what went wrong, if anything."""
    command = [sys.executable, "-u", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, text=True, errors="replace", **options) as process:

        def stop() -> None:
            """With the compiler's workers, which would keep the pipe open."""
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        (timer := threading.Timer(limit, stop)).start()
        try:
            for line in process.stdout:
                write(line.rstrip("\n"))
            process.wait()
        finally:
            timer.cancel()
            stop()
    if process.returncode == -signal.SIGKILL:
        return f"was stopped, with a limit of {limit:.0f} s"
    return f"failed with status {process.returncode}" if process.returncode else None


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="gpu.md", help="the report")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    parser.add_argument("--parts", nargs="+", choices=parts("cpu", False))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together")
    options = parser.parse_args(arguments)
    deadline, device = time.monotonic() + options.seconds, torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try the command out, add --device cpu --tiny.")
    failures = 0
    with options.out.open("w", encoding="utf-8") as report:

        def write(line: str) -> None:
            for file in sys.stdout, report:
                print(line, file=file, flush=True)

        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        write(f"# {card}, torch {torch.__version__}")
        for name, (command, limit) in parts(options.device, options.tiny).items():
            if name in (options.parts or [name]):
                write(f"\n## {name}\n")
                left = deadline - time.monotonic()
                problem = run(command, min(limit, left), write) if left > 0 else "had no time left"
                if problem is not None:
                    write(f"\n**This part {problem}.**")
                    failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
