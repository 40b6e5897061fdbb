"""Readers for the benchmark's data. None of it ships with the project."""

import csv
import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor


def read_idx(folder: Path, name: str) -> Tensor:
    """The bytes in the IDX file `folder/name`, gzipped or not, in the shape its header gives."""
    path = next((p for p in (folder / name, folder / f"{name}.gz") if p.is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} holds neither {name} nor {name}.gz. Pass Fashion-MNIST's folder as "
            "--fashion-mnist (on Debian: apt-get install dataset-fashion-mnist)."
        )
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged ({error}). Download it again.") from None
    if len(raw) < 4 or raw[:3] != b"\0\0\x08" or len(raw) < 4 + 4 * raw[3]:
        raise ValueError(f"{path} is not an IDX file of bytes.")
    shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
    body = bytearray(raw[4 + 4 * len(shape) :])
    if len(body) != math.prod(shape):
        raise ValueError(f"{path} has {len(body)} bytes of data, but its header says {shape}.")
    return torch.frombuffer(body, dtype=torch.uint8).view(shape)


def fashion_mnist(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Images `[N, 1, 28, 28]` in [0, 1] and labels `[N]` of the split "train" or "t10k"."""
    images = read_idx(folder, f"{split}-images-idx3-ubyte")
    labels = read_idx(folder, f"{split}-labels-idx1-ubyte")
    return images.unsqueeze(1) / 255, labels.long()


def read_text(path: Path) -> str:
    """A UTF-8 text file, whatever its line endings and with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (byte {error.start}): save it as UTF-8.") from None


def character_ids(text: str) -> tuple[Tensor, int]:
    """The text as ids `[len(text)]`, and the number of distinct characters."""
    ids = {character: index for index, character in enumerate(sorted(set(text)))}
    return torch.tensor([ids[character] for character in text]), len(ids)


def banking77(folder: Path, split: str) -> tuple[list[str], list[str]]:
    """The questions and intents of the split "train" or "test"."""
    path = folder / f"{split}.csv"
    rows = list(csv.DictReader(io.StringIO(read_text(path))))
    if not rows or not all(row.get("text") and row.get("category") for row in rows):
        raise ValueError(
            f"{path} needs the header text,category and then comma-separated rows with both."
        )
    return [row["text"] for row in rows], [row["category"] for row in rows]
