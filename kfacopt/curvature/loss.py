"""Describes the loss that an operator was fitted to."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.estimation.cross_entropy import CrossEntropy, NegativeLogLikelihood
from kfacopt.estimation.losses import LOSSES, known_loss
from kfacopt.stats.mean import mean_divisor

_OPTIONS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(["weight", "pos_weight"], Tensor.detach),
    **dict.fromkeys(["label_smoothing", "delta", "beta"], float),
    "ignore_index": int,
}


@dataclass
class DatasetLoss:
    """This describes a known loss over a data set, in a form that can be saved."""

    name: str
    options: dict[str, Any]
    """These are the arguments of the loss's module, except the reduction."""
    is_mean: bool
    class_dim: int | None
    unit: float = 1.0
    """What a mean divides by, for each example of the data set."""

    @classmethod
    def of(cls, loss: object, class_dim: int | None) -> "DatasetLoss":
        module = (known := known_loss(loss, class_dim)).module
        name = next(name for name, (kind, _, _) in LOSSES.items() if isinstance(module, kind))
        name = "nll" if isinstance(known, NegativeLogLikelihood) else name
        takes = inspect.signature(LOSSES[name][0]).parameters
        given = {key: getattr(module, key, None) for key in _OPTIONS if key in takes}
        # A NumPy number would not load with weights_only.
        options = {key: x if x is None else _OPTIONS[key](x) for key, x in given.items()}
        return cls(name, options, module.reduction == "mean", class_dim)

    def module(self, reduction: str, like: Tensor) -> nn.Module:
        options = {k: x.to(like) if isinstance(x, Tensor) else x for k, x in self.options.items()}
        return LOSSES[self.name][0](reduction=reduction, **options)

    def checked(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the target as the loss takes it. The first batch fixes the class axis."""
        if self.name not in ("cross_entropy", "nll"):
            if logits.shape != target.shape:  # the loss would broadcast them
                raise ValueError(
                    f"The targets have shape {list(target.shape)}, and the model's output "
                    f"{list(logits.shape)}. Give them the same."
                )
            self.class_dim = None
            return target.to(working_dtype(logits))
        target = target.to(working_dtype(logits)) if target.is_floating_point() else target.long()
        if self.class_dim is None:
            known = CrossEntropy(None, None, literal=True)
            known.settle_axis(logits, target)
            self.class_dim = known.class_dim
        return target

    def divisor(self, target: Tensor) -> float:
        """Return what a mean over this batch divides by."""
        return mean_divisor(LOSSES[self.name][0](**self.options), target, self.class_dim)

    def sample_losses(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the examples' losses, `[N]`, whose sum or mean over the data set is the loss."""
        x, y = logits.to(working_dtype(logits)), self.checked(logits, target)
        if self.class_dim is not None:
            x = x.movedim(self.class_dim, 1)
            y = y.movedim(self.class_dim, 1) if y.is_floating_point() else y
        terms: Tensor = self.module("none", x)(x, y)
        return terms.reshape(len(x), -1).sum(1) / self.unit
