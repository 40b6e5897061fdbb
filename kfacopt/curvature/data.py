"""Reads a data set's batches, as users have them, through a model."""

import inspect
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, pairwise
from operator import length_hint
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import data

from kfacopt.containers import call_model, logits_in, map_leaves
from kfacopt.curvature.loss import DatasetLoss
from kfacopt.devices import working_dtype
from kfacopt.estimation.cross_entropy import IGNORE_INDEX, next_token_labels

_QUIET_SECONDS = 5.0
_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler
_UNORDERED = (
    "The loader's sampler picks examples in an order of its own, so a score's place would not "
    "identify its example. Pass a DataLoader of a Subset, with shuffle=False."
)


def split(batch: Any) -> tuple[Any, Tensor]:
    """Return the inputs and targets of a pair, or of a Hugging Face dict with `labels`."""
    if isinstance(batch, Mapping) and "labels" in batch:
        batch = {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    if not (isinstance(batch, list | tuple) and len(batch) == 2 and torch.is_tensor(batch[1])):
        raise ValueError(
            f'Each batch must be a pair (inputs, targets) or a dict with "labels", not this '
            f"{type(batch).__name__}. A pair's inputs may be a dict of the model's arguments."
        )
    return batch[0], batch[1]


class Reader:
    """A reader turns batches into the inputs and targets that one model and its loss take."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._device = model, next(model.parameters()).device
        self._is_causal: bool | None = None
        self.class_dim: int | None = None
        """This is -1 once a batch has shown Hugging Face's labels of tokens."""

    def pair(self, batch: Any) -> tuple[Any, Tensor]:
        """Return inputs and targets on the model's device, with a causal model's labels shifted."""
        inputs, target = map_leaves(
            lambda x: x.to(self._device) if torch.is_tensor(x) else x, split(batch)
        )
        named = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        if target.dim() != 2 or target.is_floating_point() or not len(target):
            return inputs, target
        ids, counted = named.get("input_ids"), target != IGNORE_INDEX
        is_copy = (
            torch.is_tensor(ids) and ids.shape == target.shape and (ids == target)[counted].all()
        )
        if isinstance(batch, Mapping):
            self.class_dim = -1
            if getattr(getattr(self._model, "config", None), "is_encoder_decoder", False):
                # The model makes its decoder's inputs from the labels.
                return named | {"labels": target}, target
        if (isinstance(batch, Mapping) or is_copy) and counted.any():
            if self._is_causal is None:
                self._is_causal = self._shifts_labels(named, target)
            target = next_token_labels(target) if self._is_causal else target
        return inputs, target

    def logits(self, inputs: Any, target: Tensor) -> Tensor:
        logits = logits_in(call_model(self._model, inputs))
        if logits is None or len(logits) != len(target):
            raise ValueError(
                "The model must return its logits, with a row for each target: a tensor, a .logits "
                'field or a "logits" key.'
            )
        is_one_number = isinstance(inputs, Mapping) and logits.shape == (*target.shape, 1)
        return logits.squeeze(-1) if is_one_number and target.is_floating_point() else logits

    def outputs(
        self, batches: Iterable[Any], loss: DatasetLoss, label: str | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits and targets of each batch that is not empty. A label shows progress."""
        for inputs, target in map(self.pair, with_progress(batches, label)):
            if len(target):
                logits = self.logits(inputs, target)
                loss.class_dim = loss.class_dim or self.class_dim
                yield logits, loss.checked(logits, target.to(logits.device))

    @torch.no_grad()
    def _shifts_labels(self, inputs: dict[str, Any], labels: Tensor) -> bool:
        """Return whether the model has a loss of its own, which is that of the next tokens."""
        try:
            inspect.signature(self._model.forward).bind(**inputs, labels=labels)
        except TypeError:
            return False
        output = self._model(**inputs, labels=labels)
        loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        logits = logits_in(output)
        if logits is None or loss is None or logits.shape[:-1] != labels.shape:
            return False
        rows = logits.flatten(0, 1).to(working_dtype(logits))
        same = F.cross_entropy(rows, labels.flatten())
        later = F.cross_entropy(rows, next_token_labels(labels).flatten())
        later, loss = later.nan_to_num(), loss.nan_to_num()  # a lone token has no next one
        return bool((later - loss).abs() < (same - loss).abs())


def in_order(batches: Iterable[Any]) -> Iterable[Any]:
    """Return the batches. If a `DataLoader` shuffles them, return one in its data set's order."""
    loader: Any = getattr(batches, "iterable", batches)  # under which tqdm keeps it
    if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
        return batches
    size, sampler = loader.batch_size, loader.sampler
    if size is None and loader.batch_sampler is not None:
        groups = [*(sampler := loader.batch_sampler)]
        size, indices = max(map(len, groups), default=1), [*chain(*groups)]
    else:
        indices = [*sampler]
    if indices and next(iter(sampler), None) is None:
        raise ValueError("The loader's sampler runs only once. Give it a list of indices.")
    # A few random picks, or a sampler's one whole batch, may look sorted.
    is_random = isinstance(getattr(sampler, "sampler", sampler), _RANDOM) or not loader.in_order
    if not is_random and all(first < second for first, second in pairwise(indices)):
        return batches
    if sorted(indices) != list(range(len(cast(Sized, loader.dataset)))):
        raise ValueError(_UNORDERED)
    keys = "collate_fn", "num_workers", "pin_memory", "worker_init_fn"
    return data.DataLoader(loader.dataset, size, **{key: getattr(loader, key) for key in keys})


class Peeked:
    """This exposes the first batch that is not empty, without dropping it from an iterator."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches, rest = batches, iter(batches)
        self.first = list(islice(filter(lambda batch: len(split(batch)[1]), rest), 1))
        self._begun = [chain(self.first, rest)]

    def __iter__(self) -> Iterator[Any]:
        return self._begun.pop() if self._begun else iter(self._batches)

    def __length_hint__(self) -> int:
        return length_hint(self._batches)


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
