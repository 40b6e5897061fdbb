"""Takes one loss for each example to per-example gradients, or raises if it cannot be sure."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kfacopt.engine import internals
from kfacopt.engine.listener import Forward
from kfacopt.engine.replay import Replayed
from kfacopt.engine.uses import Graph
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes
from kfacopt.precision import full_precision
from kfacopt.privacy import wrapped
from kfacopt.privacy.traces import Traces, refuse
from kfacopt.samples import independence
from kfacopt.samples.batch import Batch, terms_of
from kfacopt.samples.factored import Factored
from kfacopt.samples.recorder import Recorder, send
from kfacopt.samples.substitution import Rerun


class Guard(Recorder):
    """A recorder that lasts as long as its optimizer.

    No layer's gradient is handed over before a probe of every pair of examples has found that
    layer's rows apart, in a graph of the same structure. Batches 1, 2, 4, 8... are probed again,
    since a path that mixes examples may start at zero.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, layer_types: LayerTypes | None
    ) -> None:
        self._optimizer = optimizer
        self._alarmed: set[Tensor] = set()
        self._traces: Traces | None = None
        self.saw_ordinary_backward = False
        super().__init__(model, self._trainable(), layer_types)
        self.wrapper = next(
            (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None
        )
        self._proven: dict[int, set[str]] = {}
        self._batches, self._is_releasing = 0, False
        self._reruns: weakref.WeakKeyDictionary[Forward, Rerun] = weakref.WeakKeyDictionary()
        self.engine.around(self.model, self._before_forward)
        self.engine.before_step(optimizer, self._before_step)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        super().watch(parameters)
        for parameter in self.names.keys() - self._alarmed:
            self.engine.on_accumulate(parameter, self._note_ordinary_backward)
        self._alarmed.update(self.names)
        self._traces = self._traces or Traces(self.model, self.engine)
        self._traces.watch(self.replayed)

    def follow(self) -> None:
        """Catch up with parameters that have been added, frozen or thawed."""
        if (trainable := self._trainable()) != self.names.keys():
            self.watch(trainable)

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Only within this may the wrapped optimizer step."""
        self._is_releasing = True
        try:
            yield
        finally:
            self._is_releasing = False

    def logits(self, forward: Forward, inputs: object, output: object) -> dict[object, Tensor]:
        if forward.module is not None:
            self._reruns[forward] = Rerun.of(forward.module, inputs)
        return {}

    def examples(self, losses: Tensor, whole: Collection[Tensor]) -> Batch:
        """What lies behind the losses, with row n for loss n. The graph is freed.

        The calls of the matrices in `whole` are kept as calls.
        """
        graph = self.checked_graph([losses])
        names = [layer.name for layer, _ in graph.taps.values()]
        if not names:
            raise ValueError(
                "The losses come from no layer that this optimizer trains. Run the model after "
                "building the optimizer, and keep the losses attached to its graph."
            )
        proven = self._proven.setdefault(hash((*graph.operations, *names)), set())
        may_probe = len(losses) > 1 and (self._probe_is_due or not proven.issuperset(names))
        calls: list[Call] = []
        formed: list[tuple[Tensor, Factored]] = []
        new: set[str] = set()

        def receive(forward: Forward, call: Call) -> None:
            if problem := independence.row_count_problem([call], len(losses)):
                refuse(problem)
            if may_probe and call.layer.name not in proven and call.grad.any():
                new.add(call.layer.name)
            if isinstance(call.layer, Replayed) or call.layer.parameters[0] in whole:
                calls.append(call)
            else:
                with full_precision([call.grad.device]):
                    formed.extend((p, term.compact()) for p, term in terms_of(call))

        send({self: receive}, [losses], [torch.ones_like(losses)], retain_graph=may_probe)
        if may_probe and (new or self._probe_is_due):
            proven |= new - self._probe(losses, graph, every_pair=bool(new) or self._batches == 1)
        self._batches += len(losses) > 1
        return Batch(calls, len(losses), formed=formed)

    @property
    def _probe_is_due(self) -> bool:
        return (self._batches + 1).bit_count() == 1

    def _probe(self, losses: Tensor, graph: Graph, every_pair: bool) -> frozenset[str]:
        """Raise if examples mix. The layers returned got no gradient, and so prove nothing."""
        samples, seed = len(losses), self._batches
        splits = None if every_pair else 1
        problem, silent = independence.probe(self, [(losses, 0)], samples, splits, seed)
        for forward in {forward for _, forward in graph.taps.values() if forward in self._reruns}:
            problem = problem or self._reruns[forward].problem(self.layers, samples, (0, 1), seed)
        if problem:
            refuse(problem)
        return silent

    def _trainable(self) -> set[Tensor]:
        return {p for p in wrapped.parameters(self._optimizer) if p.requires_grad}

    def _note_ordinary_backward(self, parameter: Tensor) -> None:
        self.saw_ordinary_backward = True

    def _before_forward(self, model: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled() and not internals.is_transformed():
            if internals.running_wrapper() not in (None, self.wrapper):
                raise RuntimeError("Give PrivateOptimizer the DDP wrapper, not the module in it.")
            self.follow()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._is_releasing:
            refuse(
                "The wrapped optimizer was stepped directly. Step the PrivateOptimizer that wraps "
                "it, or close() that first."
            )
