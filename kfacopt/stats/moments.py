"""Sums of squared per-sample gradients, entry by entry. Each result has its parameter's shape."""

from dataclasses import replace

import torch
from torch import Tensor

from kfacopt.devices import working_dtype, zeros
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import GradientStatistic


class Diagonal(GradientStatistic):
    """`Σ g²` over samples and passes: the diagonal of the GGN, JᵀJ or the empirical Fisher."""

    def __init__(self) -> None:
        self._squares: dict[Tensor, Tensor] = {}

    def result(self) -> dict[str, Tensor]:
        return {name: _total(self._squares, p).clone() for name, p in self._named()}

    def _absorb(self, batch: Batch) -> None:
        for parameter, gradients in batch.gradients.items():
            self._squares[parameter] = gradients.squared_sum(self._squares.get(parameter))


class SecondMoment(Diagonal):
    """`Σₙ g[n]²`, a sum and not a mean, as in BackPACK. Under a mean loss g includes the 1/N."""

    _one_pass = True


class Variance(SecondMoment):
    """The variance of `g[n]` over the samples, dividing by N, as in BackPACK.

    Its sums are in float64, since it is the difference of two that may be nearly equal.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[Tensor, Tensor] = {}
        self._samples = 0

    def result(self) -> dict[str, Tensor]:
        result, count = {}, max(1, self._samples)
        for name, p in self._named():
            variance = _total(self._squares, p) / count - (_total(self._sums, p) / count) ** 2
            result[name] = variance.clamp_min(0).to(working_dtype(p))
        return result

    def _absorb(self, batch: Batch) -> None:
        for p, gradients in batch.gradients.items():
            wide = gradients if p.is_mps else replace(gradients, dtype=torch.float64)
            self._squares[p] = wide.squared_sum(self._squares.get(p))
            ones = torch.ones(batch.samples, device=p.device)
            self._sums[p] = wide.weighted_sum(ones, self._sums.get(p))
        self._samples += batch.samples


def _total(sums: dict[Tensor, Tensor], parameter: Tensor) -> Tensor:
    found = sums.get(parameter)
    return zeros(parameter, *parameter.shape) if found is None else found.view(parameter.shape)
