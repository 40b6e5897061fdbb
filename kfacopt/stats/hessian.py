"""The diagonal of the true Hessian, which unlike the GGN includes the activations' curvature."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel

from kfacopt.containers import call_model
from kfacopt.devices import zeros
from kfacopt.engine.passes import on_copies
from kfacopt.estimation.hessian import random_signs
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call, Chunk
from kfacopt.layers.discovery import Selection, selected, unwrap
from kfacopt.layers.rows import dense, take
from kfacopt.messages import check_count
from kfacopt.samples.recorder import Recorder
from kfacopt.samples.replay import Replayed, plain_kernels

MAX_PRODUCTS = 2**14


def hessian_diagonal(
    model: nn.Module,
    inputs: Any,
    loss: Callable[[Any], Tensor],
    *,
    samples: int | None = None,
    only: Selection | None = None,
) -> dict[str, Tensor]:
    """Return `diag ∇² loss(model(inputs))` under each parameter's name. No `.grad` changes.

    Args:
        loss: Takes the model's output to a scalar.
        samples: How many random sign vectors v to average `v ⊙ Hv` over (Hutchinson's estimate).
            None is exact. That takes a Hessian-vector product for each of a layer's parameters or
            for each of its outputs in a sample, whichever are fewer, up to 16,384 in all.
        only: Modules, parameters or their names, if not all trainable parameters are wanted.
    """
    check_count("samples", samples, optional=True)
    if not callable(loss) or hasattr(loss, "reduction"):
        raise TypeError(
            "loss must be a function of the model's output alone, such as lambda logits: "
            f"F.cross_entropy(logits, target), not {loss!r}."
        )
    model = unwrap(model)
    chosen = model.parameters() if only is None else selected(only, [model], "only")
    recorder = Recorder(model, [p for p in chosen if p.requires_grad], None)
    # The fused kernels of attention and of recurrent layers have no second derivative.
    with closing(recorder), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), plain_kernels(model):
        value = loss(call_model(model, inputs))
        with on_copies([value.grad_fn]):
            if samples is None:
                diagonals = _exact(recorder, value)
            else:
                diagonals = _estimate(list(recorder.names), value, samples)
    return {name: diagonals[parameter] for parameter, name in recorder.names.items()}


def _gradient(value: Tensor, source: Any) -> Tensor | None:
    """Return the gradient, or None if it has no derivative."""
    (grad,) = torch.autograd.grad(value, [source], create_graph=True, allow_unused=True)
    return grad.to_dense() if grad is not None and grad.requires_grad else None


def _times_hessian(grad: Tensor, source: Any, vector: Tensor) -> Tensor:
    (product,) = torch.autograd.grad(grad, [source], vector, retain_graph=True, allow_unused=True)
    return torch.zeros_like(vector) if product is None else product.to_dense()


def _estimate(parameters: list[Tensor], value: Tensor, samples: int) -> dict[Tensor, Tensor]:
    grads = torch.autograd.grad(value, parameters, create_graph=True, materialize_grads=True)
    totals = {p: zeros(p, *p.shape) for p in parameters}
    for _ in range(samples if any(grad.requires_grad for grad in grads) else 0):
        signs = [random_signs(p, None) for p in parameters]
        dots = [(g * v).sum().to(value) for g, v in zip(grads, signs, strict=True)]
        along = torch.stack(dots).sum()
        products = torch.autograd.grad(along, parameters, retain_graph=True, materialize_grads=True)
        for total, v, product in zip(totals.values(), signs, products, strict=True):
            total.addcmul_(v, product, value=1 / samples)
    return totals


def _exact(recorder: Recorder, value: Tensor) -> dict[Tensor, Tensor]:
    shortcuts = _shortcuts(recorder, value)
    covered = {p for call in shortcuts.values() for p in call.layer.parameters}
    others = [p for p in recorder.names if p not in covered]
    products = sum(call.grad.numel() // call.samples for call in shortcuts.values())
    products += sum(p.numel() for p in others)
    if products > MAX_PRODUCTS:
        raise ValueError(
            f"The exact diagonal takes {products:,} Hessian-vector products, and the limit is "
            f"{MAX_PRODUCTS:,}. Pass samples= to estimate it, or choose parameters with only=."
        )
    diagonals = {p: _entry_by_entry(value, p) for p in others}
    for edge, call in shortcuts.items():
        matrix = _output_by_output(value, edge, call)
        diagonals |= zip(call.layer.parameters, call.layer.unpack(matrix), strict=True)
    return diagonals


def _entry_by_entry(value: Tensor, parameter: Tensor) -> Tensor:
    diagonal = zeros(parameter, parameter.numel())
    if (grad := _gradient(value, parameter)) is not None:
        for index in range(len(diagonal)):
            unit = grad.new_zeros(len(diagonal))
            unit[index] = 1
            diagonal[index] = _times_hessian(grad, parameter, unit.view_as(grad)).flatten()[index]
    return diagonal.view(parameter.shape)


def _shortcuts(recorder: Recorder, value: Tensor) -> dict[GradientEdge, Call]:
    """Return the calls whose diagonal is cheaper, and still exact, by way of their outputs."""
    graph = recorder.uses.behind([value])
    tapped = [p for layer, _ in graph.taps.values() for p in layer.parameters]
    uses = Counter([*graph.strays, *tapped])
    calls = {call.layer: call for call in recorder.send([value], [torch.ones_like(value)])}

    def qualifies(call: Call, tap: Any) -> bool:
        layer = call.layer
        return (
            not isinstance(layer, Replayed)
            and all(uses[parameter] == 1 for parameter in layer.parameters)
            and isinstance(call.backprops, Tensor)
            and call.grad.shape == tap.shape  # not an embedding that the batch shares
            and math.prod(call.backprops.shape[1:]) < math.prod(layer.shape)
            and _keeps_samples_apart(value, GradientEdge(tap, 0), layer)
        )

    reached = ((tap, calls[layer]) for tap, (layer, _) in graph.taps.items() if layer in calls)
    return {GradientEdge(tap, 0): call for tap, call in reached if qualifies(call, tap)}


def _output_indices(layer: Layer, grad: Tensor) -> Tensor:
    """Return the index of each entry of B in the flattened output."""
    indices = torch.arange(grad.numel(), device=grad.device).view(grad.shape)
    return dense(take(layer.backprops(indices), slice(None), None, torch.long))


def _keeps_samples_apart(value: Tensor, edge: GradientEdge, layer: Layer) -> bool:
    """Return whether the Hessian in the layer's output, which is symmetric, links no samples."""
    if (grad := _gradient(value, edge)) is None:
        return True
    indices = _output_indices(layer, grad)
    wave = torch.arange(1, grad.numel() + 1).to(grad).sin()
    for bit in range(max(0, len(indices) - 1).bit_length()):
        silent = indices[(torch.arange(len(indices)) >> bit) % 2 == 0].flatten()
        product = _times_hessian(grad, edge, wave.index_fill(0, silent, 0).view_as(grad))
        if product.flatten()[silent].any():
            return False
    return True


def _output_by_output(value: Tensor, edge: GradientEdge, call: Call) -> Tensor:
    """Return `Σₙ Σₜₛ a[t, i] H[(t, o), (s, o)] a[s, i]`, for the Hessian H in the output."""
    layer = call.layer
    diagonal = zeros(layer.parameters[0], *layer.shape)
    if (grad := _gradient(value, edge)) is None:
        return diagonal
    a = dense(Chunk(call, slice(None), None).a())
    indices = _output_indices(layer, grad)
    for g, t, o in torch.cartesian_prod(*map(torch.arange, indices.shape[1:])).tolist():
        unit = grad.new_zeros(grad.numel()).index_fill_(0, indices[:, g, t, o], 1)
        row = _times_hessian(grad, edge, unit.view_as(grad)).flatten()[indices[:, g, :, o]]
        diagonal[g, o] += (a[:, g, t] * (row.to(a).unsqueeze(-1) * a[:, g]).sum(1)).sum(0)
    return diagonal
