"""GPT-2 small and ResNet-50 at full size, with random data, for the costs of a step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks import models
from benchmarks.race import contestants
from benchmarks.race.workloads import token_loss
from kfacopt.optim.options import Defaults

OPTIMIZERS = {
    "adamw": contestants.adamw,
    "muon": partial(contestants.muon, in_float32=False),
    "kfac": contestants.kfac,
    "kfac, fused": partial(contestants.kfac, fused=True),
}
ROUND = Defaults().factor_every
"""From step 74 on, a round is one step that collects and renews the roots, and plain ones."""


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    rows: int
    """The fewest tokens or pixels that a hidden layer sees in a batch."""
    ends_in_head: bool = True
    """Whether its last matrix is its head. A tied head comes first, with its embedding."""


def tokens(size: int, context: int, vocabulary: int) -> tuple[Tensor, Tensor]:
    return torch.randint(vocabulary, (size, context)), torch.randint(vocabulary, (size, context))


def images(size: int, channels: int, side: int, classes: int) -> tuple[Tensor, Tensor]:
    return torch.randn(size, channels, side, side), torch.randint(classes, (size,))


CASES = {
    "GPT-2 small": Case(models.gpt2_small, partial(tokens, 16, 1024, 50_257), 16 * 1024, False),
    "ResNet-50": Case(models.resnet50, partial(images, 256, 3, 224, 1000), 256 * 7 * 7),
}
TINY = {
    "GPT": Case(partial(models.GPT, 20, 8, width=8, depth=1), partial(tokens, 2, 8, 20), 16),
    "CNN": Case(models.cnn, partial(images, 2, 1, 8, 10), 2),
}


def optimizers_for(name: str, model: nn.Module) -> list[Optimizer]:
    return OPTIMIZERS[name](model, 3e-4)


def loss_of(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with torch.autocast(x.device.type, torch.bfloat16):
        return token_loss(model(x), y)
