"""What distributed training costs: measured on two local ranks, and computed for many."""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import data, models
from benchmarks.race import workloads
from benchmarks.race.training import Run
from benchmarks.tables import Table
from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.decomposition import decompose, decomposition_cost
from kfacopt.optim.options import Defaults
from kfacopt.preconditioners.curvature import Preconditioner


def sent_per_rank(reduced: float, broadcast: float, ranks: int) -> float:
    """A ring all-reduce sends its payload twice, and a broadcast once, less one rank's part."""
    return (2 * reduced + broadcast) * (ranks - 1) / ranks


def preconditioners(optimizer: KFAC) -> list[Preconditioner]:
    return [matrix.preconditioner for matrix in optimizer._planner.plan.treatments]


def triangle_bytes(optimizer: KFAC) -> float:
    factors = (factor for one in preconditioners(optimizer) for factor in one.factors())
    return sum(f.nbytes / f.shape[-1] * (f.shape[-1] + 1) / 2 for f in factors)


def shares(optimizer: KFAC, size: int) -> list[list[Tensor]]:
    """The factors that each rank decomposes."""
    jobs = [one.factors() for one in preconditioners(optimizer)]
    workers = Ranks(None, size, 0).divide([[decomposition_cost(job)] for job in jobs])
    pairs = list(zip(jobs, workers, strict=True))
    return [[f for job, worker in pairs if worker == rank for f in job] for rank in range(size)]


def busiest(by_rank: list[list[Tensor]], load: Callable[[list[Tensor]], float]) -> float:
    """The share of the work that is waited for."""
    loads = list(map(load, by_rank))
    return max(loads) / sum(loads)


def measure(rank: int, text: Path, store: str) -> None:
    """Count every byte that the optimizers hand to torch.distributed in a whole gpt run."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    workload = workloads.gpt(data.read_text(text))
    payload = {"all_reduce": 0, "broadcast": 0}

    def counting(name: str) -> Callable[..., Any]:
        collective = getattr(dist, name)

        def counted(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            payload[name] += tensor.nbytes
            return collective(tensor, *args, **kwargs)

        return counted

    if rank == 0:
        header = ["optimizer", "DDP, kB a step", "optimizer, kB a step", "extra", "busiest rank"]
        table = Table(header, "communication_measured")
    for name, kind in ("kfac", KFAC), ("ekfac", EKFAC), ("diag-ggn", DiagGGN):
        build = partial(kind, loss="cross_entropy")
        run = Run(workload, lambda *given, build=build: [build(*given)], 0.007, workload.budget)
        run.model = nn.parallel.DistributedDataParallel(run.model)
        run.batches = ((x[rank::2], y[rank::2]) for x, y in run.batches)
        payload.update(all_reduce=0, broadcast=0)
        with patch.multiple(
            dist, all_reduce=counting("all_reduce"), broadcast=counting("broadcast")
        ):
            run.train(run.steps)
        if rank == 0:  # the other rank waits, so the machine is idle for the timing
            ddp = sent_per_rank(sum(p.nbytes for p in run.model.parameters()), 0, 2)
            ours = sent_per_rank(payload["all_reduce"], payload["broadcast"], 2) / run.steps
            share = timed_share(*run.optimizers)
            table.add(name, f"{ddp / 1e3:.0f}", f"{ours / 1e3:.0f}", f"{ours / ddp:.0%}", share)
        dist.barrier()
    dist.destroy_process_group()


def timed_share(optimizer: KFAC) -> str:
    def seconds(share: list[Tensor]) -> float:
        start = time.perf_counter()
        decompose(share)
        return time.perf_counter() - start

    if not any(shares(optimizer, 2)):
        return "none"
    return f"{median(busiest(shares(optimizer, 2), seconds) for _ in range(21)):.0%}"


def compute() -> None:
    """The same quantities for KFAC on large models, from their shapes and the real assignment."""
    header = ["model", "ranks", "DDP, MB a step", "KFAC, MB a step", "extra", "busiest rank"]
    table = Table(header, "communication_computed", keys=2)
    for name, build in ("GPT-2 small", models.gpt2_small), ("ResNet-50", models.resnet50):
        with torch.device("meta"):
            model = build()
        optimizer = KFAC(model)
        triangles = triangle_bytes(optimizer)
        if any(isinstance(module, nn.Embedding) for module in model.modules()):
            # A tied embedding sends sums of its own, as large as its head's.
            triangles += triangle_bytes(KFAC([model.head.weight], model=model))
        for ranks in 8, 64, 512:
            by_rank = shares(optimizer, ranks)
            shared = (factor for share in by_rank for factor in share)
            bases = sum(f.nbytes + f.nbytes / f.shape[-1] for f in shared)
            ddp = sent_per_rank(sum(p.nbytes for p in model.parameters()), 0, ranks)
            ours = sent_per_rank(
                triangles / Defaults().factor_every, bases / Defaults().eigen_every, ranks
            )
            sent = f"{ddp / 1e6:.0f}", f"{ours / 1e6:.0f}", f"{ours / ddp:.1%}"
            waited = busiest(by_rank, decomposition_cost)
            table.add(name, str(ranks), *sent, f"{waited:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, help="Tiny Shakespeare; without it, nothing is measured"
    )
    options = parser.parse_args()
    compute()
    if options.text is not None:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(measure, (options.text, f"{folder}/store"), nprocs=2)
