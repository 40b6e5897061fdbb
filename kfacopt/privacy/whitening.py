"""Private K-FAC: per-example gradients are whitened by factors that no private example touched."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import contractions
from kfacopt.arguments import check_count, check_number
from kfacopt.contractions import Pair
from kfacopt.distributed.decompositions import decompose_together
from kfacopt.distributed.ranks import Ranks
from kfacopt.engine.losses import CrossEntropy, known_loss, random_signs
from kfacopt.engine.outputs import logits_in
from kfacopt.isolation import own_stream
from kfacopt.layers.call import Call, Chunk, chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import OneHot, Rows, dense, widened
from kfacopt.optim.settings import MAX_PATCHES
from kfacopt.precision import full_precision, working_dtype
from kfacopt.preconditioners.base import Recipe, Sums
from kfacopt.preconditioners.kronecker import Kronecker
from kfacopt.preconditioners.side import Side
from kfacopt.privacy.guard import Guard
from kfacopt.samples.batch import Batch
from kfacopt.samples.factored import Factored

_RECIPE = Recipe(exponent=None, max_factor_dim=1024, reduce=False)


class Whitener:
    """`g ↦ L g R` for one block, where L and R are the damped inverse roots of BB and AA.

    Its gradients are laid out as the layer stores its weight, which keeps an embedding's as ids.
    """

    def __init__(self, kronecker: Kronecker, damping: float, gain: Tensor) -> None:
        self.layer, self._kronecker = kronecker.block.layer, kronecker
        left, right = kronecker.side_inverses(gain, damping, 0.5)
        self._left, self._right = left * gain, right
        kronecker.state.clear()

    def gradients(self, calls: Sequence[Call]) -> Factored:
        _, outputs, inputs = self.layer.shape
        dtype = working_dtype(self.layer.parameters[0])
        calls = [call for call in calls if call.positions]
        looks_up = any(isinstance(call.layer, Embedding) for call in calls)
        positions = sum(call.positions for call in calls)
        if not looks_up and outputs * inputs <= positions * (outputs + inputs):
            parts = [self._formed(self._kronecker.pairs(joined)) for joined in chunks(calls)]
            return Factored.explicit(torch.cat(parts))
        output, input_ = self._kronecker.sides.values()
        pairs = [
            (_times(b, output, self._left), _times(a, input_, self._right))
            for b, a in self._kronecker.pairs([Chunk(call, slice(None), None) for call in calls])
        ]
        return Factored([pair[::-1] if self.layer.transposed else pair for pair in pairs], dtype)

    def unpack(self, flat: Tensor) -> dict[Tensor, Tensor]:
        """A sum of `gradients`, by parameter."""
        groups, outputs, inputs = self.layer.shape
        stored = flat.view(groups, *((inputs, outputs) if self.layer.transposed else (outputs, -1)))
        parts = self.layer.unpack(stored.mT if self.layer.transposed else stored)
        return dict(zip(self.layer.parameters, parts, strict=True))

    def _formed(self, pairs: Sequence[Pair]) -> Tensor:
        """Where positions are many, it is cheaper to whiten `Bᵀ A` than B and A."""
        output, input_ = self._kronecker.sides.values()
        pairs = [(b, widened(a, input_.size)) for b, a in pairs]  # a use may lack the bias
        rows = dense(_times(contractions.sample_gradients(pairs), input_, self._right))
        columns = dense(_times(rows.mT, output, self._left))
        return columns if self.layer.transposed else columns.mT


def _times(rows: Rows, side: Side, matrix: Tensor) -> Rows:
    """`[N, G, T, size]` times a block-diagonal matrix."""
    if isinstance(rows, OneHot) and side.width == 1:
        return OneHot(rows.ids, rows.values * matrix.flatten()[rows.ids], side.size)
    rows = dense(widened(rows, side.size))
    product = side.multiply(contractions.by_group(rows), matrix)[..., : side.size]
    return product.unflatten(1, (len(rows), rows.shape[2])).transpose(0, 1)


class Whitening:
    """Every `interval` steps, one public batch goes through the model at its present weights.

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

    def renew(self, guard: Guard, step: int, ranks: Ranks) -> None:
        """A collective."""
        devices = [parameter.device for parameter in guard.names]
        with own_stream(hash((self._seed, step, ranks.rank)) % 2**63, devices):
            batch = self._public_pass(guard, devices[0])
            with full_precision(devices):
                sums = _sums(guard, batch)
                ranks.add_up([x for own in sums.values() for x in own.values()])
                self.whiteners = _whiteners(sums, self.damping, ranks)

    def apply(self, batch: Batch) -> tuple[dict[Tensor, Factored], dict[Tensor, Whitener]]:
        """The batch's gradients, and the whiteners of those that stand for a whole block."""
        used = {
            key: whitener
            for key, calls in batch.by_matrix.items()
            if (whitener := self.whiteners.get(key)) is not None
            and any(call.positions for call in calls)
        }
        gradients = batch.gradients_without({c for key in used for c in batch.by_matrix[key]})
        return gradients | {key: w.gradients(batch.by_matrix[key]) for key, w in used.items()}, used

    def _public_pass(self, guard: Guard, device: torch.device) -> Batch:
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
            if isinstance(batch, Mapping):
                output = guard.model(**{key: moved(x) for key, x in batch.items()})
            else:
                output = guard.model(moved(batch[0] if isinstance(batch, list | tuple) else batch))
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
            z = logits.detach().to(working_dtype(logits))
            vector = self._loss.root(z, None)(random_signs(z, None)).to(logits.dtype)
        return Batch(guard.send([logits], [vector], retain_graph=False), len(logits))


def _sums(guard: Guard, batch: Batch) -> dict[Kronecker, Sums]:
    everyones = {}
    for block in guard.whole_blocks:
        kronecker = Kronecker(block, {}, _RECIPE)
        sums = everyones[kronecker] = kronecker.zeros(kronecker.factor_shapes())
        for joined in chunks(batch.by_matrix.get(kronecker.parameter, ()), 2 * MAX_PATCHES):
            kronecker.add_activations(sums, joined, None)
            kronecker.add_backprops(sums, joined)
    return everyones


def _whiteners(sums: dict[Kronecker, Sums], damping: float, ranks: Ranks) -> dict[Tensor, Whitener]:
    """Each block is brought to the mean curvature of all. One that has none is left as it is."""
    for kronecker, own in sums.items():
        kronecker.state.update(kronecker.zeros(kronecker.state_shapes()))
        kronecker.absorb_factors(own, scale=1.0, decay=0.0)
    eigens = iter(decompose_together([f for k in sums for f in k.factors()], ranks))
    traces = {}
    for kronecker in sums:
        output, input_ = islice(eigens, 2)
        if output is None or input_ is None:
            raise ValueError(
                f"The factors of {kronecker.block.layer.name!r} are not finite. Check the inputs "
                "in whiten=, and that the weights have not diverged."
            )
        kronecker.rebase([output, input_])
        if trace := float((output.values.sum((1, 2)) * input_.values.sum((1, 2))).sum()):
            traces[kronecker] = trace
    sizes = {k: k.groups * k.outputs * k.inputs for k in traces}
    mean = sum(traces.values()) / max(1, sum(sizes.values()))
    gains = {k: (mean * sizes[k] / trace) ** 0.5 for k, trace in traces.items()}
    return {
        k.parameter: Whitener(k, damping, k.factors()[0].new_tensor(gain))
        for k, gain in gains.items()
    }
