"""The everyday tasks. Each takes seconds, and its data is synthetic or comes from `Sources`."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data, models
from benchmarks.everyday import networks
from benchmarks.everyday.networks import mlp
from benchmarks.race import pretrained, workloads

Examples = tuple[Tensor, Tensor]
Loss = Callable[[nn.Module], Tensor]

CONTEXT, ASCII = 32, 128


class Sources(NamedTuple):
    fashion_mnist: Path
    text: Path | None
    banking77: Path | None


@dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    losses: Sequence[Loss]
    """Each draws a batch. With several, each trains one child of the model, in turn."""
    validate: Loss
    steps: int
    validations: int = 4
    """The result is the mean of so many validations, five steps apart, at the run's end."""
    options: dict[str, object] = field(default_factory=dict)
    """Arguments that such a script gives to any optimizer."""


def supervised(
    model: Callable[[], nn.Module],
    train: Examples,
    validation: Examples,
    criterion: Callable[[Tensor, Tensor], Tensor],
    steps: int,
    batch_size: int = 64,
) -> Task:
    def loss(model: nn.Module) -> Tensor:
        rows = torch.randint(len(train[0]), (batch_size,))
        return criterion(model(train[0][rows]), train[1][rows])

    return Task(model, [loss], lambda model: criterion(model(validation[0]), validation[1]), steps)


def _split(inputs: Tensor, targets: Tensor, held_out: int = 2000) -> tuple[Examples, Examples]:
    return (inputs[held_out:], targets[held_out:]), (inputs[:held_out], targets[:held_out])


_fashion = cache(partial(data.fashion_mnist, split="train"))


def friedman(sources: Sources) -> Task:
    """Friedman's first regression problem (1991), with targets of about 140."""
    x = torch.rand(20_000, 10)
    y = 10 * torch.sin(math.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    y += 10 * x[:, 3] + 5 * x[:, 4] + 0.3 * torch.randn(len(x))
    return supervised(partial(mlp, 10, 64, 64, 1), *_split(x, 10 * y[:, None]), F.mse_loss, 600)


def prices(sources: Sources) -> Task:
    """A small, noisy table whose columns differ a hundredfold in scale, with targets near 200."""
    factors = torch.randn(3000, 12) @ torch.randn(12, 12) / 12**0.5
    y = 200 * torch.exp(0.3 * factors[:, :3].sum(1)) + 30 * factors[:, 3] * factors[:, 4]
    y += 25 * torch.randn(len(y))
    x = (factors + 2) * torch.logspace(-1, 1, 12)
    return supervised(partial(mlp, 12, 128, 128, 1), *_split(x, y[:, None]), F.mse_loss, 400, 32)


def classifier(sources: Sources) -> Task:
    images, labels = _fashion(sources.fashion_mnist)
    examples = _split(images.flatten(1), labels)
    return supervised(partial(mlp, 784, 64, 64, 10), *examples, F.cross_entropy, 300)


def convnet(sources: Sources) -> Task:
    examples = _split(*_fashion(sources.fashion_mnist))
    return supervised(networks.convnet, *examples, F.cross_entropy, 200, 32)


def autoencoder(sources: Sources) -> Task:
    pixels = F.avg_pool2d(_fashion(sources.fashion_mnist)[0], 2).flatten(1)
    return supervised(partial(mlp, 196, 64, 16, 64, 196), *_split(pixels, pixels), F.mse_loss, 300)


def denoiser(sources: Sources) -> Task:
    """A diffusion model's task: to predict the noise in an image of 14 by 14 pixels."""
    images = 2 * F.avg_pool2d(_fashion(sources.fashion_mnist)[0][:10_000], 2) - 1
    noise, angles = torch.randn_like(images), torch.rand(len(images), 1, 1, 1) * math.pi / 2
    noisy = angles.cos() * images + angles.sin() * noise
    inputs = torch.cat([noisy, angles.expand_as(noisy)], 1)
    return supervised(networks.UNet, *_split(inputs, noise, 500), F.mse_loss, 150, 16)


def image_fit(sources: Sources) -> Task:
    """A SIREN learns a sheet of four images by heart, so it is judged on its training pixels."""
    sheet = _fashion(sources.fashion_mnist)[0][:4].view(2, 2, 28, 28).transpose(1, 2)
    examples = torch.cartesian_prod(*[torch.linspace(-1, 1, 56)] * 2), 2 * sheet.reshape(-1, 1) - 1
    return supervised(networks.siren, examples, examples, F.mse_loss, 300, 256)


def value(sources: Sources) -> Task:
    """Temporal differences learn the value of a damped, noisy rotation, which has a closed form.

    The reward is `1 − ‖s‖² / 4`, and a step shrinks the state by 0.9 and adds noise.
    """
    size, discount, shrink, noise = 4, 0.9, 0.9, 0.3
    rotation, states = torch.linalg.qr(torch.randn(size, size)).Q, torch.randn(2000, size)
    weight = 1 / (4 * (1 - discount * shrink**2))
    constant = (1 - discount * weight * size * noise**2) / (1 - discount)
    values = constant - weight * states.square().sum(1, keepdim=True)

    def loss(model: nn.Module) -> Tensor:
        state = torch.randn(64, size)
        with torch.no_grad():
            later = model(shrink * state @ rotation + noise * torch.randn_like(state))
        reward = 1 - state.square().sum(1, keepdim=True) / 4
        return F.mse_loss(model(state), reward + discount * later)

    model = partial(mlp, size, 64, 64, 1, activation=nn.Tanh)
    return Task(model, [loss], lambda model: F.mse_loss(model(states), values), 500)


def gan(sources: Sources) -> Task:
    """A GAN learns a bent cloud in 8 dimensions, and is judged by sliced Wasserstein distance."""
    bend, directions = torch.randn(3, 8), F.normalize(torch.randn(8, 64), dim=0)

    def real(count: int) -> Tensor:
        return 1 + 2 * (torch.randn(count, 3) @ bend).tanh() + 0.1 * torch.randn(count, 8)

    def model() -> nn.Module:
        leaky = partial(nn.LeakyReLU, 0.2)
        return nn.ModuleList([mlp(8, 64, 64, 1, activation=leaky), mlp(8, 64, 64, 8)])

    def discriminator_loss(model: nn.Module) -> Tensor:
        fake = model[1](torch.randn(64, 8)).detach()
        return F.softplus(-model[0](real(64))).mean() + F.softplus(model[0](fake)).mean()

    def generator_loss(model: nn.Module) -> Tensor:
        return F.softplus(-model[0](model[1](torch.randn(64, 8)))).mean()

    codes, wanted = torch.randn(1000, 8), (real(1000) @ directions).sort(0).values

    def distance(model: nn.Module) -> Tensor:
        return F.l1_loss((model[1](codes) @ directions).sort(0).values, wanted)

    losses = discriminator_loss, generator_loss
    return Task(model, losses, distance, 600, validations=20, options={"betas": (0.5, 0.999)})


def graph(sources: Sources) -> Task:
    """A graph network predicts the largest eigenvalue of a random graph of 12 nodes."""
    edges = (torch.rand(6000, 12, 12) < 0.5 * torch.rand(6000, 12, 1)).triu(1).float()
    adjacency = edges + edges.mT
    examples = _split(adjacency, torch.linalg.eigvalsh(adjacency)[:, -1:], 1000)
    return supervised(networks.GraphNetwork, *examples, F.l1_loss, 300, 32)


def recommender(sources: Sources) -> Task:
    """Noisy entries of a matrix of rank 8. User or item k is met as often as `1/(k + 50)`."""
    generator, ratings, ids, factors = torch.Generator().manual_seed(0), 60_000, [], []
    for count in 600, 400:
        odds = 1 / (torch.arange(count) + 50)
        ids.append(torch.multinomial(odds, ratings, True, generator=generator))
        factors.append(torch.randn(count, 8, generator=generator)[ids[-1]])
    noise = 0.1 * torch.randn(ratings, generator=generator)
    data = torch.stack(ids, 1), torch.linalg.vecdot(*factors) / 8**0.5 + noise
    train, validation = tuple(x[3000:] for x in data), tuple(x[:3000] for x in data)
    return supervised(
        partial(networks.Recommender, 600, 400), train, validation, F.mse_loss, 400, 256
    )


def forecaster(sources: Sources) -> Task:
    """A GRU continues the sum of two noisy waves."""
    frequencies, phases = torch.rand(2, 8000, 1, 2)
    waves = torch.sin(frequencies * torch.arange(13).view(-1, 1) + 2 * math.pi * phases)
    series = waves.sum(2, keepdim=True) + 0.05 * torch.randn(8000, 13, 1)
    examples = _split(series[:, :-1], series[:, -1])
    return supervised(networks.Forecaster, *examples, F.mse_loss, 300, 32)


def vae(sources: Sources) -> Task:
    pixels = F.avg_pool2d(_fashion(sources.fashion_mnist)[0], 2).flatten(1)

    def negative_elbo(output: tuple[Tensor, Tensor], pixels: Tensor) -> Tensor:
        logits, divergence = output
        misfit = F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum")
        return (misfit + divergence) / len(pixels)

    return supervised(partial(networks.VAE, 196), *_split(pixels, pixels), negative_elbo, 300)


def tags(sources: Sources) -> Task:
    """An MLP predicts ten tags from sparse word counts, with Zipf's frequencies."""
    counts = torch.poisson((8 / torch.arange(1, 301)).expand(12_000, -1))
    logits = (counts - counts.mean(0)) @ (torch.randn(300, 10) / counts.std(0).sqrt()[:, None] / 3)
    examples = _split(counts, torch.bernoulli(logits.sigmoid()))
    return supervised(partial(mlp, 300, 64, 10), *examples, F.binary_cross_entropy_with_logits, 400)


def census(sources: Sources) -> Task:
    """A classifier reads a raw table: four columns in the tens, and sixteen of zeros and ones."""
    numbers, flags = torch.randn(12_000, 4), (torch.rand(12_000, 16) < 0.2).float()
    logits = mlp(20, 16, 3, activation=nn.Tanh)(torch.cat([numbers, 3 * flags], 1)).detach()
    labels = torch.multinomial((10 * (logits - logits.mean(0))).softmax(1), 1).squeeze(1)
    examples = _split(torch.cat([40 + 12 * numbers, flags], 1), labels)
    return supervised(partial(mlp, 20, 64, 64, 3), *examples, F.cross_entropy, 400)


def _next_character(model: Callable[[], nn.Module], text: str, steps: int) -> Task:
    ids = torch.tensor(list(text.encode("ascii", "replace")))
    cut = len(ids) // 10
    train, validation = ids[cut:].unfold(0, CONTEXT + 1, 1), ids[:cut].unfold(0, CONTEXT + 1, 400)
    examples = ((windows[:, :-1], windows[:, 1:]) for windows in (train, validation))
    return supervised(model, *examples, workloads.token_loss, steps, 16)


def _text(sources: Sources) -> str:
    if sources.text is None:
        raise ValueError("The language tasks need --text, the path of Tiny Shakespeare.")
    return data.read_text(sources.text)


_decoder = partial(models.GPT, ASCII, CONTEXT, width=48)


def decoder(sources: Sources) -> Task:
    return _next_character(_decoder, _text(sources), 200)


@cache
def _pretrained_decoder() -> nn.Module:
    """The decoder after 1,500 steps of AdamW on Python's manual."""
    torch.manual_seed(0)
    task = _next_character(_decoder, "\n".join(topics.values()), 1500)
    optimizer = torch.optim.AdamW((model := task.model()).parameters(), 3e-3)
    for _ in range(task.steps):
        task.losses[0](model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def finetune(sources: Sources) -> Task:
    return _next_character(partial(copy.deepcopy, _pretrained_decoder()), _text(sources), 100)


def lora(sources: Sources) -> Task:
    whole = finetune(sources)

    def model() -> nn.Module:
        adapted = whole.model().requires_grad_(False)
        for name, module in list(adapted.blocks.named_modules()):
            if isinstance(module, nn.Linear):
                adapted.blocks.set_submodule(name, networks.LowRankAdapted(module))
        return adapted

    return replace(whole, model=model)


def minilm(sources: Sources) -> Task:
    """All of MiniLM's weights and a new head learn BANKING77's intents."""
    if sources.banking77 is None:
        raise ValueError("The minilm task needs --banking77, the folder of its train.csv.")
    intents = pretrained.finetune(sources.banking77, every=3)
    classes = int(intents.train[1].max()) + 1

    def model() -> nn.Module:
        return pretrained.TextClassifier(pretrained.encoder(), classes)

    task = supervised(model, intents.train, intents.validation, F.cross_entropy, 60, 16)
    return replace(task, validations=1)


SEARCHED = [
    friedman,
    classifier,
    autoencoder,
    denoiser,
    image_fit,
    value,
    recommender,
    decoder,
    finetune,
    lora,
    prices,
    convnet,
]
HELD_OUT = [gan, graph, forecaster, vae, tags, census]
"""These had no part in choosing the update's constants."""

TASKS = {task.__name__: task for task in (*SEARCHED, *HELD_OUT, minilm)}
FIXED_RATES = {"minilm": [2e-5, 5e-5]}
"""These tasks run at their customary rates, and AdamW is not tuned."""


@cache
def load(name: str, sources: Sources) -> Task:
    """Build the task. Its data is the same for every seed."""
    torch.manual_seed(0)
    return TASKS[name](sources)
