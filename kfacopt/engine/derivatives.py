"""Taps the products in a derivative's own graph, as a loss of input gradients has them.

With `create_graph=True`, the backward pass through `y = x Wᵀ` records `dx = dy W`. That is one more
use of the weight, whose B is dy and whose A is the gradient that later arrives at dx. Its own
derivative is again such a use, so derivatives of any order are covered.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from kfacopt import internals
from kfacopt.engine.graph import nodes_behind
from kfacopt.engine.hook import Hook
from kfacopt.layers.base import Layer, forward_with
from kfacopt.layers.convolution import Convolution, TransposedConvolution
from kfacopt.layers.linear import AttentionProjection, Linear, TransposedLinear
from kfacopt.layers.normalization import BatchNorm, Normalization, SyncBatchNorm

_LINEAR = Linear, TransposedLinear, AttentionProjection, Convolution, TransposedConvolution
"""The layers whose output is linear in their input. A user's subclass may not be."""


def follow_derivatives(tap: Node, layer: Layer, x: Tensor, attach: Hook) -> None:
    """Tap this use's part of each graph that a backward pass through it records.

    Args:
        attach: An `Attach` for this layer and forward.
    """
    if layer.weight is None or not x.requires_grad:
        return
    is_norm = isinstance(layer, Normalization) and not layer.in_derivative
    if is_norm and not (isinstance(layer, BatchNorm | SyncBatchNorm) and layer.module.training):
        tapped = partial(_through_norm, layer, x, attach)
    elif type(layer) in _LINEAR or layer.in_derivative:
        tapped = partial(_through_product, layer, attach)
    else:
        return
    tap.register_prehook(partial(_at_output, get_gradient_edge(x)[:2], tapped))


def _at_output(
    input_edge: tuple[Node, int], tapped: Callable[..., Tensor], grads: Sequence[Tensor | None]
) -> None:
    """If this pass records a graph, have `tapped(dy, dx)` replace the dx that it will make."""
    if grads[0] is None or not torch.is_grad_enabled():
        return
    backward_id, pending = internals.backward_id(), [grads[0]]

    def replaced(dx: Tensor) -> Tensor | None:
        """A norm may reach its input by several edges. The first then carries all of dx."""
        return tapped(pending.pop(), dx) if pending else None

    def at_input(results: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...] | None:
        if backward_id != internals.backward_id():
            return None
        pairs = zip(internals.running_node().next_functions, results, strict=True)
        return tuple(dx if dx is None or edge != input_edge else replaced(dx) for edge, dx in pairs)

    for node in nodes_behind([internals.running_node()], lambda node: node is input_edge[0]):
        if input_edge in node.next_functions:
            node.register_hook(at_input)


def _through_product(layer: Layer, attach: Hook, dy: Tensor, dx: Tensor) -> Tensor:
    use = copy.copy(layer)
    use.bias, use.in_derivative, use.is_adjoint = None, True, not layer.is_adjoint
    tapped = attach(use, [dy], dx)
    return dx if tapped is None else tapped  # None: the engine is gone


def _through_norm(layer: Layer, x: Tensor, attach: Hook, dy: Tensor, dx: Tensor) -> Tensor:
    """Return dx anew, with the scale taken out of the norm's kernel as a product of its own."""
    weight, bias = layer.parameters[0], getattr(layer.module, "bias", None)
    x = x.view_as(x)  # or the pass below would run the user's hooks on x once more
    fixed = {} if bias is None else {"bias": bias.detach()}
    y, ones, zeros = (
        forward_with(layer.module, x, weight=value, **fixed)
        for value in (weight.detach(), torch.ones_like(weight), torch.zeros_like(weight))
    )
    # Its value is zero, but its gradient is all of the weight's.
    change = (weight - weight.detach())[(..., *[None] * (dy.dim() - 2) * layer.sliding)] * dy
    scale: Any = copy.copy(layer)
    scale.activations, scale.capture = layer.backprops, lambda x, y: (x,)
    change = _through_product(scale, attach, dy, change)
    return torch.autograd.grad([y, ones - zeros], x, [dy, change], create_graph=True)[0]
