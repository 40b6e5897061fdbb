"""Works out how many samples a forward had, and whether its layers keep them apart."""

import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.engine.listener import Forward
from kfacopt.engine.outputs import logits_in, tensors_in
from kfacopt.engine.replay import Replayed, ReplayError
from kfacopt.engine.uses import Graph
from kfacopt.precision import full_precision
from kfacopt.samples import independence
from kfacopt.samples.batch import Batch
from kfacopt.samples.independence import Outputs, batch_norm_problem
from kfacopt.samples.recorder import Recorder
from kfacopt.samples.removal import Rerun, output_tensors, sample_axes

_SPLITS = 3
"""These part every pair among 8 samples, and seven pairs in eight among more."""

# Probing takes several passes, so the batch size at which each model's graphs passed is kept,
# for those that would pass whatever their values.
_passed: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()


class Reading(NamedTuple):
    samples: int
    problem: str | None
    """Why rows of the layers are not those samples, if so."""
    axes: Sequence[int | None] | None = None
    """If the samples do not mix all the same: where each of `output_tensors` holds them."""


def examine(
    recorder: Recorder, graph: Graph, forward: Forward, inputs: object, output: object
) -> Reading:
    """How a forward that has just ended holds its samples."""
    outputs = [y for y in tensors_in((logits_in(output), output)) if y.dim() and y.requires_grad]
    leading = next((x for x in tensors_in(inputs) if x.dim()), outputs[0])
    axes, problems = sample_axes(recorder.model), []
    rerun = forward.module and Rerun.of(forward.module, inputs, output, forward.returns_loss)
    for samples, reading in _readings(outputs, axes, len(leading)):
        problem = problem_behind(recorder, graph, reading, samples)
        # Through a frozen layer no gradient crosses, and a part's outputs need not be the model's.
        if problem is None and rerun and (forward.returns_loss or len(axes) > 1):
            if forward.returns_loss and samples not in leading.shape[: len(axes)]:
                return Reading(len(leading), None)
            places = (n for n, y in enumerate(output_tensors(output)) if y is outputs[0])
            problem = _mixing(recorder, graph, rerun, samples, next(places, 0), reading[0][1])
        if problem is None and not (graph.strays or _fails_replay(recorder, graph, outputs[0])):
            return Reading(samples, None)
        problems.append(Reading(samples, problem))
    if batch_norm_problem(recorder.model) or not rerun or not recorder.wants_gradients:
        return problems[0]
    for samples, problem, _ in problems:
        if samples == 1:
            return Reading(1, problem, [None] * len(rerun.outputs))
        finding = rerun.probe(recorder.engine, samples, recorder.names)
        if not (finding.mixing or finding.doubt):
            return Reading(samples, problem, finding.axes)
    return problems[0]


def _mixing(
    recorder: Recorder, graph: Graph, rerun: Rerun, samples: int, place: int, axis: int
) -> str | None:
    """Why the output at this place does not hold the samples along this axis, if that shows."""
    passed, key = _record(recorder.model, graph, ("inputs", axis))
    if samples < max(2, 2 * passed.get(key, 0)):
        return None
    problem, _, axes = rerun.probe(recorder.engine, samples)
    if axes and axes[place] not in (axis, None):
        problem = f"The output holds the samples along axis {axes[place]}, not {axis}."
    passed[key] = 0 if problem else samples
    return problem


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
        problem, silent = independence.probe(recorder, outputs, samples, _SPLITS)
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
    first, *others = dict.fromkeys(outputs)
    for axis in axes if first.dim() > 2 else [0]:
        samples = first.shape[axis]
        for other in axis, 1 - axis:  # a recurrent state has them on its second axis
            alike = [(y, other) for y in others if y.shape[other:][:1] == (samples,)]
            if alike or other == axis:
                yield samples, [(first, axis), *alike]
    if 0 < inputs < len(first) and len(first) % inputs == 0:  # flattened, or squeezed
        yield inputs, [(first, 0)]
