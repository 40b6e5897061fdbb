"""Private K-FAC: per-example gradients are whitened by factors that no private example touched.

The method is DP-KFC (arXiv 2605.13418).
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import contractions
from kfacopt.containers import call_model, logits_in, map_leaves
from kfacopt.devices import full_precision, working_dtype
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.cross_entropy import CrossEntropy
from kfacopt.estimation.decomposition import Eigen
from kfacopt.estimation.estimator import Estimator, oriented_pairs, sum_over_ranks
from kfacopt.estimation.factor import Factor, Kronecker, choose_structures, to_unit_mean
from kfacopt.estimation.hessian import curvature_vectors
from kfacopt.estimation.losses import known_loss
from kfacopt.isolation import seeded_streams
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call, Chunk, chunks
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import OneHot, Rows, dense, widened
from kfacopt.messages import check_count, check_number
from kfacopt.optim.options import MAX_FACTOR_DIM, MAX_PATCHES
from kfacopt.preconditioners.curvature import Eigenbasis, Power, refresh_together
from kfacopt.privacy.wrapped import Trainable
from kfacopt.samples.batch import Batch
from kfacopt.samples.factored import Factored
from kfacopt.samples.recorder import Recorder


class Whitener:
    """A whitener maps a matrix's gradient g to `L g R`, by damped inverse roots of BB and AA.

    Its gradients are laid out as the layer stores its weight, which keeps an embedding's as ids.
    """

    def __init__(self, matrix: WeightMatrix, roots: Kronecker) -> None:
        self.layer, self._matrix, (self._left, self._right) = matrix.layer, matrix, roots

    def from_calls(self, calls: Sequence[Call]) -> Factored:
        _, outputs, inputs = self.layer.shape
        dtype = working_dtype(self.layer.parameters[0])
        calls = [call for call in calls if call.positions]
        has_embedding = any(isinstance(call.layer, Embedding) for call in calls)
        positions = sum(call.positions for call in calls)
        if not has_embedding and outputs * inputs <= positions * (outputs + inputs):
            return Factored.explicit(torch.cat(list(map(self._whitened_product, chunks(calls)))))
        whole = oriented_pairs(self._matrix, [Chunk(call, slice(None), None) for call in calls])
        pairs = [(_times(b, self._left, outputs), _times(a, self._right, inputs)) for b, a in whole]
        return Factored([pair[::-1] if self.layer.transposed else pair for pair in pairs], dtype)

    def from_parameters(self, terms: Sequence[tuple[Tensor, Factored]], samples: int) -> Factored:
        """Return the matrix's whitened gradients, from its parameters' gradients in any form."""
        matrices = Batch([], samples, formed=terms).matrices(self.layer)
        return Factored.explicit(self._whitened(matrices))

    def unpack(self, flat: Tensor) -> dict[Tensor, Tensor]:
        """Return a flat sum of whitened gradients, split by parameter."""
        groups, outputs, inputs = self.layer.shape
        stored = flat.view(groups, *((inputs, outputs) if self.layer.transposed else (outputs, -1)))
        parts = self.layer.unpack(stored.mT if self.layer.transposed else stored)
        return dict(zip(self.layer.parameters, parts, strict=True))

    def _whitened_product(self, chunk_group: Sequence[Chunk]) -> Tensor:
        """Return `Bᵀ A`, whitened. With many positions that is cheaper than whitening B and A."""
        pairs = oriented_pairs(self._matrix, chunk_group)
        pairs = [(b, widened(a, self.layer.shape[2])) for b, a in pairs]  # a use may lack the bias
        return self._whitened(contractions.sample_gradients(pairs))

    def _whitened(self, matrices: Tensor) -> Tensor:
        _, outputs, inputs = self.layer.shape
        rows = dense(_times(matrices, self._right, inputs))
        columns = dense(_times(rows.mT, self._left, outputs))
        return columns if self.layer.transposed else columns.mT


class Whitening:
    """Whitening renews the factors every `interval` steps, from one public batch.

    Nothing about the private batches may reach the factors: not when they are renewed, nor the
    random numbers that they are made with, nor which rank holds which.
    """

    def __init__(
        self,
        batches: Iterable[Any] | Tensor,
        loss: str | nn.Module | None,
        class_dim: int | None,
        damping: float,
        interval: int,
    ) -> None:
        check_number("damping", damping, positive=True)
        check_count("whiten_every", interval)
        if not isinstance(batches, Iterable):
            raise TypeError(f"whiten must be an iterable of input batches, not {batches!r}.")
        if loss is None:
            raise ValueError('whiten= needs loss=, such as loss="cross_entropy".')
        self._loss = known_loss(loss, 1 if class_dim is None else class_dim)
        self._needs_class_dim = class_dim is None and isinstance(self._loss, CrossEntropy)
        self._batches = [batches] if isinstance(batches, Tensor | Mapping) else batches
        self.damping, self.interval, self._seed = damping, interval, torch.initial_seed()
        self._remaining: Iterator[Any] = iter(())
        self._batch: Any = None
        self.whiteners: dict[Tensor, Whitener] = {}

    def refit(self, trainable: Trainable, step: int, ranks: Ranks) -> None:
        """Estimate the factors again from the next public batch. Every rank must call this."""
        devices = trainable.devices
        with seeded_streams(hash((self._seed, step, ranks.rank)) % 2**63, devices):
            recorder = Recorder(trainable.model, trainable.names, trainable.layer_types)
            with closing(recorder):
                batch = self._public_pass(recorder, trainable.device)
            with full_precision(devices):
                estimators = {
                    matrix: _estimate(matrix, batch) for matrix in recorder.complete_matrices
                }
                sum_over_ranks(estimators.values(), ranks)
                self.whiteners = _whiteners(estimators, self.damping, ranks)

    def apply(self, batch: Batch) -> tuple[dict[Tensor, Factored], dict[Tensor, Whitener]]:
        """Return the batch's gradients, and the whitener of each that covers a whole matrix."""
        formed = {parameter for parameter, _ in batch.formed}
        whole = {k: w for k, w in self.whiteners.items() if formed.intersection(w.layer.parameters)}
        used = {
            key: self.whiteners[key]
            for key, calls in batch.by_matrix.items()
            if key in self.whiteners and key not in whole and any(call.positions for call in calls)
        }
        gradients = batch.gradients_without({c for key in used for c in batch.by_matrix[key]})
        for key, whitener in whole.items():
            terms = [(p, gradients.pop(p)) for p in whitener.layer.parameters if p in gradients]
            gradients[key] = whitener.from_parameters(terms, batch.samples)
        gradients |= {key: w.from_calls(batch.by_matrix[key]) for key, w in used.items()}
        return gradients, used | whole

    def _public_pass(self, recorder: Recorder, device: torch.device) -> Batch:
        if (batch := next(self._remaining, None)) is None:
            self._remaining = iter(self._batches)
            batch = next(self._remaining, self._batch)
        if batch is None:
            raise ValueError("whiten holds no batch.")
        self._batch = batch

        def moved(x: Any) -> Any:
            return x.to(device, copy=True) if isinstance(x, Tensor) else x

        # Whether autocast is on at this point could depend on the private batch.
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            inputs = batch[0] if isinstance(batch, list | tuple) else batch
            output = call_model(recorder.model, map_leaves(moved, inputs))
        if (logits := logits_in(output)) is None:
            raise ValueError(
                "whiten= needs the model to return its logits: a tensor, a .logits field or a "
                '"logits" key.'
            )
        if self._needs_class_dim and logits.dim() > 2:
            raise ValueError(
                f"The logits have shape {list(logits.shape)}. Pass class_dim= to say which axis "
                "holds the classes: -1 for a language model."
            )
        with full_precision([logits.device]):
            (signs,) = curvature_vectors(logits, 1, None)
            vector = self._loss.root(logits.detach(), None)(signs).to(logits.dtype)
        return Batch(recorder.send([logits], [vector], retain_graph=False), len(logits))


def _estimate(matrix: WeightMatrix, batch: Batch) -> Estimator:
    estimator = Estimator(matrix, choose_structures(matrix.layer, MAX_FACTOR_DIM))
    calls = batch.by_matrix.get(matrix.layer.parameters[0], ())
    for chunk_group in chunks(calls, lambda layer: 2 * MAX_PATCHES if layer.sliding else None):
        estimator.add_inputs(chunk_group)
        estimator.add_output_grads(chunk_group)
    return estimator


def _whiteners(
    estimators: Mapping[WeightMatrix, Estimator], damping: float, ranks: Ranks
) -> dict[Tensor, Whitener]:
    """Return a whitener for each matrix that has any curvature."""
    bases = list(map(Eigenbasis.of, estimators.values()))
    succeeded = refresh_together(dict.fromkeys(bases, Power()), ranks)
    whiteners: dict[Tensor, Whitener] = {}
    for matrix, basis, is_finite in zip(estimators, bases, succeeded, strict=True):
        eigens = basis.eigens()
        if not is_finite:
            raise ValueError(
                f"The factors of {matrix.layer.name!r} are not finite. Check the inputs in "
                "whiten=, and that the weights have not diverged."
            )
        if all(eigen.values.any() for eigen in eigens):
            layer = matrix.layer
            sides = zip(eigens, layer.shape[1:], strict=True)
            roots = (_root(eigen, damping, size, layer) for eigen, size in sides)
            whiteners[layer.parameters[0]] = Whitener(matrix, Kronecker(*roots))
    return whiteners


def _root(eigen: Eigen, damping: float, size: int, layer: Layer) -> Factor:
    """Return a factor's damped inverse root, scaled so that its rows keep their size.

    So each layer keeps its share of the bound. Any other share takes signal from the layers that
    have most of it, such as a new head, and leaves them the same noise.
    """
    values = to_unit_mean(eigen.values, size, layer)
    gain = (values.sum() / (values / (values + damping)).sum()).sqrt()
    scales = (values + damping).pow(-0.5).unsqueeze(2)
    return Factor.of(eigen.basis * scales @ eigen.basis.mT * gain)


def _times(rows: Rows, root: Factor, size: int) -> Rows:
    """Return rows of `size` features times the root, without the padding of a split side."""
    product = root.multiply_rows(rows)
    return product if isinstance(product, OneHot) else product[..., :size]
