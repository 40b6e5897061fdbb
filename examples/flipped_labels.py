"""Flip a tenth of the labels, and find them by their influence. It needs matplotlib."""

import argparse
from pathlib import Path

import fashion_mnist
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn

from kfacopt import KFAC, curvature

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", type=Path, default=fashion_mnist.FOLDER)
parser.add_argument("--out", type=Path, default="flipped.png")
options = parser.parse_args()

torch.manual_seed(0)
images, labels = fashion_mnist.load(options.data, "train")[:3000]
flipped = torch.rand(len(labels)) < 0.1
labels = (labels + flipped * torch.randint_like(labels, 1, 10)) % 10
batches = list(zip(images.split(100), labels.split(100), strict=True))
model = nn.Sequential(
    nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10)
)
optimizer = KFAC(model, lr=1e-2)
for x, y in batches * 3:  # in many more epochs it would learn the wrong labels by heart
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
optimizer.close()

# A wrong label is supported by nothing but itself, so it has a large influence on its own loss.
G = curvature.fit(model, batches, "cross_entropy")
suspicions = {
    "self-influence": curvature.self_influence(G, batches, damping=1e-4),
    "loss": F.cross_entropy(model(images), labels, reduction="none"),
    "chance": torch.rand(len(labels)),
}
axes = Figure(figsize=(4, 4), layout="constrained").subplots()
for name, suspicion in suspicions.items():
    found = 100 * flipped[suspicion.argsort(descending=True)].cumsum(0) / flipped.sum()
    print(f"{name}: {found[len(found) // 5]:.0f}% of the flipped labels are in the first fifth")
    axes.plot(torch.linspace(0, 100, len(found)), found, label=name)
axes.set(xlabel="examples inspected, %", ylabel="flipped labels found, %")
axes.legend()
axes.figure.savefig(options.out, dpi=100)
