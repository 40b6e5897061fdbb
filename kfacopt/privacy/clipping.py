"""Cuts each example's gradient to a bound and adds the results up. The bound may adapt."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kfacopt.messages import check_number
from kfacopt.privacy.noise import noise_like
from kfacopt.privacy.wrapped import Trainable
from kfacopt.samples.factored import Factored


class Bounds:
    """One bound for the whole model, or one for each of several modules."""

    def __init__(self, max_norm: float | Mapping[str, float], trainable: Trainable) -> None:
        model = trainable.model
        given = max_norm if isinstance(max_norm, Mapping) else {"": max_norm}
        modules = {name for name, _ in model.named_modules(remove_duplicate=False)}
        for name, bound in given.items():
            if name not in modules:
                raise ValueError(f"max_norm names {name!r}, which is no module of the model.")
            check_number(f"max_norm[{name!r}]" if name else "max_norm", bound, positive=True)
        self.of_module = {name: float(bound) for name, bound in given.items()}
        self._model = model
        self._owners: dict[Tensor, str] = {}
        for parameter in trainable.names:
            self.owner(parameter)

    @property
    def total(self) -> float:
        """The most that one example can add to the sum."""
        return math.hypot(*self.of_module.values())

    def times(self, factor: float) -> "Bounds":
        scaled = copy.copy(self)
        scaled.of_module = {name: bound * factor for name, bound in self.of_module.items()}
        return scaled

    def owner(self, parameter: Tensor) -> str:
        """The innermost of the modules that holds the parameter."""
        if parameter not in self._owners:
            for name in sorted(self.of_module, key=len):
                self._owners |= dict.fromkeys(self._model.get_submodule(name).parameters(), name)
        if parameter not in self._owners:
            name = next(name for name, p in self._model.named_parameters() if p is parameter)
            raise ValueError(
                f"max_norm has no bound for {name!r}. Name its module, or give the key '' for all "
                "that the other keys leave."
            )
        return self._owners[parameter]


def clipped_sums(
    gradients: Mapping[Tensor, Factored], losses: Tensor, bounds: Bounds, scale: float
) -> tuple[dict[Tensor, Tensor], Tensor]:
    """`scale · Σₙ min(1, C / ‖g[n]‖) g[n]`, flat, from the same tensors that give the norms.

    Also, how many examples were within every bound.
    An example whose loss or gradient is not finite counts as zero.
    """
    squares: dict[str, Tensor] = {}
    for key, own in gradients.items():
        owner, square = bounds.owner(key), own.squared_norm_bounds().to(losses.device)
        squares[owner] = squares[owner] + square if owner in squares else square
    finite = torch.stack([x.isfinite() for x in (losses, *squares.values())]).all(0)
    within = [square <= bounds.of_module[owner] ** 2 for owner, square in squares.items()]
    unclipped = torch.stack([finite, *within]).all(0).sum()
    if not finite.all():
        # A weight of zero would leave a NaN a NaN.
        kept = finite.nonzero().flatten()
        gradients = {key: own.of_samples(kept.cpu()) for key, own in gradients.items() if len(kept)}
        squares = {owner: square[kept] for owner, square in squares.items()}
    weights = {
        owner: (bounds.of_module[owner] / square.sqrt()).clamp_max_(1).mul_(scale)
        for owner, square in squares.items()
    }
    sums = {key: own.weighted_sum(weights[bounds.owner(key)]) for key, own in gradients.items()}
    return sums, unclipped


_RATE = 0.2
"""The paper's learning rate for the bound's logarithm."""


@dataclass(frozen=True)
class AdaptiveClipping:
    """Moves the bound toward a quantile of the examples' norms, by a noised count of those within.

    The method is that of Andrew, Thakkar, McMahan and Ramaswamy (2021).
    An example adds ±1/2 to that count, whose noise has deviation s. With a multiplier of
    `(z⁻² − (2s)⁻²)^-½` on the gradient, the two together cost what the multiplier z alone would.
    """

    quantile: float
    expected_batch_size: float

    def gradient_noise(self, multiplier: float) -> float:
        return multiplier and (multiplier**-2 - (2 * self._deviation(multiplier)) ** -2) ** -0.5

    def noised_count(self, unclipped: Tensor | int, examples: int, multiplier: float) -> float:
        """Return how many more examples than half are within the bound, plus noise."""
        deviation, like = multiplier and self._deviation(multiplier), torch.empty(1, device="cpu")
        noise = noise_like([like], deviation, secure=True)[like]
        return int(unclipped) - examples / 2 + float(noise)

    def factor(self, count: float) -> float:
        """What multiplies the bound, given the sum of all ranks' counts."""
        share = min(max(count / self.expected_batch_size + 0.5, -1), 2)
        return math.exp(-_RATE * (share - self.quantile))

    def _deviation(self, multiplier: float) -> float:
        """The paper's, but enough to raise the gradient's noise by no more than 3.3%."""
        return max(self.expected_batch_size / 20, 2 * multiplier)
