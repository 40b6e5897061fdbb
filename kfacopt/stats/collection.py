"""The `collect` block: which backward passes go to which statistics."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.listener import Forward
from kfacopt.engine.outputs import logits_in, tensors_in
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes, Selection, selected, unwrap
from kfacopt.precision import full_precision
from kfacopt.samples import independence
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Reached, Recorder
from kfacopt.stats import mixing
from kfacopt.stats.statistic import GradientStatistic, Statistic

open_collections: ContextVar[tuple["Collection", ...]] = ContextVar("open_collections", default=())


@contextmanager
def collect(
    model: nn.Module,
    *statistics: Statistic,
    only: Selection | None = None,
    layer_types: LayerTypes | None = None,
) -> Iterator[None]:
    """Feed the statistics with every backward pass of the forwards that run in this block.

    A block inside another on the same model sees the outer block's forwards too, so one forward
    can serve several matrices.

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
    """That of the block which is open on this model."""
    return next(one for one in open_collections.get() if one.model is unwrap(model))


@dataclass
class _Note:
    """What is known of a forward that has ended."""

    order: int
    samples: int | None = None
    problem: str | None = None
    stands_alone: bool = False
    """Whether it is a call of the whole model, and no other forward feeds it."""


class Collection(Recorder):
    """The hooks of one model's outermost block."""

    holds_calls = True

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], layer_types: LayerTypes | None
    ) -> None:
        super().__init__(model, parameters, layer_types)
        self.statistics: list[Statistic] = []
        self._notes: weakref.WeakKeyDictionary[Forward, _Note] = weakref.WeakKeyDictionary()
        self._order = count()
        self._backward_id: int | None = None
        self._reached: Reached = []
        self._strays: list[Tensor] = []
        self.uses.arrivals = dict.fromkeys(self.replayed)
        for handle in self.uses.watch_backward(self._met_stray):
            self.engine.keep(handle)

    def close(self) -> None:
        super().close()
        self.uses.release()
        self._reached = []

    def logits(self, forward: Forward, inputs: object, output: object) -> dict[object, Tensor]:
        note = self._notes[forward] = _Note(next(self._order))
        outputs = [
            y for y in tensors_in((logits_in(output), output)) if y.dim() and y.requires_grad
        ]
        if not outputs:
            return {}
        forward.shape, graph = outputs[0].shape, self.uses.behind(outputs)
        fed = any(source is not forward for _, source in graph.taps.values())
        note.stands_alone = forward.module is self.model and not fed
        note.samples, note.problem = mixing.examine(self, graph, forward, inputs, outputs)
        return {}

    def reached_by_user(self, forward: Forward, call: Call) -> None:
        self._join_backward()
        self._reached.append((forward, call))

    def _met_stray(self, parameter: Tensor) -> None:
        self._join_backward()
        self._strays.append(parameter)

    def _join_backward(self) -> None:
        if self._backward_id != internals.backward_id():
            self._backward_id, self._reached, self._strays = internals.backward_id(), [], []
            internals.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        reached, self._reached = self._reached, []
        arrivals, self.uses.arrivals = self.uses.arrivals, dict.fromkeys(self.replayed)
        if self._strays and self.statistics:
            raise self.stray_error(self._strays[0])
        batches = self.batches(reached)
        if any(isinstance(statistic, GradientStatistic) for statistic in self.statistics):
            self._check_replays(batches, arrivals)
        self.deliver(batches)

    def _check_replays(
        self, batches: Sequence[Batch], arrivals: dict[Tensor, Tensor | None]
    ) -> None:
        """A replay misses what reaches the loss from the middle of a module, and falls short."""
        eps = max((torch.finfo(c.grad.dtype).eps for b in batches for c in b.calls), default=0)
        with full_precision(parameter.device for parameter in arrivals):
            for p, arrived in arrivals.items():
                if arrived is not None:
                    rows = [b.gradients[p].rows() for b in batches if p in b.gradients]
                    missing = arrived.to_dense().flatten() - sum(own.sum(0) for own in rows)
                    if missing.norm() > eps ** (1 / 3) * sum(own.norm(dim=1).sum() for own in rows):
                        raise self.stray_error(p)

    @property
    def needs_samples(self) -> bool:
        return any(statistic._needs_samples for statistic in self.statistics)

    def batches(self, reached: Reached, samples: int | None = None) -> list[Batch]:
        """Separate calls of the whole model are batches of their own. Others share their samples.

        With `samples`, the caller has made sure that all calls are about that many same samples.
        """
        calls: dict[Forward, list[Call]] = {}
        for forward, call in reached:
            calls.setdefault(forward, []).append(call)
        notes = {forward: self._notes.get(forward) or _Note(-1) for forward in calls}
        forwards = sorted(calls, key=lambda forward: notes[forward].order)
        apart = samples is None and all(note.stands_alone for note in notes.values())
        batches = []
        for group in [[forward] for forward in forwards] if apart or not forwards else [forwards]:
            own = [call for forward in group for call in calls[forward]]
            sizes = samples, notes[group[-1]].samples, own[0].samples
            size = next(size for size in sizes if size is not None)
            if self.needs_samples:
                problems = [notes[forward].problem for forward in group if samples is None]
                if problem := next(
                    filter(None, problems), independence.row_count_problem(own, size)
                ):
                    raise RuntimeError(f"Per-sample statistics would be wrong. {problem}")
            batches.append(Batch(own, size, masked=group[0].masked, output_shape=group[-1].shape))
        return batches

    def deliver(self, batches: Sequence[Batch]) -> None:
        with full_precision(parameter.device for parameter in self.names):
            for batch in batches:
                for statistic in self.statistics:
                    statistic._check(batch)
                if any(isinstance(s, GradientStatistic) for s in self.statistics):
                    _ = batch.gradients  # a module may refuse, and none may have changed by then
            for batch in batches:
                for statistic in self.statistics:
                    statistic._absorb(batch)
                    statistic._passes += 1
