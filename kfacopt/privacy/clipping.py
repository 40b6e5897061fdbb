"""Clips each example's gradient to a bound and sums the results. The bound may adapt."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kfacopt.messages import check_number
from kfacopt.privacy.noise import noise_like
from kfacopt.privacy.wrapped import Trainable
from kfacopt.samples.factored import Factored

_LEARNING_RATE = 0.2
"""Adaptive clipping's learning rate for the bound's logarithm, from Andrew et al. (2021)."""


class Bounds:
    """Bounds hold `max_norm`: one for the whole model, or one for each of several modules."""

    def __init__(self, max_norm: float | Mapping[str, float], trainable: Trainable) -> None:
        self._model = trainable.model
        given = max_norm if isinstance(max_norm, Mapping) else {"": max_norm}
        modules = {name for name, _ in self._model.named_modules(remove_duplicate=False)}
        for name, bound in given.items():
            if name not in modules:
                raise ValueError(f"max_norm names {name!r}, which is no module of the model.")
            check_number(f"max_norm[{name!r}]" if name else "max_norm", bound, positive=True)
        self.by_module = {name: float(bound) for name, bound in given.items()}
        self._modules: dict[Tensor, str] = {}
        for parameter in trainable.names:
            self.module_of(parameter)  # to raise now if one has no bound

    @property
    def total(self) -> float:
        """The sensitivity: the largest norm that one example can add to the sum."""
        return math.hypot(*self.by_module.values())

    def scale(self, factor: float) -> None:
        self.by_module = {name: bound * factor for name, bound in self.by_module.items()}

    def module_of(self, parameter: Tensor) -> str:
        """Return the name of the innermost module that has a bound and holds the parameter."""
        if parameter not in self._modules:
            for name in sorted(self.by_module, key=len):
                self._modules |= dict.fromkeys(self._model.get_submodule(name).parameters(), name)
        if parameter not in self._modules:
            name = next(name for name, p in self._model.named_parameters() if p is parameter)
            raise ValueError(
                f"max_norm has no bound for {name!r}. Name its module, or give the key '' for all "
                "that the other keys leave."
            )
        return self._modules[parameter]


def clipped_sums(
    gradients: Mapping[Tensor, Factored], losses: Tensor, bounds: Bounds, scale: float
) -> tuple[dict[Tensor, Tensor], Tensor]:
    """Return the flat sums of the clipped gradients, and how many examples needed no clipping.

    Each is `scale · Σₙ min(1, C / ‖g[n]‖) g[n]`, from the same tensors that give the norms.
    An example whose loss or gradient is not finite counts as zero.
    """
    squares: dict[str, Tensor] = {}
    for key, gradient in gradients.items():
        module, square = bounds.module_of(key), gradient.squared_norm_bounds().to(losses.device)
        squares[module] = squares[module] + square if module in squares else square
    finite = torch.stack([x.isfinite() for x in (losses, *squares.values())]).all(0)
    within = [square <= bounds.by_module[module] ** 2 for module, square in squares.items()]
    unclipped = torch.stack([finite, *within]).all(0).sum()
    if not finite.all():
        # A weight of zero would leave a NaN a NaN.
        kept = finite.nonzero().flatten()
        gradients = {key: g.of_samples(kept.cpu()) for key, g in gradients.items() if len(kept)}
        squares = {module: square[kept] for module, square in squares.items()}
    weights = {
        module: (bounds.by_module[module] / square.sqrt()).clamp_max_(1).mul_(scale)
        for module, square in squares.items()
    }
    sums = {key: g.weighted_sum(weights[bounds.module_of(key)]) for key, g in gradients.items()}
    return sums, unclipped


@dataclass(frozen=True)
class AdaptiveClipping:
    """Adaptive clipping moves the bound toward a quantile of the examples' norms.

    It counts those within the bound, as in Andrew, Thakkar, McMahan and Ramaswamy (2021).
    An example adds ±1/2 to that count, whose noise has deviation s. With a multiplier of
    `(z⁻² − (2s)⁻²)^-½` on the gradient, the two together cost what the multiplier z alone would.
    """

    quantile: float
    expected_batch_size: float

    def gradient_noise(self, multiplier: float) -> float:
        return multiplier and (multiplier**-2 - (2 * self._count_std(multiplier)) ** -2) ** -0.5

    def noised_count(self, unclipped: Tensor | int, examples: int, multiplier: float) -> float:
        """Return how many more examples than half are within the bound, plus noise."""
        deviation, like = multiplier and self._count_std(multiplier), torch.empty(1, device="cpu")
        noise = noise_like([like], deviation, secure=True)[like]
        return int(unclipped) - examples / 2 + float(noise)

    def factor(self, count: float) -> float:
        """Return the factor that multiplies the bound, given the sum of all ranks' counts."""
        share = min(max(count / self.expected_batch_size + 0.5, -1), 2)
        return math.exp(-_LEARNING_RATE * (share - self.quantile))

    def _count_std(self, multiplier: float) -> float:
        """Return s: the paper's, or more if the gradient's noise would rise by over 3.3%."""
        return max(self.expected_batch_size / 20, 2 * multiplier)
