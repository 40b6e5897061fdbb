"""Data-parallel training, on GPUs or CPUs. The optimizer's line is as on one device.

torchrun --standalone --nproc-per-node 2 examples/distributed.py [--shard | --fsdp | --tensor]
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from kfacopt import KFAC

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 32), nn.LayerNorm(32), nn.Linear(32, 4)
).to(device)
held_out = torch.randn(1024, 16, device=device)
mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
if "--fsdp" in sys.argv:
    for module in model[0], model:
        fully_shard(module, mesh=mesh)
elif "--tensor" in sys.argv:
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
else:
    model = nn.parallel.DistributedDataParallel(model)

# Curvature is sharded where the parameters are. Under DDP, that is a choice.
optimizer = KFAC(model, lr=1e-2, loss="cross_entropy", shard="--shard" in sys.argv or None)


def loss_on(x: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(x), (x[:, :4] * x[:, 4:8]).argmax(1))


torch.manual_seed(1 if "--tensor" in sys.argv else 1 + rank)  # ranks that split a layer share data
for _ in range(200):
    optimizer.zero_grad()
    loss_on(torch.randn(64, 16, device=device)).backward()
    optimizer.step()

with torch.no_grad():
    print(f"rank {rank}: held-out loss {loss_on(held_out).item():.8f}\n", end="")
dist.destroy_process_group()
