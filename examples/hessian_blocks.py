"""Each layer's exact Gauss-Newton block, and how near K-FAC comes to it.

With ReLU between the layers, these are the true Hessian's blocks too.
"""

import torch
from torch import nn

from kfacopt import stats

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 12, bias=False), nn.ReLU(), nn.Linear(12, 4, bias=False))

blocks, factors = stats.Blocks(), stats.KroneckerFactors()
with stats.collect(model, blocks, factors):
    for x in torch.randn(512, 6).split(128):
        stats.backward_ggn(model(x), nn.CrossEntropyLoss(reduction="sum"))

for name, (aa, bb) in factors.result().items():
    block = blocks.result()[f"{name}.weight"]
    error = (torch.kron(bb, aa) - block).norm() / block.norm()
    top = torch.linalg.eigvalsh(block)[-1]
    print(f"layer {name}: {list(block.shape)}, top eigenvalue {top:.1f}, K-FAC error {error:.0%}")
