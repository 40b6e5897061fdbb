"""Finds uses of a parameter that no layer accounts for, such as `F.linear(x, embedding.weight)`.

The graph's edges into a parameter are marked if they lie between a layer's input and its tap. Any
other edge is a stray use, whose gradient is in no `BᵀA`.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from kfacopt import internals
from kfacopt.engine.graph import (
    consumers_among,
    is_fused,
    leaves_viewed_by,
    marks,
    new_nodes_behind,
    nodes_behind,
)
from kfacopt.engine.hook import Hook
from kfacopt.layers.base import Layer


@dataclass
class Graph:
    """A graph lists the operations, taps and stray uses behind some tensors."""

    operations: list[str] = field(default_factory=list)
    taps: dict[Node, tuple[Layer, Any]] = field(default_factory=dict)
    strays: list[Tensor] = field(default_factory=list)
    fused: list[Tensor] = field(default_factory=list)
    """The parameters that a custom Function or operator takes as they are."""


class Uses:
    """This class tells stray uses of these parameters from those that the engine tapped.

    The marks are kept in the nodes' own `metadata`, and so go when the graph goes.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = set(parameters)
        self._edges_key, self._tap_key, self._inside_key = object(), object(), object()
        self._checked_key, self._walker = object(), object()
        self._on_stray: Hook | None = None
        self.arrivals: dict[Tensor, Tensor | None] = {}
        """For each parameter that is put here, its gradient in the user's latest pass."""
        self._sinks: dict[Node, Tensor] = {}
        self._marked_grads: dict[Node, list[Tensor]] = {}
        self._backward_id: int | None = None

    def mark(self, tap: Node, layer: Layer, forward: object, inputs: Iterable[Tensor]) -> None:
        """Account for the uses of the layer's parameters between its inputs and its tap."""
        marks(tap)[self._tap_key] = layer, forward
        before = {get_gradient_edge(x).node for x in inputs if x.requires_grad}
        parameters = set(layer.parameters)
        nodes = list(nodes_behind([tap], before.__contains__))
        if layer.call_id is not None:
            self._mark_inside(nodes, layer)
        for node in nodes:
            for index, sink, parameter in self._edges_into(node, parameters):
                if sink in before or index in marks(node).setdefault(self._edges_key, set()):
                    continue
                marks(node)[self._edges_key].add(index)
                if self._on_stray is not None:
                    node.register_hook(Hook(self._note_gradient, index, sink))
                    self._check_in_backward(sink, parameter)

    def _mark_inside(self, nodes: Sequence[Node], layer: Layer) -> None:
        """Mark what depends on the parameters within a call. Only its taps may lead out of that.

        A module with children can hand out a value from its middle, which no replay accounts for.
        """
        consumers, parameters = consumers_among(nodes), set(layer.parameters)
        pending = [
            (node, parameter)
            for node in nodes
            for _, _, parameter in self._edges_into(node, parameters)
            if node.name() != "ToCopyBackward0"
        ]
        reached = set()
        while pending:
            node, parameter = pending.pop()
            if node not in reached:
                reached.add(node)
                marks(node).setdefault(self._inside_key, {})[layer.call_id] = parameter
                pending += [(consumer, parameter) for consumer in consumers[node]]

    def behind(self, tensors: Iterable[Tensor], only_new: bool = False) -> Graph:
        """Return the graph behind the tensors. `only_new` stops at earlier such walks' starts."""
        graph, starts = Graph(), [x.grad_fn for x in tensors]
        graph.strays += self._bypassed(starts, ())
        for node in new_nodes_behind(starts, self._walker) if only_new else nodes_behind(starts):
            notes = marks(node)
            graph.operations.append(node.name())
            if self._tap_key in notes:
                graph.taps[node] = notes[self._tap_key]
            sources = (source for source, _ in node.next_functions)
            graph.strays += self._bypassed(sources, notes.get(self._inside_key, ()))
            for index, _, parameter in self._edges_into(node, self._parameters):
                if index not in notes.get(self._edges_key, ()):
                    graph.strays.append(parameter)
            if is_fused(node):
                graph.fused += leaves_viewed_by(node)
        return graph

    def _bypassed(self, sources: Iterable[Node | None], within: Container[object]) -> list[Tensor]:
        """Return the parameters of the calls that these nodes are inside, except `within`."""
        bypassed = []
        for notes in (marks(source) for source in sources if source is not None):
            if self._inside_key in notes:
                exit_of = getattr(notes.get(self._tap_key, [None])[0], "call_id", None)
                calls = notes[self._inside_key].items()
                bypassed += [p for call, p in calls if call not in within and call is not exit_of]
        return bypassed

    def watch_backward(self, on_stray: Callable[[Tensor], None]) -> list[RemovableHandle]:
        """Also report stray uses in the user's backward, since no walk starts from the loss."""
        self._on_stray = Hook(on_stray)
        # A parameter's node lasts only while something holds it.
        self._sinks = {get_gradient_edge(p).node: p for p in self._parameters}
        return [sink.register_prehook(Hook(self._check_sum, p)) for sink, p in self._sinks.items()]

    def release(self) -> None:
        """Release the parameters' `AccumulateGrad` nodes, which are tied to a dtype and stream."""
        self._sinks, self._marked_grads = {}, {}

    @staticmethod
    def _edges_into(node: Node, wanted: Collection[Tensor]) -> Iterator[tuple[int, Node, Tensor]]:
        """Yield the edges into wanted parameters, or into what several uses of one may share.

        Autocast shares a parameter's cast, and a derivative's graph shares its transpose.
        """
        for index, (sink, _) in enumerate(node.next_functions):
            source = sink
            while source is not None and source.name() in ("ToCopyBackward0", "TBackward0"):
                source = source.next_functions[0][0]
            if sink is not None and (leaf := getattr(source, "variable", None)) in wanted:
                yield index, sink, cast(Tensor, leaf)

    def _check_in_backward(self, sink: Node, parameter: Tensor) -> None:
        if sink not in self._sinks and self._checked_key not in marks(sink):
            marks(sink)[self._checked_key] = sink.register_prehook(Hook(self._check_sum, parameter))

    def _grads_of_this_pass(self) -> dict[Node, list[Tensor]]:
        if self._backward_id != internals.backward_id():
            self._backward_id, self._marked_grads = internals.backward_id(), {}
        return self._marked_grads

    def _note_gradient(
        self, index: int, sink: Node, grads: tuple[Tensor | None, ...], _: object
    ) -> None:
        if (grad := grads[index]) is not None:
            self._grads_of_this_pass().setdefault(sink, []).append(grad)

    def _check_sum(self, parameter: Tensor, grads: tuple[Tensor | None, ...]) -> None:
        """Report a stray use unless the gradient is the sum, in order, of the marked edges'."""
        (total,), seen = grads, self._grads_of_this_pass().pop(internals.running_node(), [])
        if parameter in self.arrivals and internals.running_node() in self._sinks:
            self.arrivals[parameter] = total
        if total is None or (len(seen) == 1 and seen[0] is total):
            return
        if seen:
            expected = reduce(torch.add, seen).to_dense()
            if torch.allclose(total.to_dense(), expected, rtol=0, atol=0, equal_nan=True):
                return
        assert self._on_stray is not None
        self._on_stray(parameter)
