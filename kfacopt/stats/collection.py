"""Routes the backward passes within `collect` to the statistics."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from kfacopt import internals
from kfacopt.devices import full_precision
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward
from kfacopt.engine.uses import Graph
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes, Selection, selected, unwrap
from kfacopt.samples import mixing
from kfacopt.samples.batch import Batch, unexplained
from kfacopt.samples.recorder import Reached, Recorder
from kfacopt.stats.passes import SamplePasses, bypasses, marked_outputs
from kfacopt.stats.statistic import GradientStatistic, Statistic

open_collections: ContextVar[tuple["Collection", ...]] = ContextVar("open_collections", default=())

_BYPASSED = (
    "Some layer's rows are not the samples, so the loss must reach the model only by the output of "
    "one whole call for each batch."
)


@contextmanager
def collect(
    model: nn.Module,
    *statistics: Statistic,
    only: Selection | None = None,
    layer_types: LayerTypes | None = None,
) -> Iterator[None]:
    """Feed the statistics with every backward pass of the forwards that run within `collect`.

    A `collect` nested in another on the same model sees the outer one's forwards too, so one
    forward can serve several curvature matrices.

    Args:
        model: The model. It is left as it was.
        only: Modules, parameters or their names, if not all trainable parameters are wanted.
        layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    for statistic in statistics:
        if not isinstance(statistic, Statistic):
            raise TypeError(
                f"collect takes statistics such as stats.SampleNorms(), not {statistic!r}."
            )
    others = open_collections.get()
    outer = next((other for other in others if other.model is unwrap(model)), None)
    if outer is not None and (only is not None or layer_types is not None):
        raise ValueError("Pass only= and layer_types= to the outermost collect of this model.")
    chosen = model.parameters() if only is None else selected(only, [unwrap(model)], "only")
    collection = outer or Collection(model, [p for p in chosen if p.requires_grad], layer_types)
    before = collection.statistics
    token = open_collections.set(others if outer else (*others, collection))
    try:
        for statistic in statistics:
            statistic._bind(collection)
        collection.statistics = list(dict.fromkeys([*before, *statistics]))
        yield
    finally:
        collection.statistics = before
        open_collections.reset(token)
        if outer is None:
            collection.close()


def collection_of(model: nn.Module) -> "Collection":
    """Return the collection that is open on this model."""
    return next(other for other in open_collections.get() if other.model is unwrap(model))


@dataclass
class _ForwardRecord:
    """This records what is known about a forward that has ended."""

    order: int
    samples: int | None = None
    problem: str | None = None
    passes: SamplePasses | None = None
    """These compute the per-sample gradients if the layers' rows are not the samples."""
    stands_alone: bool = False
    """Whether it is a call of the whole model, and no other forward feeds it."""


class Collection(Recorder):
    """A collection holds the hooks of one model's outermost `collect`."""

    holds_calls = taps_derivatives = True

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], layer_types: LayerTypes | None
    ) -> None:
        super().__init__(model, parameters, layer_types)
        self.statistics: list[Statistic] = []
        self._records = weakref.WeakKeyDictionary[Forward, _ForwardRecord]()
        self._order = count()
        self._backward_id: int | None = None
        self._reached: Reached = []
        self._strays: list[Tensor] = []
        self._with_passes: dict[Forward, None] = {}
        self.mark = object()
        self.uses.arrivals = dict.fromkeys(self.replayed)
        for handle in self.uses.watch_backward(self._met_stray):
            self.engine.cleanup.enter_context(handle)

    def close(self) -> None:
        super().close()
        self.uses.release()
        self._reached = []

    def forward_ended(
        self, forward: Forward, inputs: object, output: object, result: object
    ) -> dict[object, Tensor]:
        record = self._records[forward] = _ForwardRecord(next(self._order))
        if not (outputs := mixing.outputs_in(result)):
            return {}
        forward.shape, graph = outputs[0].shape, self.uses.behind(outputs)
        is_fed = any(source is not forward for _, source in graph.taps.values())
        record.stands_alone = forward.module is self.model and not is_fed
        layout = mixing.examine(
            self, graph, forward, inputs, outputs, returns_loss=result is not output
        )
        record.samples, record.problem = layout.samples, layout.problem
        if layout.outputs and record.stands_alone:
            record.passes = SamplePasses(self, layout.samples, Hook(self._output_reached, forward))
            record.passes.follow(layout.outputs, self.mark)
            self.uses.arrivals |= dict.fromkeys(self.names)
        return {}

    @property
    def wants_gradients(self) -> bool:  # type: ignore[override]
        kinds = (isinstance(x, GradientStatistic) or not x._needs_samples for x in self.statistics)
        return self.needs_samples and all(kinds)

    def checked_graph(self, outputs: Iterable[Tensor], allows_strays: bool = False) -> Graph:
        """Also allow stray uses behind the outputs of a forward that has a pass per sample."""
        outputs = list(outputs)
        if ends := {edge[:2] for y in outputs for edge in marked_outputs(self.mark, y)}:
            allows_strays |= not any(bypasses(y, ends, self.names) for y in outputs)
        graph = super().checked_graph(outputs, allows_strays)
        if not allows_strays and any(self._has_passes(x) for _, x in graph.taps.values()):
            raise RuntimeError(f"Per-sample statistics would be wrong. {_BYPASSED}")
        return graph

    def further_ends(self, outputs: Sequence[Tensor]) -> list[GradientEdge]:
        """Return the edges just past outputs with a pass per sample, as no layer may follow."""
        marked = outputs if any(record.passes for record in self._records.values()) else ()
        nodes = {edge.node for y in marked for edge in marked_outputs(self.mark, y)}
        return [GradientEdge(x, n) for node in nodes for x, n in node.next_functions if x]

    def _has_passes(self, forward: Forward) -> bool:
        return forward in self._records and self._records[forward].passes is not None

    def _output_reached(self, forward: Forward) -> None:
        if not self.engine.backward.is_sending:
            self._join_backward()
        self._with_passes[forward] = None

    def reached_by_user(self, forward: Forward, call: Call) -> None:
        self._join_backward()
        self._reached.append((forward, call))

    def _met_stray(self, parameter: Tensor) -> None:
        if self.engine.backward.is_paused or self.engine.backward.is_sending:
            return
        self._join_backward()
        self._strays.append(parameter)

    def _join_backward(self) -> None:
        if self._backward_id != internals.backward_id():
            self._backward_id, self._reached, self._strays = internals.backward_id(), [], []
            internals.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        reached, self._reached = self._reached, []
        arrivals, self.uses.arrivals = self.uses.arrivals, dict.fromkeys(self.uses.arrivals)
        # With a pass per sample, stray uses show in the gradients' sum.
        if self._strays and self.statistics and not self._with_passes:
            raise self.stray_error(self._strays[0])
        batches = self.batches(reached)
        # A replay misses what reaches the loss from the middle of a module.
        reads_gradients = any(isinstance(x, GradientStatistic) for x in self.statistics)
        if reads_gradients and (parameter := unexplained(batches, arrivals)) is not None:
            raise self.stray_error(parameter)
        self.deliver(batches)

    @property
    def needs_samples(self) -> bool:
        return any(statistic._needs_samples for statistic in self.statistics)

    def batches(self, reached: Reached, samples: int | None = None) -> list[Batch]:
        """Return a batch for each separate call of the whole model. Other calls share one.

        With `samples`, the caller has made sure that all calls are about that many same samples.
        """
        calls: dict[Forward, list[Call]] = {forward: [] for forward in self._with_passes}
        self._with_passes = {}
        for forward, call in reached:
            calls.setdefault(forward, []).append(call)
        records = {forward: self._records.get(forward) or _ForwardRecord(-1) for forward in calls}
        forwards = sorted(calls, key=lambda forward: records[forward].order)
        apart = samples is None and all(record.stands_alone for record in records.values())
        batches = []
        for group in [[forward] for forward in forwards] if apart or not forwards else [forwards]:
            group_calls = [call for forward in group for call in calls[forward]]
            if (passes := records[group[0]].passes) is not None and len(group) == 1:
                batches.append(passes.batch(group_calls, group[0]))
                continue
            sizes = samples, records[group[-1]].samples, group_calls[0].samples
            size = next(size for size in sizes if size is not None)
            if self.needs_samples:
                problems = [records[forward].problem for forward in group if samples is None]
                problems += [_BYPASSED for forward in group if records[forward].passes]
                lengths = ((x.layer.name, x.samples) for x in group_calls if not x.layer.is_stack)
                if problem := next(filter(None, problems), mixing.row_count_problem(lengths, size)):
                    raise RuntimeError(f"Per-sample statistics would be wrong. {problem}")
            batches.append(
                Batch(group_calls, size, masked=group[0].masked, output_shape=group[-1].shape)
            )
        return batches

    def deliver(self, batches: Sequence[Batch]) -> None:
        with full_precision(parameter.device for parameter in self.names):
            for batch in batches:
                for statistic in self.statistics:
                    statistic._check(batch)
                if any(isinstance(s, GradientStatistic) for s in self.statistics):
                    _ = batch.gradients  # a replay may raise, so do it before any sum changes
            for batch in batches:
                for statistic in self.statistics:
                    statistic._absorb(batch)
                    statistic._passes += 1
