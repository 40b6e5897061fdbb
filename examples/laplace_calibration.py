"""An overconfident classifier, before and after a Laplace approximation. It needs matplotlib."""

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
parser.add_argument("--out", type=Path, default="calibration.png")
options = parser.parse_args()

torch.manual_seed(0)
images, labels = fashion_mnist.load(options.data, "train")[:3000]
held = fashion_mnist.load(options.data, "t10k")
validation, test = held[: len(held) // 5], held[len(held) // 5 :]
batches = list(zip(images.split(100), labels.split(100), strict=True))
model = nn.Sequential(
    nn.AvgPool2d(2), nn.Flatten(), nn.Linear(196, 128), nn.ReLU(), nn.Linear(128, 10)
)
optimizer = KFAC(model, lr=1e-2)
for x, y in batches * 15:
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
optimizer.close()

G = curvature.fit(model, batches, nn.CrossEntropyLoss(reduction="sum"))
weights = {name: p.detach() for name, p in model.named_parameters()}


def predict(x: torch.Tensor, prior: float) -> torch.Tensor:
    """The mean over the posterior, with the model linearised as the GGN takes it to be."""

    def probabilities(draw: torch.Tensor) -> torch.Tensor:
        parts = zip(weights.items(), draw.split([p.numel() for p in weights.values()]), strict=True)
        shift = {name: part.view_as(p) for (name, p), part in parts}
        logits, change = torch.func.jvp(
            lambda w: torch.func.functional_call(model, w, x), (weights,), (shift,)
        )
        return (logits + change).softmax(1)

    return torch.stack([probabilities(draw) for draw in G.sample(50, prior)]).mean(0)


prior = min(
    (1, 3, 10, 30, 100, 300),
    key=lambda prior: F.nll_loss(predict(validation[0], prior).log(), validation[1]),
)
axes = Figure(figsize=(4, 4), layout="constrained").subplots()
axes.plot([0, 1], [0, 1], ":", color="gray")
predictions = {"as trained": model(test[0]).detach().softmax(1), "Laplace": predict(test[0], prior)}
for name, p in predictions.items():
    confidence, guess = p.max(1)
    bins = confidence.argsort().tensor_split(15)
    said, right = (
        torch.stack([x[own].float().mean() for own in bins]) for x in (confidence, guess == test[1])
    )
    error = (said - right).abs().mean()
    print(f"{name}: accuracy {right.mean():.1%}, calibration error {error:.1%}")
    axes.plot(said, right, "o-", label=f"{name}: error {error:.1%}")
axes.set(xlabel="confidence", ylabel="accuracy", xlim=(0.3, 1.01), ylim=(0.3, 1.01))
axes.legend()
axes.figure.savefig(options.out, dpi=100)
