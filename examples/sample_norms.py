"""Find wrong labels: after a little training, their gradients are the longest."""

import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC, stats

torch.manual_seed(0)
inputs = torch.randn(2000, 8)
labels = inputs[:, :4].argmax(1)
labels[:20] = inputs[:20, :4].argmin(1)  # the first 20 are wrong
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))

optimizer = KFAC(model, lr=3e-2, loss="cross_entropy")
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
optimizer.close()

norms = stats.SampleNorms()
with stats.collect(model, norms):
    for x, y in zip(inputs.split(250), labels.split(250), strict=True):
        F.cross_entropy(model(x), y, reduction="sum").backward()

suspects = norms.result().topk(20).indices
print(f"{(suspects < 20).sum()} of the 20 longest gradients belong to wrong labels")
