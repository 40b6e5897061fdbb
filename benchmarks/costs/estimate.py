"""Estimate a step's time and memory on an H100, from operations counted on fake tensors."""

import argparse
import gc
from collections.abc import Sequence
from statistics import mean
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from benchmarks.costs import large
from benchmarks.costs.counting import RATES, Counts, Meter, as_on_a_gpu
from benchmarks.costs.kernels import counting_compiler
from benchmarks.costs.large import ROUND, Case
from benchmarks.tables import Table
from kfacopt.optim.refresh import BatchFacts, Usage
from kfacopt.preconditioners import fused


def count(case: Case, name: str) -> tuple[list[Counts], int]:
    """The counts for each step of a settled round, and the peak bytes since the first step."""
    is_ours, meter = name.startswith("kfac"), Meter()

    def read(table: torch.Tensor) -> list:
        """Fake tensors have no values. These are those of a step in which nothing went wrong."""
        usual = Usage(has_gradient=1, was_seen=1, rows=case.rows)
        hidden, batch = usual._replace(is_hidden=1), BatchFacts(case.rows, 0, 0, 1)
        last = usual._replace(is_head=1) if case.ends_in_head else hidden
        return [*batch, *hidden * ((len(table) - len(batch)) // len(usual) - 1), *last]

    compiler = patch.object(torch, "compile", counting_compiler(meter))
    graphs = patch.object(fused, "_graphs", {})
    with FakeTensorMode(), as_on_a_gpu(meter, FakeTensor, read), compiler, graphs:
        model, (x, y) = case.build(), case.batch()
        optimizers, found = large.optimizers_for(name, model), []
        # A plain step before each that collects puts the hooks on.
        early = [0, 2 * ROUND - 1, 2 * ROUND, 3 * ROUND - 1]
        for step in [*early, *range(3 * ROUND, 3 * ROUND + 2)] if is_ours else [0, 1]:
            for group in optimizers[0].param_groups if is_ours else ():
                group["step"] = step
            meter.take()
            model.zero_grad()
            large.loss_of(model, x, y).backward()
            for optimizer in optimizers:
                optimizer.step()
            found.append(meter.take())
    distinct = found[len(early) :] if is_ours else found[-1:]
    return distinct + distinct[-1:] * (ROUND - len(distinct)), meter.peak


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=large.CASES, default=list(large.CASES))
    header = ["model", "optimizer", *(f"{kind}, TFLOP" for kind in RATES)]
    header += ["launches", "waits in a round", "ms", "ratio", "peak, GiB", "ratio"]
    models = parser.parse_args(arguments).models
    table = Table(header, "estimate", keys=2)
    for model in models:
        baseline = None
        for name in large.OPTIMIZERS:
            gc.collect()
            steps, peak = count(large.CASES[model], name)
            seconds = mean(step.seconds for step in steps)
            baseline = baseline or (seconds, peak)
            row = [f"{mean(step.flops[kind] for step in steps) / 1e12:.2f}" for kind in RATES]
            row += [f"{mean(x.launches for x in steps):,.0f}", str(sum(x.waits for x in steps))]
            row += [f"{seconds * 1e3:.1f}", f"{seconds / baseline[0]:.2f}"]
            row += [f"{peak / 2**30:.1f}", f"{peak / baseline[1]:.2f}"]
            table.add(model, name, *row)


if __name__ == "__main__":
    main()
