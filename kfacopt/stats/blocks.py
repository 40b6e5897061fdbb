"""Each parameter's whole block of a curvature matrix."""

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import MAX_BYTES, GradientStatistic, entry_bytes


class Blocks(GradientStatistic):
    """`Σ vec(g) vec(g)ᵀ` over samples and passes."""

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        super().__init__(max_bytes=max_bytes)
        self._sums: dict[Tensor, Tensor] = {}

    def result(self) -> dict[str, Tensor]:
        """`[P, P]` under each parameter's name, for its entries in row-major order."""
        return {name: self._sums[parameter].clone() for name, parameter in self._named()}

    def _bytes(self, batch: Batch) -> int:
        return sum(p.numel() ** 2 * entry_bytes(p) for p in self._names)

    def _absorb(self, batch: Batch) -> None:
        for parameter in self._names:
            size = parameter.numel()
            if parameter not in self._sums:
                self._sums[parameter] = zeros(parameter, size, size)
            if (gradients := batch.gradients.get(parameter)) is not None:
                # No more rows at once than the block has, so they take no more memory than it.
                for index in torch.arange(batch.samples).split(max(size, 256)):
                    rows = gradients.of_samples(index).rows()
                    self._sums[parameter].addmm_(rows.T, rows)
