"""Sums of squared per-sample gradients, entry by entry. Each result has its parameter's shape."""

import torch
from torch import Tensor

from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import GradientStatistic, zeros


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
    """The variance of `g[n]` over the samples, dividing by N, as in BackPACK."""

    def __init__(self) -> None:
        super().__init__()
        self._sums: dict[Tensor, Tensor] = {}
        self._samples = 0

    def result(self) -> dict[str, Tensor]:
        count = max(1, self._samples)
        return {
            name: (
                _total(self._squares, p) / count - (_total(self._sums, p) / count) ** 2
            ).clamp_min(0)
            for name, p in self._named()
        }

    def _absorb(self, batch: Batch) -> None:
        super()._absorb(batch)
        for parameter, gradients in batch.gradients.items():
            ones = torch.ones(batch.samples, device=parameter.device)
            self._sums[parameter] = gradients.weighted_sum(ones, self._sums.get(parameter))
        self._samples += batch.samples


def _total(sums: dict[Tensor, Tensor], parameter: Tensor) -> Tensor:
    found = sums.get(parameter)
    return zeros(parameter, *parameter.shape) if found is None else found.view(parameter.shape)
