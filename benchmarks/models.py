"""The benchmark's networks, in plain PyTorch."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DecoderBlock(nn.Module):
    """Pre-norm causal self-attention, then a GELU MLP four times as wide."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """A decoder with learned positions: ids `[N, T]` to logits `[N, T, vocabulary]`."""

    def __init__(
        self, vocabulary: int, context: int, width: int = 64, depth: int = 2, heads: int = 4
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(DecoderBlock(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


class Experts(nn.Module):
    """Gated MLPs as two stacked parameters. A router sends each token to two, as in Mixtral."""

    def __init__(self, width: int, hidden: int, count: int) -> None:
        super().__init__()
        shapes = (count, width), (count, 2 * hidden, width), (count, width, hidden)
        self.router, self.up, self.down = (
            nn.Parameter(torch.empty(shape).uniform_(-1, 1) / shape[-1] ** 0.5) for shape in shapes
        )

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        shares, chosen = F.linear(tokens, self.router).softmax(-1).topk(2)
        experts, order = chosen.flatten().sort(stable=True)
        rows = tokens[order // 2].split(experts.bincount(minlength=len(self.router)).tolist())
        outputs = []
        for own, up, down in zip(rows, self.up, self.down, strict=True):
            gate, value = F.linear(own, up).chunk(2, dim=-1)
            outputs.append(F.linear(F.silu(gate) * value, down))
        weighted = torch.cat(outputs) * (shares / shares.sum(-1, True)).flatten()[order, None]
        return torch.zeros_like(tokens).index_add(0, order // 2, weighted).view_as(x)


class ConvStage(nn.Module):
    """A stride-2 convolution, then a residual one, each with BatchNorm and ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Sequential(*_conv_and_norm(inputs, outputs, 3, 2), nn.ReLU(inplace=True))
        self.residual = nn.Sequential(*_conv_and_norm(outputs, outputs, 3))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return F.relu(x + self.residual(x))


def cnn() -> nn.Module:
    """Three stages, a mean pool and a linear head: images `[N, 1, 28, 28]` to 10 logits."""
    stages = (ConvStage(*channels) for channels in pairwise((1, 16, 32, 64)))
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def autoencoder() -> nn.Module:
    """Martens and Grosse's 784-1000-500-250-30 and back, with tanh but on the code and logits."""

    def half(widths: tuple[int, ...]) -> list[nn.Module]:
        layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
        return layers[:-1]

    widths = (784, 1000, 500, 250, 30)
    return nn.Sequential(*half(widths), *half(widths[::-1]))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    )


def lenet() -> nn.Module:
    """LeNet-5: images `[N, 1, 28, 28]` to 10 logits."""
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )


def gpt2_small() -> nn.Module:
    """GPT-2 small's shapes, with its head tied to the token embedding."""
    model = GPT(vocabulary=50_257, context=1024, width=768, depth=12, heads=12)
    model.head.weight, model.head.bias = model.tokens.weight, None
    return model


class Bottleneck(nn.Module):
    """ResNet-50's residual block."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_and_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_conv_and_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_and_norm(width, 4 * width, 1),
        )
        reshapes = inputs != 4 * width
        self.shortcut = nn.Sequential(
            *_conv_and_norm(inputs, 4 * width, 1, stride) if reshapes else ()
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def resnet50() -> nn.Module:
    layers = [*_conv_and_norm(3, 64, 7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for index in range(count):
            layers.append(Bottleneck(inputs, width, stride=2 if index == 0 and width > 64 else 1))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def _conv_and_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]
