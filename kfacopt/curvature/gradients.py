"""Reads examples' gradients, and products with the true GGN, in an operator's coordinates."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from kfacopt import stats
from kfacopt.curvature.data import Reader, evaluating, split, with_progress
from kfacopt.curvature.loss import DatasetLoss
from kfacopt.curvature.operator import Operator
from kfacopt.devices import full_precision, zeros
from kfacopt.estimation.hessian import MAX_EXACT_PASSES
from kfacopt.layers.discovery import LayerTypes, unwrap
from kfacopt.samples.batch import Batch
from kfacopt.samples.factored import Factored
from kfacopt.samples.replay import plain_kernels
from kfacopt.stats.collection import collection_of
from kfacopt.stats.statistic import GradientStatistic


class GradientReader(GradientStatistic):
    """This reads batches through the model and the loss that an operator was fitted to.

    Vectors are the rows of a tensor `[K, P]`, with the parameters in the operator's order.
    """

    def __init__(self, G: Operator, model: nn.Module, progress: bool) -> None:
        named: dict[str, Tensor] = dict(model.named_parameters())
        for name, shape in G._shapes.items():
            if name not in named or named[name].shape != shape or not named[name].requires_grad:
                raise ValueError(f"The model has no trainable {name!r} of shape {list(shape)}.")
        self.parameters = [named[name] for name in G.names]
        self._model, self._reader, self._progress = model, Reader(model), progress
        self._loss = DatasetLoss(**G._loss)
        self._receive: Callable[[Batch], None]

    @classmethod
    @contextmanager
    def open(
        cls, G: Operator, model: nn.Module | None, layer_types: LayerTypes | None, progress: bool
    ) -> Iterator["GradientReader"]:
        if (model := G.model if model is None else unwrap(model)) is None:
            raise ValueError("A loaded operator does not hold its model. Pass model=.")
        reader = cls(G, model, progress)
        with stats.collect(model, reader, only=G.names, layer_types=layer_types), evaluating(model):
            yield reader

    def zeros(self, count: int) -> Tensor:
        return zeros(self.parameters[0], count, sum(p.numel() for p in self.parameters))

    def batches(
        self, batches: Iterable[Any], measure: Any = None, label: str | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Yield each batch's gradients, with the losses or measures that they are of."""
        for logits, target in self._outputs(batches, label):
            values = (measure or self._loss.sample_losses)(logits, target)
            if not (isinstance(values, Tensor) and values.numel() == len(logits)):
                raise ValueError(
                    f"measure must return one number for each of {len(logits)} queries."
                )
            if not values.isfinite().all():
                raise ValueError("An example's loss is not finite. Check the inputs and weights.")
            reached = [Batch([], len(logits))]  # in case it reaches no trainable parameter
            self._receive = reached.append
            if values.requires_grad:
                stats.backward_loss(values.sum())
            yield reached.pop(), values.detach()

    def rows(
        self,
        batches: Iterable[Any],
        step: int,
        measure: Any = None,
        wanted: range = range(sys.maxsize),
        label: str | None = None,
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield the wanted examples' gradients, `step` at a time, each with its span in them."""
        end = 0
        for given in with_progress(batches, label if self._progress else None):
            start, end = end, end + len(split(given)[1])
            here = range(max(start, wanted.start), min(end, wanted.stop))
            for batch, _ in self.batches([given] if here else [], measure):
                for index in torch.tensor(here, device="cpu").split(step):
                    rows, first = self.zeros(len(index)), int(index[0]) - wanted.start
                    for part, gradients in self._by_parameter(rows, batch):
                        with full_precision([part.device]):
                            part.copy_(gradients.of_samples(index - start).rows())
                    yield slice(first, first + len(index)), rows

    def products(self, vectors: Tensor, batch: Batch) -> Tensor:
        """Return `[K, N]`, the inner product of each vector with each example's gradient."""
        total = vectors.new_zeros(len(vectors), batch.samples)
        with full_precision([vectors.device]):
            for part, gradients in self._by_parameter(vectors, batch):
                total += gradients.products(part.to(gradients.device, gradients.dtype)).to(total)
        return total

    def ggn_times(self, batches: Iterable[Any], vectors: Tensor) -> Tensor:
        """Return the vectors times the exact GGN of the loss over the batches."""
        total, divisor = torch.zeros_like(vectors), 0.0

        def add_outer_products(batch: Batch) -> None:
            weights = self.products(vectors, batch)
            for part, gradients in self._by_parameter(total, batch):
                for span, rows in gradients.row_parts():
                    part.addmm_(weights[:, span], rows.to(part))

        self._receive = add_outer_products
        # The fused kernels of attention and of recurrent layers have no second derivative.
        with sdpa_kernel(SDPBackend.MATH), plain_kernels(self._model):
            for logits, target in self._outputs(batches, "Refining"):
                loss = self._loss.module("sum", logits)
                divisor += self._loss.divisor(target)
                # One way takes a pass for each output, and the other some for each vector.
                has_few_outputs = logits[0].numel() <= min(len(vectors), MAX_EXACT_PASSES)
                if logits.requires_grad and has_few_outputs:
                    stats.backward_ggn(logits, loss, target=target, class_dim=self._loss.class_dim)
                elif logits.requires_grad:
                    self._add_by_autograd(total, vectors, logits, target)
        return total.div_(divisor or 1) if self._loss.is_mean else total

    def _add_by_autograd(
        self, total: Tensor, vectors: Tensor, logits: Tensor, target: Tensor
    ) -> None:
        """Add `Jᵀ H J v` for each vector. `Jᵀu` is linear in u, and its derivative gives `J v`."""
        grad = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)
        u, z = torch.zeros_like(logits, requires_grad=True), logits.detach().requires_grad_()
        loss = replace(self._loss, name=self._loss.name.replace("nll", "cross_entropy"), unit=1.0)
        (slope,) = grad(loss.sample_losses(z, target).sum(), z, create_graph=True)
        backward = collection_of(self._model).engine.backward
        with backward.sending([logits.grad_fn]), backward.paused():
            pulled = grad(logits, self.parameters, u, create_graph=True)
            flat = torch.cat([x.to_dense().flatten().to(total) for x in pulled])
            for vector, row in zip(vectors, total, strict=True):
                parts = grad(logits, self.parameters, grad(slope, z, grad(flat, u, vector)))
                row += torch.cat([x.to_dense().flatten().to(row) for x in parts])

    def _absorb(self, batch: Batch) -> None:
        self._receive(batch)

    def _outputs(
        self, batches: Iterable[Any], label: str | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        return self._reader.outputs(batches, self._loss, label if self._progress else None)

    def _by_parameter(self, vectors: Tensor, batch: Batch) -> Iterator[tuple[Tensor, Factored]]:
        """Yield the vectors' columns for each parameter that was reached, with its gradients."""
        parts = vectors.split([p.numel() for p in self.parameters], dim=1)
        for parameter, part in zip(self.parameters, parts, strict=True):
            if parameter in batch.gradients:
                yield part, batch.gradients[parameter]
