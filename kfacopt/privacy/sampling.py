"""Poisson sampling, and a record of whether each step used the batch that was drawn for it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfacopt.privacy.entropy import secret_generator


@dataclass
class PoissonBatches:
    """`steps` lists of indices. Each index is in each list with probability `rate`."""

    indices: range
    rate: float
    steps: int
    drawn: deque[int]
    """Receives each batch's size. Workers draw ahead, so several may be waiting for their step."""

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        self.drawn.clear()
        cpu = torch.device("cpu")
        for _ in range(self.steps):
            draws = torch.empty(len(self.indices), dtype=torch.float64, device=cpu)
            draws.uniform_(generator=secret_generator(cpu))
            batch = [self.indices[i] for i in (draws < self.rate).nonzero().flatten().tolist()]
            self.drawn.append(len(batch))
            yield batch


@dataclass
class Collate:
    """Gives an empty batch the structure of a full one."""

    collate: Callable[[list[Any]], Any]
    dataset: Any

    def __call__(self, examples: list[Any]) -> Any:
        return self.collate(examples) if examples else _emptied(self.collate([self.dataset[0]]))


def _emptied(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch[:0].clone() if batch.dim() else torch.zeros_like(batch)
    if isinstance(batch, Mapping):
        return {key: _emptied(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and not all(isinstance(x, str | bytes) for x in batch):
        fields = [_emptied(value) for value in batch]
        return type(batch)(*fields) if hasattr(batch, "_fields") else type(batch)(fields)
    return [] if isinstance(batch, list | tuple) else None
