"""Sums over the samples of their gradients' squares, or of their outer products."""

from dataclasses import replace

import torch
from torch import Tensor

from kfacopt.devices import working_dtype, zeros
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import MAX_BYTES, GradientStatistic, entry_bytes


class Diagonal(GradientStatistic):
    """This sums `g²` over samples and passes: the diagonal of the GGN, JᵀJ or empirical Fisher."""

    def __init__(self) -> None:
        self._squares: dict[Tensor, Tensor] = {}

    def result(self) -> dict[str, Tensor]:
        return {name: _total(self._squares, p).clone() for name, p in self._named()}

    def _absorb(self, batch: Batch) -> None:
        for parameter, gradients in batch.gradients.items():
            self._squares[parameter] = gradients.squared_sum(self._squares.get(parameter))


class SecondMoment(Diagonal):
    """This collects the sum `Σₙ g[n]²`, as BackPACK does. Under a mean loss g includes the 1/N."""

    _one_pass = True


class Variance(SecondMoment):
    """This collects the variance of `g[n]` over the samples, dividing by N, as BackPACK does.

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


class Blocks(GradientStatistic):
    """This sums `vec(g) vec(g)ᵀ` over samples and passes: a diagonal block for each parameter."""

    def __init__(self, *, max_bytes: float = MAX_BYTES) -> None:
        super().__init__(max_bytes=max_bytes)
        self._sums: dict[Tensor, Tensor] = {}

    def result(self) -> dict[str, Tensor]:
        """Return `[P, P]` under each parameter's name, for its entries in row-major order."""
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


def _total(sums: dict[Tensor, Tensor], parameter: Tensor) -> Tensor:
    total = sums.get(parameter)
    return zeros(parameter, *parameter.shape) if total is None else total.view(parameter.shape)
