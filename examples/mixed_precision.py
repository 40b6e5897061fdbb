"""An ordinary loop with autocast, a GradScaler and clipping. Only the optimizer's line is new."""

import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
inputs = torch.randn(4096, 16, device=device)
labels = (inputs[:, :4] * inputs[:, 4:8]).argmax(1)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.LayerNorm(64), nn.Linear(64, 4)).to(device)

optimizer = KFAC(model, lr=1e-2, loss="cross_entropy")
scaler = torch.amp.GradScaler(device)

for epoch in range(5):
    for x, y in zip(inputs.split(128), labels.split(128), strict=True):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

print(optimizer.summary())
