"""Statistics with an entry for each sample: gradients, Jacobians, norms and dot products."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.layers.rows import dense, take
from kfacopt.samples.batch import Batch
from kfacopt.samples.factored import Factored
from kfacopt.stats.statistic import MAX_BYTES, GradientStatistic, entry_bytes

_Vectors = tuple[Tensor, ...]
"""These are `[N, ·]` tensors, whose rows' Kronecker products are the gradients."""


class SampleGradients(GradientStatistic):
    """This collects each sample's share of `.grad`. Under a mean loss it includes the 1/N.

    Args:
        rows: If given, only these samples are formed, in this order. They count on from one batch
            to the next.
    """

    _one_pass = True

    def __init__(
        self, rows: Sequence[int] | Tensor | None = None, *, max_bytes: float = MAX_BYTES
    ) -> None:
        super().__init__(max_bytes=max_bytes)
        self._rows = None if rows is None else torch.as_tensor(rows, device="cpu")
        if (given := self._rows) is not None and (
            given.dim() != 1 or given.dtype not in (torch.int32, torch.int64) or (given < 0).any()
        ):
            raise ValueError(f"rows must list the numbers of samples, from 0, not {rows!r}.")
        self._samples = 0
        self._parts: dict[Tensor, list[Tensor]] = {}

    def result(self) -> dict[str, Tensor]:
        """Return `[N, *shape]` under each parameter's name."""
        named, order = list(self._named()), None
        if self._rows is not None:
            if self._rows.max() >= self._samples:
                raise IndexError(
                    f"rows names sample {self._rows.max()}, but there were {self._samples}."
                )
            order = self._rows.unique(return_inverse=True)[1]
        result = {}
        for name, parameter in named:
            parts = self._parts[parameter]
            parts[:] = [torch.cat(parts)] if len(parts) > 1 else parts
            rows = parts[0] if order is None else parts[0][order]
            result[name] = rows.view(len(rows), *parameter.shape)
        return result

    def flat(self) -> Tensor:
        """Return `[N, P]`, with the parameters in the model's order."""
        return torch.cat([rows.unsqueeze(-1).flatten(1) for rows in self.result().values()], dim=1)

    def _bytes(self, batch: Batch) -> int:
        rows = self._samples + batch.samples if self._rows is None else len(self._rows)
        return rows * self._row_bytes

    def _absorb(self, batch: Batch) -> None:
        index, count = None, batch.samples
        if self._rows is not None:
            index = self._rows.unique() - self._samples
            index = index[(index >= 0) & (index < batch.samples)]
            count = len(index)
        for parameter in self._names:
            gradients = batch.gradients.get(parameter)
            if gradients is None or not count:
                rows = zeros(parameter, count, parameter.numel())
            else:
                rows = (gradients if index is None else gradients.of_samples(index)).rows()
            self._parts.setdefault(parameter, []).append(rows)
        self._samples += batch.samples


class Jacobian(GradientStatistic):
    """This collects each sample's Jacobian, under `backward_jacobian` without `samples=`."""

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        super().__init__(max_bytes=max_bytes)
        self._parts: list[Tensor] = []

    def result(self) -> Tensor:
        """Return `[N, C, P]`: samples, flattened outputs, and parameters in model order."""
        self._named()
        self._parts[:] = [torch.cat(self._parts)] if len(self._parts) > 1 else self._parts
        return self._parts[0]

    def _check(self, batch: Batch) -> None:
        if not batch.of_jacobian:
            raise ValueError("Jacobian needs stats.backward_jacobian(output), without samples=.")
        super()._check(batch)

    def _bytes(self, batch: Batch) -> int:
        more = 0 if batch.index else batch.samples * batch.passes * self._row_bytes
        return more + sum(part.nbytes for part in self._parts)

    def _absorb(self, batch: Batch) -> None:
        sizes = [parameter.numel() for parameter in self._names]
        if batch.index == 0:
            self._parts.append(
                zeros(next(iter(self._names)), batch.samples, batch.passes, sum(sizes))
            )
        columns = self._parts[-1][:, batch.index].split(sizes, dim=1)
        for parameter, out in zip(self._names, columns, strict=True):
            if parameter in batch.gradients:
                for part, rows in batch.gradients[parameter].row_parts():
                    out[part] = rows


class SampleNorms(GradientStatistic):
    """This collects the L2 norm, not squared, of each sample's share of `.grad`.

    A layer's gradients are formed only where that is cheaper than `Σ (A Aᵀ ⊙ B Bᵀ)`, and then a
    few at a time.
    """

    _one_pass = True

    def __init__(self) -> None:
        self._squares: dict[Tensor, list[Tensor]] = {}

    def result(self) -> Tensor:
        """Return the norms over all the parameters, `[N]`."""
        first, *others = (torch.cat(self._squares[parameter]) for _, parameter in self._named())
        return sum((other.to(first.device) for other in others), first).sqrt()

    def by_parameter(self) -> dict[str, Tensor]:
        """Return `[N]` norms under each parameter's name."""
        return {name: torch.cat(self._squares[p]).sqrt() for name, p in self._named()}

    def _absorb(self, batch: Batch) -> None:
        for parameter in self._names:
            gradients = batch.gradients.get(parameter)
            squares = gradients.squared_norms() if gradients else zeros(parameter, batch.samples)
            self._squares.setdefault(parameter, []).append(squares)


class DotProducts(GradientStatistic):
    """This collects `g[m] · g[n]` for all pairs of samples, in the same batch or not.

    It keeps every gradient; as `b` and `a` where a weight is used once in a sample.
    """

    _one_pass = True

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        super().__init__(max_bytes=max_bytes)
        self._batches: list[tuple[int, dict[Tensor, _Vectors]]] = []

    def result(self) -> Tensor:
        """Return the dot products over all the parameters, `[N, N]`."""
        (_, first), *_ = self._named()
        sizes = [size for size, _ in self._batches]
        total = zeros(first, sum(sizes), sum(sizes))
        for band, (_, left) in zip(total.split(sizes), self._batches, strict=True):
            for tile, (_, right) in zip(band.split(sizes, dim=1), self._batches, strict=True):
                for parameter in (p for p in left if p in right):
                    tile += _dots(left[parameter], right[parameter]).to(tile)
        return total

    def _bytes(self, batch: Batch) -> int:
        held = sum(x.nbytes for _, kept in self._batches for xs in kept.values() for x in xs)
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


def _dots(left: _Vectors, right: _Vectors) -> Tensor:
    if [x.shape[1] for x in left] != [y.shape[1] for y in right]:
        left, right = (
            side if len(side) == 1 else (torch.einsum("ni,nj->nij", *side).flatten(1),)
            for side in (left, right)
        )
    first, *others = (x @ y.T for x, y in zip(left, right, strict=True))
    return math.prod(others, start=first)
