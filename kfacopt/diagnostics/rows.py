"""Every per-sample gradient that is sent, as a row short enough to keep."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.estimation.hessian import random_signs
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import GradientStatistic, entry_bytes

WIDTH = 4093
"""The longest row. It is a prime, so that folding a weight does not stack its columns."""


class Rows(GradientStatistic):
    """`[M, d]` for each layer, with a row for each sample and pass. `Σ g gᵀ` is `RᵀR`.

    A parameter of more than `WIDTH` entries is sketched: multiplied by fixed random signs, folded
    to that width, and given back its exact norm. A cosine then has an error of about 1/64.
    """

    def __init__(self, layers: Mapping[str, Sequence[Tensor]], max_bytes: float) -> None:
        super().__init__(max_bytes=max_bytes)
        self._layers = layers
        self._parts: dict[Tensor, list[Tensor]] = {}
        self._squares: dict[Tensor, Tensor] = {}
        self._rows = 0

    def pop(self, layer: str) -> Tensor:
        return torch.cat([torch.cat(self._parts.pop(p)) for p in self._layers[layer]], dim=1)

    def diagonal(self, parameter: Tensor) -> Tensor:
        """`Σ g²`, exact, in the parameter's shape."""
        return self._squares[parameter].view(parameter.shape)

    def _bytes(self, batch: Batch) -> int:
        rows = self._rows + batch.samples * (batch.passes - batch.index)
        return rows * sum(min(p.numel(), WIDTH) * entry_bytes(p) for p in self._names)

    def _absorb(self, batch: Batch) -> None:
        self._rows += batch.samples
        for index, p in enumerate(self._names):
            if p not in self._parts:
                self._parts[p], self._squares[p] = [], zeros(p, p.numel())
            if (gradients := batch.gradients.get(p)) is None:
                self._parts[p].append(zeros(p, batch.samples, min(p.numel(), WIDTH)))
                continue
            gradients.squared_sum(self._squares[p])
            if p.numel() <= WIDTH:
                self._parts[p].append(gradients.rows())
            else:
                generator = torch.Generator(p.device).manual_seed(index)
                signs = random_signs(self._squares[p], generator)
                self._parts[p] += [_sketch(rows, signs) for _, rows in gradients.row_parts()]


def _sketch(rows: Tensor, signs: Tensor) -> Tensor:
    norms, whole = rows.norm(dim=1, keepdim=True), rows.shape[1] // WIDTH * WIDTH
    rows *= signs
    folded = rows[:, :whole].unflatten(1, (-1, WIDTH)).sum(1)
    folded[:, : rows.shape[1] - whole] += rows[:, whole:]
    return F.normalize(folded, eps=torch.finfo(rows.dtype).tiny) * norms
