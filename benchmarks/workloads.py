"""A workload is a model, its data, its loss and the number of steps that AdamW gets."""

from collections.abc import Callable
from dataclasses import dataclass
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


def _token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _pixel_loss(logits: Tensor, pixels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)


def gpt(text: str, train_characters: int = 1_000_000, budget: int = 1200) -> Workload:
    """Next-character prediction. The text after `train_characters` validates."""
    if len(text) <= train_characters + CONTEXT:
        raise ValueError(
            f"The text has {len(text):,} characters, but {train_characters:,} train and more "
            f"than {CONTEXT} must be left to validate."
        )
    ids, vocabulary = data.character_ids(text)
    train = ids[:train_characters].unfold(0, CONTEXT + 1, 1)
    validation = ids[train_characters:].unfold(0, CONTEXT + 1, CONTEXT)
    return Workload(
        name="gpt",
        model=lambda: models.GPT(vocabulary, CONTEXT),
        train=(train[:, :-1], train[:, 1:]),
        validation=(validation[:, :-1], validation[:, 1:]),
        criterion=_token_loss,
        loss="cross_entropy",
        batch_size=32,
        budget=budget,
    )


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


def autoencoder(folder: Path) -> Workload:
    """Fashion-MNIST reconstruction through a code of 16 numbers."""
    train, validation = (
        torch.flatten(data.fashion_mnist(folder, split)[0], 1) for split in ("train", "t10k")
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
