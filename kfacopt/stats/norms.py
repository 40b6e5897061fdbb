"""The lengths of the per-sample gradients."""

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import GradientStatistic


class SampleNorms(GradientStatistic):
    """The L2 norm, not squared, of each sample's share of `.grad`.

    A layer's gradients are formed only where that is cheaper than `Σ (A Aᵀ ⊙ B Bᵀ)`, and then a
    few at a time.
    """

    _one_pass = True

    def __init__(self) -> None:
        self._squares: dict[Tensor, list[Tensor]] = {}

    def result(self) -> Tensor:
        """`[N]`, over all the parameters."""
        first, *others = (torch.cat(self._squares[parameter]) for _, parameter in self._named())
        return sum((other.to(first.device) for other in others), first).sqrt()

    def by_parameter(self) -> dict[str, Tensor]:
        """`[N]` under each parameter's name."""
        return {name: torch.cat(self._squares[p]).sqrt() for name, p in self._named()}

    def _absorb(self, batch: Batch) -> None:
        for parameter in self._names:
            gradients = batch.gradients.get(parameter)
            squares = gradients.squared_norms() if gradients else zeros(parameter, batch.samples)
            self._squares.setdefault(parameter, []).append(squares)
