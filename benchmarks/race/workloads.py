"""A workload is a model, its data, its loss and the number of steps that AdamW gets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
    batch_size: int
    budget: int


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy with the classes on the last axis."""
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _pixel_loss(logits: Tensor, pixels: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)


def next_token(
    name: str,
    model: Callable[[], nn.Module],
    train: Tensor,
    validation: Tensor,
    batch_size: int,
    budget: int,
    stride: int = 1,
) -> Workload:
    """A window begins at every `stride` of the training ids. Validation's do not overlap."""

    def windows(ids: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        rows = ids.unfold(0, CONTEXT + 1, stride)
        return rows[:, :-1], rows[:, 1:]

    data = windows(train, stride), windows(validation, CONTEXT)
    return Workload(name, model, *data, token_loss, batch_size, budget)


def source_code(name: str, width: int, tokens: int, budget: int, depth: int = 1) -> Workload:
    """Next-byte prediction on torch's own Python files, which are too long for a run to repeat.

    Every twentieth file is held out, and 256 evenly spaced windows of those validate.
    """
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    parts = [file for index, file in enumerate(files) if index % 20], files[::20]
    texts = (bytearray(b"".join(map(Path.read_bytes, part))) for part in parts)
    train, held_out = (torch.frombuffer(text, dtype=torch.uint8).long() for text in texts)
    model = partial(models.GPT, 256, CONTEXT, width, depth)
    whole = next_token(name, model, train, held_out, tokens // CONTEXT, budget, CONTEXT)
    validation = tuple(x[:: len(x) // 256][:256] for x in whole.validation)
    return replace(whole, validation=validation)


def gpt(text: str, train_characters: int = 1_000_000) -> Workload:
    """Next-character prediction by a small decoder. The text after `train_characters` validates."""
    if len(text) <= train_characters + CONTEXT:
        raise ValueError(
            f"The text has {len(text):,} characters, but {train_characters:,} train and more "
            f"than {CONTEXT} must be left to validate."
        )
    ids, vocabulary = data.character_ids(text)
    model = partial(models.GPT, vocabulary, CONTEXT)
    return next_token("gpt", model, ids[:train_characters], ids[train_characters:], 32, 1200)


def cnn(folder: Path) -> Workload:
    """Fashion-MNIST classification. Every second test image validates."""
    return Workload(
        name="cnn",
        model=models.cnn,
        train=data.fashion_mnist(folder, "train"),
        validation=tuple(x[::2] for x in data.fashion_mnist(folder, "t10k")),
        criterion=F.cross_entropy,
        batch_size=128,
        budget=400,
    )


def autoencoder(folder: Path) -> Workload:
    """Fashion-MNIST through a code of 30 numbers. Every fifth test image validates."""
    train, validation = (
        torch.flatten(data.fashion_mnist(folder, part)[0], 1) for part in ("train", "t10k")
    )
    return Workload(
        name="autoencoder",
        model=models.autoencoder,
        train=(train, train),
        validation=(validation[::5], validation[::5]),
        criterion=_pixel_loss,
        batch_size=512,
        budget=200,
    )
