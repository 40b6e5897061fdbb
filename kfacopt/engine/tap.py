"""The autograd node that sees a layer's input and output gradient together."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from kfacopt import internals
from kfacopt.engine.graph import consumers_among, nodes_behind
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Bag, Embedding

TapCallback = Callable[[Any, Tensor], Tensor | None]
"""A function of the tap's node and its gradient. It may return a gradient for the anchor."""


class Tap(torch.autograd.Function):
    """The tap is the identity on `y`, and calls `report` on the way back.

    A tensor hook is lost when a view is changed in place, and a module's backward hook raises
    then. This node stays in the graph. `captured` is saved on it, so autograd frees it, drops it
    under checkpointing and pairs it with the right call. The edge to `anchor` lets a backward pass
    reach the node without computing any weight's gradient.

    The same node serves eager code, compiled graphs and `vmap`.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, anchor: Tensor, report: TapCallback, is_shared: bool, *captured: Tensor
    ) -> Tensor:
        ctx.report, ctx.shape, ctx.is_shared, ctx.unreduced = report, y.shape, is_shared, None
        ctx.save_for_backward(*captured)
        ctx.set_materialize_grads(False)
        # Shares y's memory and version counter but is no view, so in-place operations stay legal.
        return y.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        anchor_grad = None if grad is None else ctx.report(ctx, grad)
        ctx.unreduced = None
        return grad, anchor_grad, *[None] * (len(ctx.needs_input_grad) - 2)


def may_be_shared(layer: Layer, ids: Tensor) -> bool:
    """Return whether a call may be a look-up that is added to the whole batch, as positions are."""
    is_lookup = isinstance(layer, Embedding) and not isinstance(layer, Bag)
    return is_lookup and (ids.dim() == 1 or 1 in ids.shape)


def keep_unreduced(starts: Iterable[Node | None]) -> None:
    """Give each shared tap behind `starts` the gradient of the one addition that it feeds.

    Autograd sums it over the samples before the tap sees it. The addition still has it whole.
    """
    nodes: list[Any] = list(nodes_behind(starts))
    consumers = consumers_among(nodes)
    for tap in [node for node in nodes if getattr(node, "is_shared", False)]:
        node, tap.is_shared = tap, False
        while len(consumers[node]) == 1:
            (node,) = consumers[node]
            if node.name() == "AddBackward0" and internals.saved_argument(node, "alpha") == 1:
                node.register_prehook(partial(_store_unreduced, tap))
            if not _keeps_alignment(node):
                break


def by_sample(tap: Any, grad: Tensor, captured: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the tap's gradient and what it captured, with a row for each sample that shares it."""
    if (unreduced := tap.unreduced) is None:
        return grad, list(captured)
    # An embedding of width 1 may have been broadcast over features as well.
    grad = unreduced.sum_to_size(*unreduced.shape[:-1], grad.shape[-1]).to(grad.device)
    return grad, [captured[0].expand(grad.shape[:-1])]


def _store_unreduced(tap: Any, grads: tuple[Tensor | None, ...]) -> None:
    tap.unreduced = grads[0]


def _keeps_alignment(node: Node) -> bool:
    """Return whether the operation's result broadcasts just as its input would."""
    if node.name() == "UnsqueezeBackward0":
        return internals.saved_argument(node, "dim") == 0
    return node.name() in ("ToCopyBackward0", "ExpandBackward0", "TapBackward")
