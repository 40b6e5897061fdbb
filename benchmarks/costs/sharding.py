"""What a rank holds, works out and sends with sharded curvature: on four ranks, and computed."""

import argparse
import math
import tempfile
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import models
from benchmarks.memory import state_bytes
from benchmarks.race.workloads import token_loss
from benchmarks.tables import Table
from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.distributed.ranks import Ranks
from kfacopt.optim import owners
from kfacopt.optim.options import Defaults


def _fsdp(model: nn.Module) -> nn.Module:
    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    for module in *model.blocks, model:
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "DDP": nn.parallel.DistributedDataParallel,
    "FSDP2": _fsdp,
}


def shares(wrapper: str, width: int, depth: int, kind: type = KFAC) -> tuple[float, float]:
    """This rank's state, and its products in a plain step, over those of one process."""
    found, alone = [], [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    for is_sharded in True, False:
        torch.manual_seed(0)
        model, ids = models.GPT(65, 8, width, depth), torch.randint(65, (64, 8))
        model = WRAPPERS[wrapper](model) if is_sharded else model
        layout = {"shard": True} if is_sharded else {"process_group": alone[dist.get_rank()]}
        optimizer = kind(model, curvature="empirical", factor_every=9, **layout)
        for _ in range(2):
            token_loss(model(ids), ids).backward()
            with FlopCounterMode(display=False) as counter:
                optimizer.step()
        found.append((state_bytes([optimizer]), counter.get_total_flops()))
        optimizer.close()
    (state, work), (whole_state, whole_work) = found
    return state / whole_state, work / whole_work


def measure(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    if rank == 0:
        table = Table(["", "optimizer", "state", "arithmetic"])
    for wrapper in WRAPPERS:
        for kind in KFAC, EKFAC, DiagGGN:
            most = torch.tensor(shares(wrapper, width=128, depth=4, kind=kind))
            dist.all_reduce(most, dist.ReduceOp.MAX)
            if rank == 0:
                table.add(wrapper, kind.__name__, f"{most[0]:.0%}", f"{most[1]:.0%}")
    dist.destroy_process_group()


def compute() -> None:
    """For Llama 2 7B under FSDP2 in float32, from its shapes and the real assignment."""
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig())
    matrices = list(KFAC(model)._planner.plan.treatments)
    entries, in_matrices = (
        sum(p.numel() for p in model.parameters()),
        sum(matrix.parameter.numel() for matrix in matrices),
    )
    held = {matrix: sum(map(math.prod, matrix.shapes().values())) for matrix in matrices}
    triangles = sum(
        f.numel() * (1 + 1 / f.shape[-1]) / 2
        for matrix in matrices
        for f in matrix.preconditioner.factors()
    )
    header = (
        "ranks",
        "state, mean",
        "state, fullest",
        "extra bytes, mean",
        "extra bytes, busiest",
        "work, busiest",
    )
    table = Table(header, "sharding")
    for ranks in 8, 64, 512:
        state, weights, work = Counter(), Counter(), Counter()
        costs = [(held[matrix], owners.costs(matrix)[1]) for matrix in matrices]
        for matrix, owner in zip(matrices, Ranks(None, ranks, 0).divide(costs), strict=True):
            state[owner] += held[matrix]
            weights[owner] += matrix.parameter.numel()
            work[owner] += owners.costs(matrix)[1]
        moments, adamw = (2 * entries - in_matrices) / ranks, 2 * entries / ranks
        # FSDP2 gathers the weights twice and scatters the gradient. A rank sends its shard of each
        # momentum to the owner, its sums to their owners, and its own steps to all.
        fsdp, others = 3 * entries, in_matrices / ranks + triangles / Defaults().factor_every
        table.add(
            str(ranks),
            f"{(moments + state.total() / ranks) / adamw:.2f}",
            f"{(moments + max(state.values())) / adamw:.2f}",
            f"{(others + weights.total() / ranks) / fsdp:.1%}",
            f"{(others + max(weights.values())) / fsdp:.1%}",
            f"{max(work.values()) / work.total():.1%}",
        )


if __name__ == "__main__":
    argparse.ArgumentParser("python -m benchmarks.costs.sharding", description=__doc__).parse_args()
    compute()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (f"{folder}/store",), nprocs=4)
