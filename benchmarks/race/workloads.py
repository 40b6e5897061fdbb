"""A workload is a model, its data, its loss and the number of steps that AdamW gets."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data, models

CONTEXT = 64


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    criterion: Callable[[Tensor, Tensor], Tensor]
    loss: str  # the criterion's name, as kfacopt's `loss=` takes it
    batch_size: int
    budget: int
    augment: Callable[[Tensor, torch.Generator], Tensor] = lambda inputs, generator: inputs
    options: dict[str, float] = field(default_factory=dict)
    """Arguments that every contestant is given."""


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with the classes on the last axis."""
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _pixel_loss(logits: Tensor, pixels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)


def shift_and_flip(images: Tensor, generator: torch.Generator) -> Tensor:
    """Move each image `[C, H, W]` by up to two pixels each way, and mirror half of them."""
    count, _, height, width = images.shape
    down, across, mirror = (torch.randint(n, (count,), generator=generator) for n in (5, 5, 2))
    crops = F.pad(images, (2, 2, 2, 2)).unfold(2, height, 1).unfold(3, width, 1)
    moved = crops[torch.arange(count), :, down, across]
    return torch.where(mirror.bool().view(-1, 1, 1, 1), moved.flip(-1), moved)


def split(text: str, train_characters: int) -> tuple[str, str]:
    if len(text) <= train_characters + CONTEXT:
        raise ValueError(
            f"The text has {len(text):,} characters, but {train_characters:,} train and more "
            f"than {CONTEXT} must be left to validate."
        )
    return text[:train_characters], text[train_characters:]


def _windows(ids: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    windows = ids.unfold(0, CONTEXT + 1, stride)
    return windows[:, :-1], windows[:, 1:]


def next_token(
    name: str,
    model: Callable[[], nn.Module],
    train: Tensor,
    validation: Tensor,
    batch_size: int,
    budget: int,
) -> Workload:
    """Every window of the training ids is an example. The validation windows do not overlap."""
    return Workload(
        name=name,
        model=model,
        train=_windows(train, 1),
        validation=_windows(validation, CONTEXT),
        criterion=token_loss,
        loss="cross_entropy",
        batch_size=batch_size,
        budget=budget,
    )


def gpt(text: str, train_characters: int = 1_000_000) -> Workload:
    """Next-character prediction. The text after `train_characters` validates."""
    ids, vocabulary = data.character_ids(text)
    train, validation = ids.split([len(part) for part in split(text, train_characters)])
    model = partial(models.GPT, vocabulary, CONTEXT)
    return next_token("gpt", model, train, validation, batch_size=32, budget=1200)


def of_width(width: int, text: str) -> Workload:
    """gpt with half the batch and a third of the steps. Twice the width is four times the size."""
    model = partial(models.GPT, len(set(text)), CONTEXT, width)
    return replace(gpt(text), name=f"width-{width}", model=model, batch_size=16, budget=400)


def llama(text: str, train_characters: int = 1_000_000) -> Workload:
    """gpt's task for a Llama-style decoder, with weight decay and three times the steps."""
    base = gpt(text, train_characters)
    model = partial(models.llama, vocabulary=len(set(text)))
    options = {"weight_decay": 0.1}
    return replace(base, name="llama", model=model, batch_size=16, budget=3600, options=options)


def experts(text: str, train_characters: int = 1_000_000) -> Workload:
    """gpt's task for a mixture of experts."""
    model = partial(models.mixture_of_experts, len(set(text)), CONTEXT)
    return replace(gpt(text, train_characters), name="experts", model=model)


def lstm(text: str, train_characters: int = 1_000_000) -> Workload:
    """gpt's task for an LSTM."""
    model = partial(models.RecurrentLM, len(set(text)))
    return replace(gpt(text, train_characters), name="lstm", model=model)


def subword(text: str, train_characters: int = 1_000_000) -> Workload:
    """Next-token prediction by a model with six times gpt's parameters."""
    vocabulary = 1024
    train, validation = data.subword_ids(*split(text, train_characters), vocabulary)
    model = partial(models.GPT, vocabulary, CONTEXT, width=128)
    return next_token("subword", model, train, validation, batch_size=16, budget=600)


def cnn(folder: Path) -> Workload:
    """Fashion-MNIST classification."""
    return Workload(
        name="cnn",
        model=models.cnn,
        train=data.fashion_mnist(folder, "train"),
        validation=data.fashion_mnist(folder, "t10k"),
        criterion=F.cross_entropy,
        loss="cross_entropy",
        batch_size=128,
        budget=900,
    )


def augmented(folder: Path) -> Workload:
    """Fashion-MNIST classification by LeNet-5, on images that are moved and mirrored."""
    return replace(
        cnn(folder), name="augmented", model=models.small_lenet, budget=2000, augment=shift_and_flip
    )


def autoencoder(folder: Path) -> Workload:
    """Fashion-MNIST reconstruction through a code of 16 numbers."""
    train, validation = (
        torch.flatten(data.fashion_mnist(folder, part)[0], 1) for part in ("train", "t10k")
    )
    return Workload(
        name="autoencoder",
        model=models.autoencoder,
        train=(train, train),
        validation=(validation, validation),
        criterion=_pixel_loss,
        loss="bce_with_logits",
        batch_size=512,
        budget=2400,
    )


def factorization(users: int = 6000, items: int = 4000, ratings: int = 400_000) -> Workload:
    """Noisy entries of a matrix of rank 8. User or item k is met as often as `1/(k + 50)`."""
    generator = torch.Generator().manual_seed(0)
    ids, factors = [], []
    for count in users, items:
        ids.append(
            torch.multinomial(1 / (torch.arange(count) + 50), ratings, True, generator=generator)
        )
        factors.append(torch.randn(count, 8, generator=generator)[ids[-1]])
    noise = 0.1 * torch.randn(ratings, generator=generator)
    pairs, values = torch.stack(ids, 1), torch.linalg.vecdot(*factors) / 8**0.5 + noise
    held_out = ratings // 20
    return Workload(
        name="factorization",
        model=partial(models.Factorization, users, items, width=16),
        train=(pairs[held_out:], values[held_out:]),
        validation=(pairs[:held_out], values[:held_out]),
        criterion=F.mse_loss,
        loss="mse",
        batch_size=1024,
        budget=1500,
    )
