"""Walks an autograd graph."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from kfacopt import internals

_VIEW = re.compile("(T|Transpose|Permute|Select|Unbind|View|ToCopy|Clone)Backward")


def edge_before_casts(logits: Tensor) -> GradientEdge:
    """Return the gradient edge of the logits, before any change of dtype.

    accelerate returns a float32 copy of the logits, while the loss was taken from the original.
    """
    edge = get_gradient_edge(logits)
    while edge.node.name() == "ToCopyBackward0":
        source, output_nr = edge.node.next_functions[0]
        assert source is not None
        edge = GradientEdge(source, output_nr)
    return edge


def nodes_behind(
    starts: Iterable[Node | None], is_end: Callable[[Node], bool] = lambda node: False
) -> Iterator[Node]:
    """Yield each node once, from `starts` back to the leaves, skipping those that `is_end`."""
    pending = [node for node in dict.fromkeys(starts) if node is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for source, _ in node.next_functions:
            if source is not None and source not in seen and not is_end(source):
                seen.add(source)
                pending.append(source)


def new_nodes_behind(starts: Iterable[Node | None], walker: object) -> Iterator[Node]:
    """Yield the nodes behind `starts`, stopping at this walker's earlier starts.

    Where a model's parts are called one by one, each walk then covers one part.
    """
    roots = [node for node in starts if node is not None]
    for node in roots:
        marks(node)[walker] = True
    return nodes_behind(roots, lambda node: walker in marks(node))


def marks(node: Any) -> dict[object, Any]:
    """Return the node's `metadata`, a dict freed with the graph. torch types it as a method."""
    return node.metadata


def consumers_among(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """Map each node to those of `nodes` that take its result."""
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None:
                consumers[source].append(node)
    return consumers


def leaves_viewed_by(node: Node) -> Iterator[Tensor]:
    """Yield the leaves that the node takes as they are, or transposed, sliced or cast."""
    for source, _ in node.next_functions:
        while source is not None and _VIEW.match(source.name()):
            source = source.next_functions[0][0]
        leaf = getattr(source, "variable", None)
        # A leaf of the result's shape is used elementwise, and so is no matrix in a product.
        if leaf is not None and internals.result_shape(node)[-leaf.dim() :] != list(leaf.shape):
            yield leaf


def is_fused(node: Node) -> bool:
    """Return whether the node is a custom Function or operator, whose operations do not show."""
    return internals.is_custom_function(node) or "CppNode" in node.name()
