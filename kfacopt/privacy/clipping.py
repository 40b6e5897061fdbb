"""Each example's gradient is cut to a bound, and the results are added up."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from kfacopt.messages import check_number
from kfacopt.privacy.trainable import Trainable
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
