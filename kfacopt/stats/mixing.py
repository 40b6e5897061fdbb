"""Works out how many samples a forward had, and whether its layers keep them apart."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.containers import logits_in, tensors_in
from kfacopt.devices import full_precision
from kfacopt.engine.listener import Forward
from kfacopt.engine.uses import Graph
from kfacopt.samples import independence
from kfacopt.samples.batch import Batch
from kfacopt.samples.independence import Outputs, batch_norm_problem
from kfacopt.samples.recorder import Recorder
from kfacopt.samples.replay import Replayed, ReplayError

_AMBIGUOUS = (
    "The samples could lie along the output's first axis or its second, and no trained layer shows "
    "which. Return logits with the samples first, and call any frozen time-first part separately."
)

# Probing takes several passes, so the batch size at which each model's graphs passed is kept,
# for those that would pass whatever their values.
_passed: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()


class Reading(NamedTuple):
    samples: int
    problem: str | None
    """Why rows of the layers are not those samples, if so."""
    outputs: Outputs = ()
    """If the samples do not mix all the same, where the outputs hold them."""


def outputs_in(output: object) -> list[Tensor]:
    """Return the tensors that a loss may read, with the logits first."""
    tensors = tensors_in((logits_in(output), output))
    return list(dict.fromkeys(y for y in tensors if y.dim() and y.requires_grad))


def examine(
    recorder: Recorder,
    graph: Graph,
    forward: Forward,
    inputs: object,
    outputs: Sequence[Tensor],
    returns_loss: bool,
) -> Reading:
    """Return how a forward that has just ended holds its samples.

    Args:
        returns_loss: Whether the outputs are only those of the model's last part.
    """
    first, kinds = outputs[0], (nn.MultiheadAttention, nn.RNNBase)
    leading = next((x for x in tensors_in(inputs) if x.dim()), first)
    is_time_first = any(
        isinstance(x, kinds) and not x.batch_first for x in recorder.model.modules()
    )
    axes = [0, 1] if is_time_first and first.dim() > 2 else [0]
    axes = [axis for axis in axes if first.shape[axis] == forward.samples] or axes
    # No gradient crosses a frozen layer, so a time may pass for a sample.
    is_square = returns_loss and first.dim() > 2 and len(first) == first.shape[1] > 1
    if (len(axes) > 1 or is_square) and _is_ambiguous(recorder, graph, first):
        return Reading(len(first), _AMBIGUOUS)
    failures = []
    for samples, reading in _readings(outputs, axes, len(leading)):
        problem = problem_behind(recorder, graph, reading, samples)
        if problem is None and returns_loss and samples not in leading.shape[: 1 + is_time_first]:
            return Reading(len(leading), None)
        if problem is None and not (graph.strays or _fails_replay(recorder, graph, first)):
            return Reading(samples, None)
        failures.append(Reading(samples, problem, reading))
    if recorder.wants_gradients and not batch_norm_problem(recorder.model):
        for failure in failures:
            if failure.samples == 1:
                return failure._replace(outputs=[(y, 0) for y in outputs])
            if independence.keeps_apart(recorder, failure.outputs, failure.samples):
                return failure
    return failures[0]._replace(outputs=())


def _is_ambiguous(recorder: Recorder, graph: Graph, output: Tensor) -> bool:
    """Return whether the rows along each of the output's first two axes stay apart."""
    passed, key = _record(recorder.model, graph, output.shape[:2])
    if key in passed or not graph.taps:
        return False
    if all(independence.keeps_apart(recorder, [(output, a)], output.shape[a]) for a in (0, 1)):
        return True
    passed[key] = 1
    return False


def _fails_replay(recorder: Recorder, graph: Graph, output: Tensor) -> bool:
    layers = (layer for layer, _ in graph.taps.values())
    if not (recorder.wants_gradients and any(isinstance(layer, Replayed) for layer in layers)):
        return False
    passed, key = _record(recorder.model, graph, "replay")
    if key not in passed:
        calls = recorder.send([output], [torch.ones_like(output)])
        try:
            with full_precision([output.device]):
                _ = Batch([call for call in calls if isinstance(call.layer, Replayed)], 0).gradients
        except ReplayError:
            return True
        passed[key] = 1
    return False


def problem_behind(recorder: Recorder, graph: Graph, outputs: Outputs, samples: int) -> str | None:
    """Why rows of the layers are not the outputs' samples, if so."""
    if problem := independence.batch_norm_problem(recorder.model):
        return problem
    if not (samples and graph.taps):
        return None
    reading = tuple((axis, y.shape[axis] // samples) for y, axis in outputs)
    passed, key = _record(recorder.model, graph, reading)
    if samples >= 2 * passed.get(key, 0):
        problem, silent = independence.probe(recorder, outputs, samples)
        is_open = problem or silent or independence.may_begin_to_mix(recorder, outputs, samples)
        passed[key] = 0 if is_open else samples
    return problem


def _record(model: nn.Module, graph: Graph, check: Hashable) -> tuple[dict[int, int], int]:
    modes = (module.training for module in model.modules())
    names = (layer.name for layer, _ in graph.taps.values())
    return _passed.setdefault(model, {}), hash((*graph.operations, *names, *modes, check))


def _readings(
    outputs: Sequence[Tensor], axes: Sequence[int], inputs: int
) -> Iterator[tuple[int, Outputs]]:
    """Each way in which the outputs may hold samples, and how many. The usual one is first."""
    first, *others = outputs
    for axis in axes:
        samples = first.shape[axis]
        for other in axis, 1 - axis:  # a recurrent state has them on its second axis
            alike = [(y, other) for y in others if y.shape[other:][:1] == (samples,)]
            if alike or other == axis:
                yield samples, [(first, axis), *alike]
    if 0 < inputs < len(first) and len(first) % inputs == 0:  # flattened, or squeezed
        yield inputs, [(first, 0)]
