"""The data for the examples that use Zalando's Fashion-MNIST."""

import gzip
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # of Debian's dataset-fashion-mnist


def load(folder: Path, split: str, device: str = "cpu") -> TensorDataset:
    """Images `[N, 1, 28, 28]` in [0, 1] and labels `[N]`, of the split "train" or "t10k"."""

    def read(kind: str, header: int) -> torch.Tensor:
        path = folder / f"{split}-{kind}-ubyte.gz"
        if not path.is_file():
            raise SystemExit(f"{path} is missing. Pass the folder of Fashion-MNIST's four files.")
        raw = bytearray(gzip.decompress(path.read_bytes()))
        return torch.frombuffer(raw, dtype=torch.uint8, offset=header).to(device)

    images, labels = read("images-idx3", 16), read("labels-idx1", 8)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())
