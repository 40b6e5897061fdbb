"""Train on Fashion-MNIST with SGD, at a step that the diagnostics keep in check.

pip install ".[plots,tensorboard]"
python examples/diagnosed_run.py && tensorboard --logdir diagnosis
"""

import argparse
from itertools import islice
from pathlib import Path

import fashion_mnist
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from kfacopt.diagnostics import diagnose

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, default=fashion_mnist.FOLDER)
parser.add_argument("--out", type=Path, default="diagnosis")
parser.add_argument("--rounds", type=int, default=3)
args = parser.parse_args()

torch.manual_seed(0)
loader = DataLoader(fashion_mnist.load(args.data, "train"), batch_size=64, shuffle=True)
model = nn.Sequential(
    *(nn.Conv2d(1, 8, 5, stride=2), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()),
    *(nn.Flatten(), nn.Linear(400, 10)),
)

lr = 0.05
with SummaryWriter(args.out) as writer:
    for step in range(0, 200 * args.rounds, 200):
        report = diagnose(model, islice(loader, 3), "cross_entropy")
        report.log(writer, step)
        print(f"\nStep {step}\n{report}")
        # The limit holds at these weights. Early on the curvature grows fast, so warm up too.
        lr = min(2 * lr, report.stable_step(64))
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for x, y in islice(loader, 200):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

report.plot().savefig(args.out / "report.png", dpi=100)
