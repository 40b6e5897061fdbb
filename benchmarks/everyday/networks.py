"""The small networks of the everyday tasks."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int, activation: Callable[[], nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(30 * x)


def siren(width: int = 64) -> nn.Module:
    """A SIREN (Sitzmann et al., 2020) maps a position to a pixel's brightness."""
    model = mlp(2, width, width, width, 1, activation=Sine)
    for index, layer in enumerate(model[::2]):
        bound = (6 / width) ** 0.5 / 30 if index else 0.5
        nn.init.uniform_(layer.weight, -bound, bound)
    return model


def convnet() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()
        )

    return nn.Sequential(stage(1, 16), stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


class UNet(nn.Module):
    """A U-Net of two levels predicts the noise in an image. Channel 1 gives the noise's level."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1)
            return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.SiLU())

        self.first = stage(2, width)
        self.down = nn.Sequential(stage(width, 2 * width, 2), stage(2 * width, width))
        self.up = nn.Sequential(stage(2 * width, width), nn.Conv2d(width, 1, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        fine = self.first(x)
        coarse = F.interpolate(self.down(fine), scale_factor=2)
        return self.up(torch.cat([fine, coarse], 1))


class GraphNetwork(nn.Module):
    """Three rounds of message passing map `[N, nodes, nodes]` adjacencies to one number each."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.rounds = nn.ModuleList(
            mlp(inputs, width, width) for inputs in (2, 2 * width, 2 * width)
        )
        self.readout = mlp(width, width, 1)

    def forward(self, adjacency: Tensor) -> Tensor:
        nodes = torch.ones_like(adjacency[..., :1])
        for update in self.rounds:
            nodes = update(torch.cat([nodes, adjacency @ nodes / 4], 2)).relu()
        return self.readout(nodes.mean(1))


class Recommender(nn.Module):
    """An MLP reads the embeddings of a user and an item, with no norm."""

    def __init__(self, users: int, items: int, width: int = 16) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(users, width), nn.Embedding(items, width)
        self.mlp = mlp(3 * width, 64, 1)
        for table in self.users, self.items:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        user, item = self.users(pairs[:, 0]), self.items(pairs[:, 1])
        return self.mlp(torch.cat([user, item, user * item], 1)).squeeze(1)


class Forecaster(nn.Module):
    """A GRU reads `[N, T, 1]` and predicts one value."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.gru, self.output = nn.GRU(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, series: Tensor) -> Tensor:
        return self.output(self.gru(series)[0][:, -1])


class VAE(nn.Module):
    """A variational autoencoder returns its logits, and its codes' summed KL divergence."""

    def __init__(self, pixels: int, width: int = 64, code: int = 8) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(pixels, width, 2 * code), mlp(code, width, pixels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(x).chunk(2, dim=1)
        codes = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return self.decoder(codes), (
            mean.square() + log_variance.exp() - log_variance - 1
        ).sum() / 2


class LowRankAdapted(nn.Module):
    """A frozen linear layer with a trained low-rank term beside it (LoRA; Hu et al., 2021)."""

    def __init__(self, base: nn.Linear, rank: int = 4) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))
