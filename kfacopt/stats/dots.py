"""Dot products between samples' gradients."""

import math

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.layers.rows import dense, take
from kfacopt.samples.batch import Batch
from kfacopt.samples.factored import Factored
from kfacopt.stats.statistic import MAX_BYTES, GradientStatistic, entry_bytes

_Vectors = tuple[Tensor, ...]
"""`[N, ·]` tensors, whose rows' Kronecker products are the gradients."""


class DotProducts(GradientStatistic):
    """`g[m] · g[n]` for all pairs of samples, in the same batch or not.

    It keeps every gradient; as `b` and `a` where a weight is used once in a sample.
    """

    _one_pass = True

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        super().__init__(max_bytes=max_bytes)
        self._batches: list[tuple[int, dict[Tensor, _Vectors]]] = []

    def result(self) -> Tensor:
        """`[N, N]`, over all the parameters."""
        (_, first), *_ = self._named()
        sizes = [size for size, _ in self._batches]
        total = zeros(first, sum(sizes), sum(sizes))
        for band, (_, mine) in zip(total.split(sizes), self._batches, strict=True):
            for tile, (_, theirs) in zip(band.split(sizes, dim=1), self._batches, strict=True):
                for parameter in (p for p in mine if p in theirs):
                    tile += _dots(mine[parameter], theirs[parameter]).to(tile)
        return total

    def _bytes(self, batch: Batch) -> int:
        held = sum(x.nbytes for _, own in self._batches for xs in own.values() for x in xs)
        samples = batch.samples + sum(size for size, _ in self._batches)
        new = sum(
            batch.samples * (sum(g.shape) if _is_rank_one(g) else g.size) * entry_bytes(p)
            for p, g in batch.gradients.items()
        )
        return held + new + samples**2 * max(map(entry_bytes, self._names))

    def _absorb(self, batch: Batch) -> None:
        self._batches.append((batch.samples, {p: _vectors(g) for p, g in batch.gradients.items()}))


def _is_rank_one(gradients: Factored) -> bool:
    return [left.shape[1:3] for left, _ in gradients.pairs] == [(1, 1)]


def _vectors(gradients: Factored) -> _Vectors:
    if not _is_rank_one(gradients):
        return (gradients.rows(),)
    sides = (take(rows, slice(None), None, gradients.dtype) for rows in gradients.pairs[0])
    return tuple(dense(rows).flatten(1).clone() for rows in sides)


def _dots(mine: _Vectors, theirs: _Vectors) -> Tensor:
    if [x.shape[1] for x in mine] != [y.shape[1] for y in theirs]:
        mine, theirs = (
            own if len(own) == 1 else (torch.einsum("ni,nj->nij", *own).flatten(1),)
            for own in (mine, theirs)
        )
    first, *others = (x @ y.T for x, y in zip(mine, theirs, strict=True))
    return math.prod(others, start=first)
