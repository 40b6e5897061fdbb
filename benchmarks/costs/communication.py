"""What KFAC sends beside DDP, computed from large models' shapes and the real assignment."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks import models
from benchmarks.tables import Table
from kfacopt import KFAC
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.decomposition import decomposition_cost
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


def main() -> None:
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
    main()
