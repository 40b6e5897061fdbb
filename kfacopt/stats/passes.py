"""Per-sample gradients of a forward whose layers' rows are not its samples, by a pass for each."""

import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from kfacopt import internals
from kfacopt.devices import zeros
from kfacopt.engine.graph import edge_before_casts, marks, nodes_behind
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward
from kfacopt.layers.call import Call
from kfacopt.samples.batch import Batch, explicit
from kfacopt.samples.mixing import Outputs
from kfacopt.samples.recorder import Recorder
from kfacopt.stats.statistic import MAX_BYTES, entry_bytes


class SamplePasses:
    """This sends each sample's part of the gradient at an output backward in a separate pass.

    Those passes stop at any other output, since the pass that started them will reach it too.

    Args:
        on_reached: Called whenever a backward pass reaches an output.
    """

    def __init__(self, recorder: Recorder, samples: int, on_reached: Callable[[], None]) -> None:
        self._recorder, self._samples, self._on_reached = weakref.ref(recorder), samples, on_reached
        self._rows: dict[Tensor, Tensor] = {}
        self._backward_id: int | None = None
        self._start: object = None

    def follow(self, outputs: Outputs, mark: object) -> None:
        """Wait for a pass at each of these outputs, and mark them in the graph."""
        outputs = [(y, axis) for y, axis in outputs if y.grad_fn]
        # The marks live on the graph, so that nothing else keeps it alive.
        for y, _ in outputs:
            for node, number in {get_gradient_edge(y)[:2], edge_before_casts(y)[:2]}:
                marks(node).setdefault(mark, set()).add(number)
        edges = {edge_before_casts(y)[:2]: axis for y, axis in outputs}
        for key, ((node, number), axis) in enumerate(edges.items()):
            node.register_prehook(Hook(self._at_output, key, number, axis))

    def batch(self, calls: Sequence[Call], forward: Forward) -> Batch:
        """Return the latest pass's batch. Its calls serve the statistics that need no samples."""
        rows, self._rows = self._rows, {}
        batch = Batch(calls, self._samples, masked=forward.masked, output_shape=forward.shape)
        batch.gradients, batch.has_rows = dict(explicit(rows)), False
        return batch

    def _at_output(self, key: int, number: int, axis: int, grads: Sequence[Tensor | None]) -> Any:
        recorder, grad = self._recorder(), grads[number]
        if self._start is not None:
            is_stopped = key != self._start
            return tuple(None if is_stopped and n == number else x for n, x in enumerate(grads))
        if recorder is None or grad is None or recorder.engine.backward.is_paused:
            return None
        is_sending = recorder.engine.backward.is_sending
        if not (is_sending or any(map(internals.will_accumulate, recorder.names))):
            return None
        if self._backward_id != internals.backward_id():
            self._backward_id, self._rows = internals.backward_id(), {}
        self._on_reached()
        self._start = key
        try:
            self._send(recorder, GradientEdge(internals.running_node(), number), grad, axis)
        finally:
            self._start = None
        return None

    def _send(self, recorder: Recorder, edge: GradientEdge, grad: Tensor, axis: int) -> None:
        parameters = list(recorder.names)
        needed = self._samples * sum(p.numel() * entry_bytes(p) for p in parameters)
        if needed > MAX_BYTES:
            raise MemoryError(
                f"Some layer's rows are not the samples, so their gradients are formed, which "
                f"would take {needed:,} bytes. Use fewer samples, or collect(..., only=)."
            )
        length = grad.shape[axis] // self._samples
        with recorder.engine.backward.sending([edge.node]), recorder.engine.backward.paused():
            for n in range(self._samples):
                vector = torch.zeros_like(grad)
                vector.narrow(axis, n * length, length).copy_(grad.narrow(axis, n * length, length))
                grads = torch.autograd.grad([edge], parameters, [vector], True, allow_unused=True)
                for p, x in zip(parameters, grads, strict=True):
                    if x is not None:
                        if p not in self._rows:
                            self._rows[p] = zeros(p, self._samples, *p.shape)
                        self._rows[p][n] += x.to_dense()


def marked_outputs(key: object, start: Tensor) -> Iterator[GradientEdge]:
    """Yield the marked outputs that lie behind `start`."""
    for node in nodes_behind([start.grad_fn]):
        yield from (GradientEdge(node, number) for number in marks(node).get(key, ()))


def bypasses(start: Tensor, ends: Container[object], parameters: Container[object]) -> bool:
    """Return whether `start` reaches one of the parameters without passing one of these edges."""
    pending: list[tuple[Node | None, int]] = [get_gradient_edge(start)[:2]]
    seen = set()
    while pending:
        node, number = pending.pop()
        if node is not None and (node, number) not in ends and node not in seen:
            seen.add(node)
            pending += node.next_functions
    return any(getattr(node, "variable", None) in parameters for node in seen)
