"""Poisson sampling, and a record of whether each step used the batch that was drawn for it."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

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
        if examples:
            return self.collate(examples)
        return _emptied(*(self.collate([self.dataset[0] for _ in range(n)]) for n in (1, 2)))


def _emptied(one: Any, two: Any) -> Any:
    """Whatever is longer in a batch of two than in a batch of one is cut to nothing."""
    if isinstance(one, Mapping):
        fields = {key: _emptied(value, two[key]) for key, value in one.items()}
        if not isinstance(one, MutableMapping):
            return fields
        one.update(fields)
    elif hasattr(one, "shape"):
        sizes = zip(one.shape, two.shape, strict=False)
        return one[tuple(slice(None if size == other else 0) for size, other in sizes)]
    elif isinstance(one, list | tuple):
        items = [] if len(one) != len(two) else list(map(_emptied, one, two))
        return type(one)(*items) if hasattr(one, "_fields") else type(one)(items)
    return one
