"""Reads `(inputs, targets)` pairs through a model and a loss."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from operator import length_hint
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.engine.outputs import logits_in
from kfacopt.estimation.losses import LOSSES, CrossEntropy, known_loss
from kfacopt.inputs import call_model, map_leaves

_QUIET_SECONDS = 5.0


class Objective:
    """A known loss, in a form that can be saved.

    Args:
        options: Those of its module, but for the reduction.
    """

    def __init__(
        self, name: str, options: dict[str, Any], is_mean: bool, class_dim: int | None
    ) -> None:
        self.name, self.options, self.is_mean, self.class_dim = name, options, is_mean, class_dim

    @classmethod
    def of(cls, loss: object, class_dim: int | None) -> "Objective":
        module = known_loss(loss, class_dim).module  # NLLLoss has become cross-entropy
        name = next(name for name, (kind, _, _) in LOSSES.items() if isinstance(module, kind))
        keys = "weight", "pos_weight", "ignore_index", "label_smoothing", "delta", "beta"
        options = {key: getattr(module, key) for key in keys if hasattr(module, key)}
        return cls(name, options, module.reduction == "mean", class_dim)

    def module(self, reduction: str, like: Tensor) -> nn.Module:
        options = {k: x.to(like) if isinstance(x, Tensor) else x for k, x in self.options.items()}
        return LOSSES[self.name][0](reduction=reduction, **options)

    def settle_axis(self, logits: Tensor, target: Tensor) -> None:
        """The first batch decides it for all."""
        if self.class_dim is None and self.name == "cross_entropy":
            described = CrossEntropy(None, None, literal=True)
            described.settle_axis(logits, target)
            self.class_dim = described.class_dim

    def divisors(self, logits: Tensor, target: Tensor) -> Tensor:
        """`[N]`: what each example adds to the number that a mean divides by."""
        if self.class_dim is None or self.name != "cross_entropy":
            return logits.new_full([len(logits)], logits[0].numel(), dtype=torch.float64)
        if target.is_floating_point():
            return logits.new_full(
                [len(logits)],
                logits[0].numel() // logits.shape[self.class_dim],
                dtype=torch.float64,
            )
        counted, weight = target != self.options["ignore_index"], self.options["weight"]
        terms = counted if weight is None else weight.to(target.device)[target * counted] * counted
        return terms.reshape(len(logits), -1).sum(1).double()

    def each(self, logits: Tensor, target: Tensor) -> Tensor:
        """`[N]`: the loss of each example, as it would be in a batch of its own."""
        self.settle_axis(logits, target)
        x, y = logits.to(torch.promote_types(logits.dtype, torch.float32)), target
        if self.name == "cross_entropy" and self.class_dim is not None:
            x = x.movedim(self.class_dim, 1)
            y = y.movedim(self.class_dim, 1) if y.is_floating_point() else y
        terms = self.module("none", x)(x, y.to(x.dtype) if y.is_floating_point() else y)
        totals: Tensor = terms.reshape(len(x), -1).sum(1)
        divisors = self.divisors(logits, target).to(totals) if self.is_mean else totals.new_ones(())
        return totals / divisors.where(divisors > 0, 1)


class Peeked:
    """The same batches, with the first that is not empty at hand. Looking costs a stream none."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches, rest = batches, iter(batches)
        self.first = list(islice(filter(lambda batch: len(_checked(batch)[1]), rest), 1))
        self._begun = [chain(self.first, rest)]

    def __iter__(self) -> Iterator[Any]:
        return self._begun.pop() if self._begun else iter(self._batches)

    def __length_hint__(self) -> int:
        return length_hint(self._batches)


def _checked(batch: Any) -> list[Any]:
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and torch.is_tensor(batch[1])):
        raise ValueError(
            f"Each batch must be a pair (inputs, targets), not a {type(batch).__name__}. The "
            "inputs may be a dict of the model's keyword arguments."
        )
    return list(batch)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode, with gradients."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.RNNBase) and not module.dropout:
                module.train()  # cuDNN has no backward in eval mode
        stack.enter_context(torch.enable_grad())
        yield


def outputs(
    model: nn.Module, batches: Iterable[Any], label: str | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The logits and targets of each batch that is not empty. With a label, it shows progress."""
    device = next(model.parameters()).device
    for batch in with_progress(batches, label):
        inputs, target = map_leaves(
            lambda x: x.to(device) if torch.is_tensor(x) else x, _checked(batch)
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
    """On the standard error, once it has taken some seconds."""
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
