"""Reads `(inputs, targets)` pairs through a model and a loss."""

import inspect
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.containers import call_model, logits_in, map_leaves
from kfacopt.devices import working_dtype
from kfacopt.estimation.cross_entropy import CrossEntropy, NegativeLogLikelihood
from kfacopt.estimation.losses import LOSSES, known_loss
from kfacopt.stats.mean import mean_divisor

_QUIET_SECONDS = 5.0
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


class Peeked:
    """This exposes the first batch that is not empty, without dropping it from an iterator."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches, rest = batches, iter(batches)
        self.first = list(islice(filter(lambda batch: len(_checked_pair(batch)[1]), rest), 1))
        self._begun = [chain(self.first, rest)]

    def __iter__(self) -> Iterator[Any]:
        return self._begun.pop() if self._begun else iter(self._batches)

    def __length_hint__(self) -> int:
        return length_hint(self._batches)


def _checked_pair(batch: Any) -> list[Any]:
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and torch.is_tensor(batch[1])):
        raise ValueError(
            f"Each batch must be a pair (inputs, targets), not a {type(batch).__name__}. The "
            "inputs may be a dict of the model's keyword arguments."
        )
    return list(batch)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode and enable gradients, then restore both."""
    if torch.is_inference_mode_enabled():
        raise RuntimeError("Curvature needs gradients. Call this outside torch.inference_mode().")
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward in eval mode
                stack.callback(setattr, module, "dropout", module.dropout)
                module.train().dropout = 0.0
        stack.enter_context(torch.enable_grad())
        yield


def outputs(
    model: nn.Module, batches: Iterable[Any], label: str | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the logits and targets of each batch that is not empty. A label shows progress."""
    device = next(model.parameters()).device
    for batch in with_progress(batches, label):
        inputs, target = map_leaves(
            lambda x: x.to(device) if torch.is_tensor(x) else x, _checked_pair(batch)
        )
        if not len(target):
            continue
        logits = logits_in(call_model(model, inputs))
        if logits is None or len(logits) != len(target):
            raise ValueError(
                "The model must return its logits, with a row for each target: a tensor, a .logits "
                'field or a "logits" key.'
            )
        yield logits, target.to(logits.device)


def with_progress(items: Iterable[Any], label: str | None) -> Iterator[Any]:
    """Yield the items, and show progress on the standard error after some seconds."""
    total, shown = f" of {size:,}" if (size := length_hint(items)) else "", False
    start = last = time.monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if label and (now := time.monotonic()) - last > (1 if shown else _QUIET_SECONDS):
            print(
                f"\r{label}: {count:,}{total} batches, {now - start:.0f} s", end="", file=sys.stderr
            )
            last, shown = now, True
    if shown:
        print(f"\r{label}: done in {time.monotonic() - start:.0f} s".ljust(60), file=sys.stderr)
