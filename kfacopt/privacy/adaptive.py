"""Adaptive clipping (Andrew, Thakkar, McMahan and Ramaswamy, 2021)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kfacopt.privacy.noise import noise_like

_RATE = 0.2
"""The paper's learning rate for the bound's logarithm."""


@dataclass(frozen=True)
class AdaptiveClipping:
    """Moves the bound toward a quantile of the examples' norms, by a noised count of those within.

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
