"""How KFAC's time and memory grow with ten times the batch, depth or width of a small GPT."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import models
from benchmarks.memory import peak_bytes
from benchmarks.race import workloads
from benchmarks.race.contestants import BASELINE, CONTESTANTS
from benchmarks.race.training import Run, interleave
from benchmarks.tables import Table
from kfacopt.optim.options import Defaults

CONTEXT, VOCABULARY = 32, 64


@dataclass(frozen=True)
class Size:
    batch: int = 16
    depth: int = 2
    width: int = 24


def operations(action: Callable[[], object]) -> int:
    """Floating-point operations in matrix products, and `9 d³` for each eigendecomposition."""
    formulas = {
        torch.ops.aten._linalg_eigh: lambda shape, *_, **__: 9 * math.prod(shape) * shape[-1],
        torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1],
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        action()
    return counter.get_total_flops()


def start(name: str, size: Size) -> Run:
    ids = torch.randint(VOCABULARY, (size.batch, CONTEXT))
    workload = workloads.Workload(
        name="scaling",
        model=lambda: models.GPT(VOCABULARY, CONTEXT, size.width, size.depth),
        train=(ids, ids.roll(1, 1)),
        validation=(ids, ids),
        criterion=workloads.token_loss,
        batch_size=size.batch,
        budget=0,
    )
    return Run(workload, CONTESTANTS[name], lr=1e-3, steps=1000)


def settled(name: str, size: Size) -> Run:
    """A run that is at the start of one whole round of the settled intervals."""
    run = start(name, size)
    run.train(2)
    for group in run.optimizers[0].param_groups:
        group["step"] = 4 * Defaults().eigen_every - 1
    run.step_times.clear()
    return run


def measure(size: Size) -> list[float]:
    """KFAC's operations and time over a round, AdamW's time, and the peak memory of both."""
    names, cpu = ("kfac", BASELINE), torch.device("cpu")
    counted = settled("kfac", size)
    runs = [settled(name, size) for name in names]
    interleave(dict.fromkeys(runs, Defaults().eigen_every))
    return [
        operations(lambda: counted.train(Defaults().eigen_every)),
        *(run.seconds for run in runs),
        *(peak_bytes(lambda n=name: start(n, size).train(3), cpu) for name in names),
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    header = ["ten times the", "arithmetic", "KFAC's time", "AdamW's", "KFAC's memory", "AdamW's"]
    table = Table(header, "scaling")
    base = measure(Size())
    for axis in "batch", "depth", "width":
        large = measure(replace(Size(), **{axis: 10 * getattr(Size(), axis)}))
        table.add(axis, *(f"{x / y:.1f}" for x, y in zip(large, base, strict=True)))


if __name__ == "__main__":
    main()
