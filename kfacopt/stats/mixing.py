"""Works out how many samples a forward had, and whether its layers keep them apart."""

import weakref
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor, nn

from kfacopt.engine.listener import Forward
from kfacopt.engine.outputs import tensors_in
from kfacopt.engine.uses import Graph
from kfacopt.samples import independence
from kfacopt.samples.independence import Outputs
from kfacopt.samples.recorder import Recorder
from kfacopt.samples.substitution import Rerun

_SPLITS = 3
"""These part every pair among 8 samples, and seven pairs in eight among more."""

# Probing takes several passes, so the batch size at which each model's graphs passed is kept,
# for those that would pass whatever their values.
_passed: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()


def examine(
    recorder: Recorder, graph: Graph, forward: Forward, inputs: object, outputs: Sequence[Tensor]
) -> tuple[int, str | None]:
    """The number of samples, and why rows of the layers are not those samples, if so."""
    leading = next((x for x in tensors_in(inputs) if x.dim()), outputs[0])
    axes, problems = _sample_axes(recorder.model), []
    for samples, reading in _readings(outputs, axes, len(leading)):
        if (problem := problem_behind(recorder, graph, reading, samples)) is None:
            break
        problems.append((samples, problem))
    else:
        return problems[0]
    if not forward.returns_loss or forward.module is None:
        return samples, None
    # The outputs were those of a part, so only the inputs can say which axis is the sample.
    if samples not in leading.shape[: len(axes)]:
        return len(leading), None
    passed, key = _record(recorder.model, graph, "inputs")
    if samples >= 2 * passed.get(key, 0):
        problem = Rerun.of(forward.module, inputs).problem(recorder.layers, samples, axes)
        passed[key] = 0 if problem else samples
    return samples, problem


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


def _sample_axes(model: nn.Module) -> list[int]:
    """The first; but a model that holds torch's sequence-first layers may use the second."""
    kinds = nn.MultiheadAttention, nn.RNNBase
    declared = any(isinstance(m, kinds) and not m.batch_first for m in model.modules())
    return [0, 1] if declared else [0]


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
