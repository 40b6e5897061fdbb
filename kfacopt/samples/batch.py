"""Holds the layers' calls in one backward pass, and the per-sample gradients they give."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import full_precision, working_dtype, zeros
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call
from kfacopt.layers.rows import dense, take
from kfacopt.samples.factored import Factored
from kfacopt.samples.replay import Replayed

Gradients = Sequence[Tensor | None]
"""These are one sample's gradients, with an entry for each parameter."""


@dataclass(eq=False)
class Batch:
    """A batch holds the layers' calls in one backward pass. Row n of each is sample n."""

    calls: Sequence[Call]
    samples: int
    index: int = 0
    """Which of the passes over these samples this is."""
    passes: int = 1
    of_jacobian: bool = False
    """Whether pass c is the unit vector of output c."""
    output_shape: Sequence[int] | None = None
    """This is set if a loss's gradient was sent, whose zeros show what the loss ignores."""
    ignored: Tensor | None = None
    """Otherwise, which of the output's positions the loss ignores, if that is known."""
    masked: Tensor | None = None
    """Which of the inputs' positions are masked."""
    formed: Sequence[tuple[Tensor, Factored]] = ()
    """These are the gradient terms of further calls, which were freed as they arrived."""
    has_rows: bool = True
    """Whether row n of every call is sample n. If not, `gradients` was found in another way."""

    def rows(self, parameter: Tensor) -> Tensor:
        """Return the parameter's per-sample gradients, `[N, *shape]`."""
        if (gradients := self.gradients.get(parameter)) is None:
            return zeros(parameter, self.samples, *parameter.shape)
        return gradients.rows().view(self.samples, *parameter.shape)

    def matrices(self, layer: Layer) -> Tensor:
        """Return the layer's per-sample gradients, `[N, G, O, I]`."""
        return layer.pack(list(map(self.rows, layer.parameters)))

    @cached_property
    def by_matrix(self) -> dict[Tensor, list[Call]]:
        """Return the calls of known layers, keyed by the layer's first parameter."""
        calls: dict[Tensor, list[Call]] = {}
        for call in self.calls:
            if not isinstance(call.layer, Replayed):
                calls.setdefault(call.layer.parameters[0], []).append(call)
        return calls

    @cached_property
    def gradients(self) -> dict[Tensor, Factored]:
        """Return the per-sample gradients of each parameter that was reached."""
        return self.gradients_without(())

    def gradients_without(self, left_out: Collection[Call]) -> dict[Tensor, Factored]:
        terms: dict[Tensor, list[Factored]] = {}
        kept = (term for call in self.calls if call not in left_out for term in terms_of(call))
        for parameter, term in (*self.formed, *kept):
            terms.setdefault(parameter, []).append(term)
        return {parameter: Factored.sum(parts) for parameter, parts in terms.items()}


def terms_of(call: Call) -> Iterator[tuple[Tensor, Factored]]:
    """Yield what the call adds to each of its parameters' per-sample gradients."""
    layer = call.layer
    if layer.is_stack or not (call.samples and call.positions):  # routed rows are no samples
        return
    if isinstance(layer, Replayed):
        gradients = layer.sample_gradients(call.captured, call.grad)
        for parameter, rows in zip(layer.parameters, gradients, strict=True):
            yield parameter, Factored.explicit(rows.to_dense().to(working_dtype(parameter)))
        return
    if layer.weight is not None:
        a, b = call.activations, call.backprops
        pair = (a, b) if layer.transposed else (b, a)
        yield layer.weight, Factored([pair], working_dtype(layer.weight))
    if layer.bias is not None:
        rows = dense(take(call.backprops, slice(None), None, working_dtype(layer.bias)))
        yield layer.bias, Factored.explicit(rows.sum(2))


def stacked(rows: Sequence[Gradients], parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """Return `[N, *shape]` gradients for each parameter that any of the samples reached."""
    result = {}
    for parameter, column in zip(parameters, zip(*rows, strict=True), strict=True):
        if any(x is not None for x in column):
            dense = [torch.zeros_like(parameter) if x is None else x.to_dense() for x in column]
            joined = torch.stack(dense) if len(dense) > 1 else dense[0].unsqueeze(0)
            result[parameter] = joined.to(working_dtype(parameter))
    return result


def explicit(gradients: dict[Tensor, Tensor]) -> list[tuple[Tensor, Factored]]:
    return [(p, Factored.explicit(x.to(working_dtype(p)))) for p, x in gradients.items()]


def unexplained(batches: Sequence[Batch], totals: Mapping[Any, Tensor | None]) -> Tensor | None:
    """Return a parameter whose per-sample gradients do not add up to its total, if there is one."""
    tensors = *totals, *(call.grad for batch in batches for call in batch.calls)
    eps = max((torch.finfo(x.dtype).eps for x in tensors), default=0)
    with full_precision(parameter.device for parameter in totals):
        errors, sizes = {}, {}
        for p, total in totals.items():
            if total is not None:
                rows = [batch.gradients[p].rows() for batch in batches if p in batch.gradients]
                errors[p] = (total.to_dense().flatten() - sum(x.sum(0) for x in rows)).norm()
                sizes[p] = float(sum(x.norm(dim=1).sum() for x in rows))
    # A gradient that should be zero, as a key's bias has, is all rounding error.
    floor = eps ** (1 / 3) * max(sizes.values(), default=0)
    return next((p for p, x in errors.items() if x > eps ** (1 / 3) * (sizes[p] + floor)), None)
