"""Recovers each sample's gradient for an embedding that is added to the whole batch.

Position ids of shape `[T]` or `[1, T]` give an output that the batch shares, and autograd sums
its gradient over the samples before the layer's node sees it. The addition still has it whole.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from kfacopt.engine.internals import saved_argument
from kfacopt.engine.outputs import consumers_among, nodes_behind
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Bag, Embedding


def may_be_broadcast(layer: Layer, ids: Tensor) -> bool:
    is_lookup = isinstance(layer, Embedding) and not isinstance(layer, Bag)
    return is_lookup and (ids.dim() == 1 or 1 in ids.shape)


def keep_unreduced(taps: Iterable[Any], starts: Iterable[Node | None]) -> None:
    """Set `tap.unreduced` in each backward pass, for those taps that feed one addition alone."""
    consumers = consumers_among(nodes_behind(starts))
    for tap in taps:
        node = tap
        while len(consumers[node]) == 1:
            (node,) = consumers[node]
            if node.name() == "AddBackward0" and saved_argument(node, "alpha") == 1:
                node.register_prehook(partial(_hand_over, tap))
            if not _keeps_alignment(node):
                break


def by_sample(tap: Any, grad: Tensor, captured: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The tap's gradient and what it captured, for each sample if they were handed over so."""
    unreduced, tap.unreduced = tap.unreduced, None
    if unreduced is None:
        return grad, list(captured)
    # An embedding of width 1 may have been broadcast over features as well.
    grad = unreduced.sum_to_size(*unreduced.shape[:-1], grad.shape[-1]).to(grad.device)
    return grad, [captured[0].expand(grad.shape[:-1])]


def _hand_over(tap: Any, grads: tuple[Tensor | None, ...]) -> None:
    tap.unreduced = grads[0]


def _keeps_alignment(node: Node) -> bool:
    """Whether the operation's result broadcasts just as its input would."""
    if node.name() == "UnsqueezeBackward0":
        return saved_argument(node, "dim") == 0
    return node.name() in ("ToCopyBackward0", "ExpandBackward0", "TapBackward", "TracedTapBackward")
