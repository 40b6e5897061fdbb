"""Computes the Jacobian of residuals in the parameters, by as few backward passes as they allow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

from kfacopt.devices import full_precision, in_float64
from kfacopt.layers.discovery import survey
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Recorder
from kfacopt.samples.replay import Replayed

_BATCHED_PASSES = 128
"""So many backward passes run at once."""


class LayerRecorder(Recorder):
    """This records the known layers among some modules, with their uses in derivatives' graphs."""

    taps_derivatives = True

    @classmethod
    def of(cls, modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> "Recorder | None":
        """Return None if no parameter is in a known layer."""
        matrices = survey([model := nn.ModuleList(modules)], set(parameters), {}).matrices
        known = [parameter for matrix in matrices for parameter in matrix.layer.parameters]
        return cls(model, known, None) if known else None


def jacobian(
    terms: Sequence[Tensor], parameters: Sequence[Tensor], recorder: Recorder | None
) -> Tensor:
    """Return `[residuals, parameters' entries]`, in float64 where the device has it.

    Args:
        recorder: It has watched the terms being computed.
    """
    sizes, counts = [p.numel() for p in parameters], [term.numel() for term in terms]
    whole = in_float64(parameters[0].new_zeros(())).new_zeros(sum(counts), sum(sizes))
    for term, rows in zip(terms, whole.split(counts), strict=True):
        if term.requires_grad and term.numel():
            columns = dict(zip(parameters, rows.split(sizes, dim=1), strict=True))
            with ExitStack() as stack:
                if recorder is not None:
                    _fill_from_layers(columns, torch.atleast_1d(term), recorder)
                    stack.enter_context(recorder.engine.backward.sending([term.grad_fn]))
                    stack.enter_context(recorder.engine.backward.paused())
                if wrong := _mistaken(columns, term.flatten()):
                    _fill_by_batched_passes({p: columns[p] for p in wrong}, term.flatten())
    return whole


def _fill_from_layers(columns: Mapping[Tensor, Tensor], term: Tensor, recorder: Recorder) -> None:
    """Take row n of each layer for the term's row n. One pass then gives a residual of every row.

    That is wrong where rows mix or a parameter has other uses, which `_mistaken` will show.
    """
    residuals = term.reshape(len(term), -1).unbind(1)
    for index, residual in enumerate(residuals):
        calls = recorder.send([residual], [torch.ones_like(residual)])
        if not (calls := [call for call in calls if call.samples == len(term)]):
            return
        with full_precision([term.device]):
            calls = [call for call in calls if not isinstance(call.layer, Replayed)]
            for parameter, gradients in Batch(calls, len(term)).gradients.items():
                columns[parameter][index :: len(residuals)] = gradients.rows()


def _mistaken(columns: Mapping[Tensor, Tensor], residuals: Tensor) -> list[Tensor]:
    """Return the parameters whose columns disagree with autograd on one random sum of residuals."""
    weights = torch.randn(len(residuals), generator=torch.Generator().manual_seed(0), device="cpu")
    weights = weights.to(residuals)
    grads = torch.autograd.grad(residuals, [*columns], weights, True, materialize_grads=True)
    errors, sizes = [], []
    for part, grad in zip(columns.values(), grads, strict=True):
        errors.append((weights.to(part) @ part - grad.to_dense().flatten().to(part)).norm())
        sizes.append(part.norm())
    error, size = torch.stack(errors), torch.stack(sizes)
    # A gradient that should be zero is all rounding error, which is of the others' size.
    eps = max(torch.finfo(x.dtype).eps for x in (residuals, *columns))
    is_right = error <= eps**0.5 * size + 100 * eps * size.nan_to_num(0, 0).max() * (size > 0)
    return [p for p, right in zip(columns, is_right.tolist(), strict=True) if not right]


def _fill_by_batched_passes(columns: Mapping[Tensor, Tensor], residuals: Tensor) -> None:
    """Take a pass for each of the parameters' entries or for each residual, whichever are fewer."""
    parameters = list(columns)
    if sum(parameter.numel() for parameter in parameters) < len(residuals):
        # `Jᵀu` is linear in u, so its derivative in u is a column of J.
        with suppress(RuntimeError):  # an operation may have no second derivative
            u = torch.zeros_like(residuals, requires_grad=True)
            grads = torch.autograd.grad(residuals, parameters, u, create_graph=True)
            for part, grad in zip(columns.values(), grads, strict=True):
                for span, (rows,) in _unit_passes(grad.flatten(), [u]):
                    part[:, span] = rows.T
            if not _mistaken(columns, residuals):
                return
    for span, by_parameter in _unit_passes(residuals, parameters):
        for part, rows in zip(columns.values(), by_parameter, strict=True):
            part[span] = rows.reshape(len(rows), -1)


def _unit_passes(y: Tensor, inputs: list[Tensor]) -> Iterator[tuple[slice, Sequence[Tensor]]]:
    """Yield the gradients of the entries of a vector, some at a time, with those entries' span."""
    for start in range(0, len(y), _BATCHED_PASSES):
        units = y.new_zeros(min(_BATCHED_PASSES, len(y) - start), len(y))
        units.diagonal(start).fill_(1)
        try:
            grads = torch.autograd.grad(y, inputs, units, retain_graph=True, is_grads_batched=True)
        except RuntimeError:  # vmap takes no sparse gradient, and no backward that leaves torch
            rows = [torch.autograd.grad(y, inputs, unit, retain_graph=True) for unit in units]
            grads = tuple(torch.stack(column).to_dense() for column in zip(*rows, strict=True))
        yield slice(start, start + len(units)), grads
