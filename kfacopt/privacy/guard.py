"""Takes one loss for each example to per-example gradients, or raises if it cannot be sure."""

import secrets
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer

from kfacopt.engine import internals
from kfacopt.engine.listener import Forward
from kfacopt.engine.replay import Replayed, ReplayError
from kfacopt.engine.uses import Graph
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes
from kfacopt.precision import full_precision
from kfacopt.privacy import wrapped
from kfacopt.privacy.examples import Part, in_groups
from kfacopt.privacy.pairs import Pairs
from kfacopt.privacy.traces import Traces, refuse
from kfacopt.samples import alone, independence, subsets
from kfacopt.samples.batch import Batch, Gathering
from kfacopt.samples.recorder import Recorder, send
from kfacopt.samples.removal import Finding, Rerun, output_tensors, sample_axes

Edges = Sequence[tuple[GradientEdge, int | None]]
"""Outputs, each with the axis that holds the examples, if one does."""

_INSTEAD = "optimizer.backward(loss_of, batch) runs each example alone, and needs no check."


class Guard(Recorder):
    """A recorder that lasts as long as its optimizer.

    At every batch, two examples must give alone what they gave in it. No layer's gradient is handed
    over before a probe of every pair of examples has found that layer's rows apart, in a graph of
    the same structure. Batches 1, 2, 4, 8... are probed thoroughly, since a path that mixes
    examples may start at zero.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, layer_types: LayerTypes | None
    ) -> None:
        self._optimizer = optimizer
        self._alarmed: set[Tensor] = set()
        self.saw_ordinary_backward = False
        super().__init__(model, self._trainable(), layer_types)
        self.traces = Traces(self.model, self.engine)
        self.wrapper = next(
            (m for m in model.modules() if isinstance(m, nn.parallel.DistributedDataParallel)), None
        )
        self._proven: dict[int, set[str]] = {}
        self._batches, self._is_releasing, self._goes_alone = 0, False, False
        self._reruns: weakref.WeakKeyDictionary[Forward, Rerun] = weakref.WeakKeyDictionary()
        self._shared: dict[object, set[int]] = {}
        """For each kind of call, the inputs that have been seen to hold no examples."""
        self._pairs, self._mark = Pairs(), object()
        self.engine.around(self.model, self._before_forward)
        self.engine.before_step(optimizer, self._before_step)

    def watch(self, parameters: Iterable[Tensor]) -> None:
        super().watch(parameters)
        for parameter in self.names.keys() - self._alarmed:
            self.engine.on_accumulate(parameter, self._note_ordinary_backward)
        self._alarmed.update(self.names)

    def follow(self) -> None:
        """Catch up with parameters that have been added, frozen or thawed."""
        if (trainable := self._trainable()) != self.names.keys():
            self.watch(trainable)
            self.traces.watch()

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
            self._reruns[forward] = Rerun.of(forward.module, inputs, output, forward.returns_loss)
            alone.mark_outputs(self._mark, forward, output_tensors(output))
        return {}

    def parts(self, losses: Tensor, whole: Collection[Tensor]) -> Iterator[Part]:
        """What lies behind the losses, with row n for loss n. The graph is freed.

        The calls of the matrices in `whole` are kept as calls.
        """
        graph = self.checked_graph([losses], allows_strays=True)
        if not (graph.taps or graph.strays):
            raise ValueError(
                "The losses come from no layer that this optimizer trains. Run the model after "
                "building the optimizer, and keep the losses attached to its graph."
            )
        marked = list(alone.marked_outputs(self._mark, losses))
        own = list(alone.nodes_before(losses, {edge[:2] for edge, _, _ in marked}))
        bypassed = alone.parameter_among(own, self.names)
        if bypassed is None and (problem := self._pairs.problem(own, len(losses))):
            _refuse(problem)
        forwards = {forward for _, forward, _ in marked} | {x for _, x in graph.taps.values()}
        found = None if self._goes_alone or graph.strays else self._factored(losses, graph, whole)
        if found is None and bypassed is not None:
            raise self.stray_error(next(iter(graph.strays), bypassed))
        if found is None:
            yield from self._alone(losses, marked, forwards)
        else:
            batch, is_new = found
            others = (x for x in forwards if len(losses) > 1 and not self._is_one_layer(x))
            findings = {
                x: self._remove(x, len(losses), is_new or self._probe_is_due) for x in others
            }
            if len(sample_axes(self.model)) > 1 and findings:
                self._check_axes(losses, _with_axes(marked, findings))
            yield batch, losses.detach()
        self._batches += len(losses) > 1

    def _factored(
        self, losses: Tensor, graph: Graph, whole: Collection[Tensor]
    ) -> tuple[Batch, bool] | None:
        """The batch, and whether it reached a layer for the first time. None if rows do not fit."""
        layers = [layer for layer, _ in graph.taps.values()]
        names = [layer.name for layer in layers]
        proven = self._proven.setdefault(hash((*graph.operations, *names)), set())
        may_probe = self._probe_is_due or not proven.issuperset(names)
        gathering, new = Gathering(whole), set()
        misfits: list[str] = []

        def receive(forward: Forward, call: Call) -> None:
            misfits.extend(filter(None, [independence.row_count_problem([call], len(losses))]))
            if may_probe and call.layer.name not in proven and call.grad.any():
                new.add(call.layer.name)
            if not misfits:
                gathering.add(call)

        retains = may_probe or len(sample_axes(self.model)) > 1
        retains |= any(isinstance(layer, Replayed) for layer in layers)
        send({self: receive}, [losses], [torch.ones_like(losses)], retain_graph=retains)
        if misfits and not retains:
            _refuse(misfits[0])
        try:
            with full_precision(parameter.device for parameter in self.names), self.engine.paused():
                batch = None if misfits else gathering.replayed().batch(len(losses))
        except ReplayError:
            return None
        if batch is not None and len(losses) > 1 and (new or self._probe_is_due):
            splits = None if new or self._batches == 1 else 1
            verdict = independence.probe(self, [(losses, 0)], len(losses), splits, self._batches)
            if verdict.problem:
                _refuse(verdict.problem)
            proven |= new - verdict.silent
        return None if batch is None else (batch, bool(new))

    def _check_axes(self, losses: Tensor, edges: Edges) -> None:
        """Where time is as long as the batch, the losses may take it for the examples."""
        edges = [(edge, axis) for edge, axis in edges if axis is not None]
        wanted = [edge for edge, _ in edges]
        for n in (0, len(losses) - 1) if edges else ():
            with self.engine.sending([losses.grad_fn]), self.engine.paused():
                grads = torch.autograd.grad(losses[n], wanted, None, True, allow_unused=True)
            _check_rows(edges, grads, n, len(losses))

    def _alone(
        self,
        losses: Tensor,
        marked: Iterable[alone.Marked],
        forwards: Collection[Forward],
    ) -> Iterator[Part]:
        """Send each loss backward by itself. It may reach no other example's part of an output."""
        count, parameters = len(losses), list(self.names)
        found = {x: self._remove(x, count, is_thorough=True) for x in forwards if count > 1}
        edges = _with_axes(marked, found)
        if not self._goes_alone:
            self._goes_alone = True
            warnings.warn(
                "Some layer's rows are not the examples, so each loss takes a backward pass of its "
                "own, which is slow. optimizer.backward(loss_of, batch) is much quicker.",
                UserWarning,
                stacklevel=5,
            )

        def one(n: int) -> tuple[Tensor, alone.Gradients]:
            wanted: list[Any] = [*parameters, *(edge for edge, _ in edges)]
            with self.engine.sending([losses.grad_fn]), self.engine.paused():
                grads = torch.autograd.grad(
                    losses[n], wanted, None, n + 1 < count, allow_unused=True
                )
            _check_rows(edges, grads[len(parameters) :], n, count)
            return losses[n].detach(), grads[: len(parameters)]

        return (part for _, part in in_groups(one, count, parameters))

    def _remove(self, forward: Forward, samples: int, is_thorough: bool) -> Finding:
        if (rerun := self._reruns.get(forward)) is None:
            _refuse("A layer ran outside any module's call, where no check can follow it.")
        unlike = subsets.unlike_the_batch(rerun.inputs, samples)
        shared = self._shared.setdefault((rerun.module, subsets.kind_of(rerun.inputs)), set())
        shared |= unlike
        parameters = [p for p in rerun.module.parameters() if p in self.names and is_thorough]
        finding = rerun.probe(self.engine, samples, secrets.randbits(62), parameters, shared)
        name = next(name for name, part in self.model.named_modules() if part is rerun.module)
        if finding.mixing:
            _refuse(f"In {name or 'the model'!r}: {finding.mixing}")
        if finding.doubt:
            _refuse(f"Whether {name or 'the model'!r} mixes examples is unknown: {finding.doubt}.")
        return finding

    def _is_one_layer(self, forward: Forward) -> bool:
        """A known layer that is called on its own mixes nothing that the other probe would miss."""
        layers = (block.layer for block in self.blocks)
        return any(x.module is forward.module and not x.by_operator for x in layers)

    @property
    def _probe_is_due(self) -> bool:
        return (self._batches + 1).bit_count() == 1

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


def _with_axes(marked: Iterable[alone.Marked], findings: Mapping[Forward, Finding]) -> Edges:
    return [(edge, findings[x].axes[place]) for edge, x, place in marked if x in findings]


def _check_rows(edges: Edges, grads: Sequence[Tensor | None], example: int, count: int) -> None:
    for (_, axis), grad in zip(edges, grads, strict=True):
        if grad is not None and independence.reaches_others(grad, axis, example, count):
            _refuse("One example's loss reaches a part of the output that is not its own.")


def _refuse(problem: str) -> NoReturn:
    refuse(f"{problem} {_INSTEAD}")
