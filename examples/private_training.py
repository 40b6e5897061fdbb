"""DP-SGD on Fashion-MNIST. The defaults are Tramèr and Boneh's, who report 86.0%.

pip install ".[privacy]"
python examples/private_training.py [--whiten noise]
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import fashion_mnist
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt.privacy import PrivateOptimizer

PUBLIC = 512

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", type=Path, default=fashion_mnist.FOLDER)
parser.add_argument("--whiten", choices=["noise", "public"], help="private K-FAC's inputs")
parser.add_argument("--damping", type=float, default=1.0)
parser.add_argument("--noise", type=float, default=2.15)
parser.add_argument("--batch-size", type=int, default=2048)
parser.add_argument("--steps", type=int, default=1172, help="the default is 40 epochs")
parser.add_argument("--lr", type=float, default=4.0)
parser.add_argument("--seed", type=int, default=0, help="of the weights; the noise has none")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = fashion_mnist.load(args.data, "train", device).tensors
test = fashion_mnist.load(args.data, "t10k", device)
public, (test_images, test_labels) = test[:PUBLIC][0], test[PUBLIC:]

torch.manual_seed(args.seed)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
    *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, stride=1)),
    *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
).to(device, memory_format=torch.channels_last)


def pink_noise() -> Iterator[torch.Tensor]:
    """Images in [0, 1] whose amplitude falls with frequency, as that of photographs does."""
    frequency = torch.hypot(torch.fft.fftfreq(28)[:, None], torch.fft.rfftfreq(28)).clamp_min(
        1 / 28
    )
    while True:
        x = torch.fft.irfft2(torch.fft.rfft2(torch.randn(PUBLIC, 1, 28, 28)) / frequency)
        yield (0.5 + 0.35 * x / x.std()).clamp(0, 1)


whitening = {}
if args.whiten:
    inputs = pink_noise() if args.whiten == "noise" else [public]
    whitening = {"whiten": inputs, "loss": "cross_entropy", "damping": args.damping}

optimizer = PrivateOptimizer(
    torch.optim.SGD(model.parameters(), args.lr, momentum=0.9),
    model,
    max_norm=0.1,
    noise_multiplier=args.noise,
    expected_batch_size=args.batch_size,
    dataset_size=60_000,
    **whitening,
)
optimizer.epsilon(delta=1e-5)  # fails now, rather than after training, without the privacy extra
# The data is on the device already, so it is quickest to draw indices.
for rows in optimizer.loader(range(len(images)), steps=args.steps):
    batch = images[rows], labels[rows]
    optimizer.backward(lambda one: F.cross_entropy(model(one[0]), one[1]), batch)
    optimizer.step()

with torch.no_grad():
    accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
print(f"accuracy {accuracy:.2%} at epsilon {optimizer.epsilon(delta=1e-5):.3f}, delta 1e-5")
