"""Per-sample gradients where the layers' rows are not the samples: a backward pass for each."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from kfacopt.devices import working_dtype
from kfacopt.engine.graph import edge_before_casts, marks, nodes_behind
from kfacopt.samples.factored import Factored

Gradients = Sequence[Tensor | None]
"""One sample's, for each parameter."""


def stacked(rows: Sequence[Gradients], parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """`[N, *shape]` for each parameter that any of the samples reached."""
    found = {}
    for parameter, own in zip(parameters, zip(*rows, strict=True), strict=True):
        if any(x is not None for x in own):
            dense = [torch.zeros_like(parameter) if x is None else x.to_dense() for x in own]
            whole = torch.stack(dense) if len(dense) > 1 else dense[0].unsqueeze(0)
            found[parameter] = whole.to(working_dtype(parameter))
    return found


def explicit(gradients: dict[Tensor, Tensor]) -> list[tuple[Tensor, Factored]]:
    return [(p, Factored.explicit(x.to(working_dtype(p)))) for p, x in gradients.items()]


def mark_outputs(key: object, outputs: Sequence[Tensor]) -> None:
    """Note on the graph itself, which nothing else should keep alive, that these are outputs."""
    for y in outputs:
        if y.grad_fn is not None:
            for node, number in {get_gradient_edge(y)[:2], edge_before_casts(y)[:2]}:
                marks(node).setdefault(key, set()).add(number)


def marked_outputs(key: object, start: Tensor) -> Iterator[GradientEdge]:
    """Yield all that lie behind `start`."""
    for node in nodes_behind([start.grad_fn]):
        yield from (GradientEdge(node, number) for number in marks(node).get(key, ()))


def nodes_before(start: Tensor, ends: Collection[tuple[Node, int]]) -> Iterator[Node]:
    """Those that `start` reaches without passing one of these edges."""
    pending: list[tuple[Node | None, int]] = [get_gradient_edge(start)[:2]]
    seen = set()
    while pending:
        node, number = pending.pop()
        if node is not None and (node, number) not in ends and node not in seen:
            seen.add(node)
            yield node
            pending += node.next_functions


def parameter_among(nodes: Iterable[Node], parameters: Collection[Tensor]) -> Tensor | None:
    leaves = (getattr(node, "variable", None) for node in nodes)
    return next((leaf for leaf in leaves if leaf is not None and leaf in parameters), None)
