"""Works out how many samples a forward had, and checks by behaviour that they stay apart."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.containers import logits_in, tensors_in
from kfacopt.engine.graph import nodes_behind
from kfacopt.engine.listener import Forward
from kfacopt.engine.uses import Graph
from kfacopt.layers.call import Call
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import Patches, dense
from kfacopt.samples.batch import Batch, unexplained
from kfacopt.samples.recorder import Recorder, send
from kfacopt.samples.replay import Replayed, ReplayError

Outputs = Sequence[tuple[Tensor, int]]
"""Each output is paired with its sample axis, along which a sample has one row or several."""

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_INDEXING_OPERATIONS = "Index", "Gather", "Scatter", "Take", "Put", "Embedding", "Roll"
_ADVICE = "Keep the samples apart and on the first axis of every layer's input."
_AMBIGUOUS = (
    "The samples could lie along the output's first axis or its second, and no trained layer shows "
    "which. Return logits with the samples first, and call any frozen time-first part separately."
)

# Probing takes several passes, so the batch size at which a graph passed is remembered, unless
# other values could make that graph mix.
_passed: weakref.WeakKeyDictionary[nn.Module, dict[int, int]] = weakref.WeakKeyDictionary()


class SampleLayout(NamedTuple):
    """A layout says how many samples a forward had, and how to get their gradients."""

    samples: int
    problem: str | None
    """This says why the layers' rows are not those samples. It is None if they are."""
    outputs: Outputs = ()
    """These are set if the rows cannot be used, but a backward pass for each sample can."""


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
) -> SampleLayout:
    """Return how a forward that has just ended holds its samples.

    Args:
        returns_loss: Whether the outputs are only those of the model's last part.
    """
    first, kinds = outputs[0], (nn.MultiheadAttention, nn.RNNBase)
    first_input = next((x for x in tensors_in(inputs) if x.dim()), first)
    is_time_first = any(
        isinstance(x, kinds) and not x.batch_first for x in recorder.model.modules()
    )
    axes = [0, 1] if is_time_first and first.dim() > 2 else [0]
    axes = [axis for axis in axes if first.shape[axis] == forward.samples] or axes
    # No gradient crosses a frozen layer, so a time may pass for a sample.
    is_square = returns_loss and first.dim() > 2 and len(first) == first.shape[1] > 1
    if (len(axes) > 1 or is_square) and _is_ambiguous(recorder, graph, first):
        return SampleLayout(len(first), _AMBIGUOUS)
    failures = []
    for samples, layout in _candidate_layouts(outputs, axes, len(first_input)):
        problem = problem_behind(recorder, graph, layout, samples)
        fits_input = samples in first_input.shape[: 1 + is_time_first]
        if problem is None and returns_loss and not fits_input:
            return SampleLayout(len(first_input), None)
        if problem is None and not (graph.strays or _fails_replay(recorder, graph, first)):
            return SampleLayout(samples, None)
        failures.append(SampleLayout(samples, problem, layout))
    if recorder.wants_gradients and not batch_norm_problem(recorder.model):
        # If the outputs allow several counts of samples, a layer has to confirm the one taken.
        is_only_count = len({failure.samples for failure in failures}) == 1
        for failure in sorted(failures, key=lambda failure: failure.problem is not None):
            if failure.samples == 1:
                return failure._replace(outputs=[(y, 0) for y in outputs])
            if _keeps_apart(recorder, failure.outputs, failure.samples, default=is_only_count):
                return failure
    return failures[0]._replace(outputs=())


def _is_ambiguous(recorder: Recorder, graph: Graph, output: Tensor) -> bool:
    """Return whether the rows along each of the output's first two axes stay apart."""
    passed, key = _cache_entry(recorder.model, graph, output.shape[:2])
    if key in passed or not graph.taps:
        return False
    if all(_keeps_apart(recorder, [(output, a)], output.shape[a]) for a in (0, 1)):
        return True
    passed[key] = 1
    return False


def _fails_replay(recorder: Recorder, graph: Graph, output: Tensor) -> bool:
    """Return whether an unknown module cannot be run again on one sample at a time."""
    layers = (layer for layer, _ in graph.taps.values())
    if not (recorder.wants_gradients and any(isinstance(layer, Replayed) for layer in layers)):
        return False
    passed, key = _cache_entry(recorder.model, graph, "replay")
    if key not in passed:
        ((_, (vector,)),) = islice(_noise_by_halves([(output, 0)], 1), 1)
        calls, replayed = recorder.send([output], [vector]), list(recorder.replayed)
        # The outputs may agree though the module mixes, as behind a gate that starts at zero.
        with recorder.engine.backward.sending([output.grad_fn]), recorder.engine.backward.paused():
            totals = torch.autograd.grad(output, replayed, vector, True, allow_unused=True)
        try:
            if unexplained([Batch(calls, 0)], dict(zip(replayed, totals, strict=True))) is not None:
                return True
        except ReplayError:
            return True
        passed[key] = 1
    return False


def problem_behind(recorder: Recorder, graph: Graph, outputs: Outputs, samples: int) -> str | None:
    """Return why the layers' rows are not the outputs' samples, or None if they are."""
    if problem := batch_norm_problem(recorder.model):
        return problem
    if not (samples and graph.taps):
        return None
    layout = tuple((axis, y.shape[axis] // samples) for y, axis in outputs)
    passed, key = _cache_entry(recorder.model, graph, layout)
    if samples >= 2 * passed.get(key, 0):
        problem, has_unreached = _probe(recorder, outputs, samples)
        must_repeat = problem or has_unreached or _may_begin_to_mix(recorder, outputs, samples)
        passed[key] = 0 if must_repeat else samples
    return problem


def _cache_entry(model: nn.Module, graph: Graph, check: Hashable) -> tuple[dict[int, int], int]:
    modes = (module.training for module in model.modules())
    names = (layer.name for layer, _ in graph.taps.values())
    return _passed.setdefault(model, {}), hash((*graph.operations, *names, *modes, check))


def _candidate_layouts(
    outputs: Sequence[Tensor], axes: Sequence[int], input_length: int
) -> Iterator[tuple[int, Outputs]]:
    """Yield each possible count of samples with the outputs' axes, the usual one first."""
    first, *others = outputs
    for axis in axes:
        samples = first.shape[axis]
        for other in axis, 1 - axis:  # a recurrent state has them on its second axis
            alike = [(y, other) for y in others if y.shape[other:][:1] == (samples,)]
            if alike or other == axis:
                yield samples, [(first, axis), *alike]
    # Stacked heads have the samples second, as do the logits for a CTC loss.
    if first.dim() > 2 and len(first) != first.shape[1] == input_length:
        yield input_length, [(y, 1) for y in outputs if y.shape[1:2] == (input_length,)]
    if 0 < input_length < len(first) and len(first) % input_length == 0:  # flattened, or squeezed
        yield input_length, [(first, 0)]


def batch_norm_problem(model: nn.Module) -> str | None:
    """Return a message if any BatchNorm uses the batch's statistics."""
    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORMS) and (module.training or module.running_mean is None):
            return (
                f"{name!r} ({type(module).__name__}) normalizes by the batch's statistics, which "
                "mixes the samples. Put it in eval mode, or use GroupNorm or LayerNorm."
            )
    return None


def row_count_problem(lengths: Iterable[tuple[str, int]], samples: int) -> str | None:
    """Return a message if any named layer's first axis is not `samples` long."""
    for name, length in lengths:
        if length != samples:
            return (
                f"The first axis of {name or 'the model'!r} has length {length}, but there are "
                f"{samples} samples. {_ADVICE}"
            )
    return None


def _probe(recorder: Recorder, outputs: Outputs, samples: int) -> tuple[str | None, bool]:
    """Send back half of the samples' outputs at a time. No gradient may cross to the other half.

    Return the problem, if any, and whether some layer got no gradient at all, as happens below a
    weight that starts at zero.
    """
    has_gradient: dict[str, bool] = {}
    for chosen, vectors in _noise_by_halves(outputs, samples):
        reached = _send(recorder, outputs, vectors, lambda call: _nonzero_rows(_backprops(call)))
        if problem := row_count_problem(((name, len(rows)) for name, rows in reached), samples):
            return problem, False
        for name, rows in reached:
            if (rows & ~chosen).any():
                return (
                    f"At {name or 'the model'!r}, one sample's gradient reaches another's row: its "
                    "first axis is not the sample, though it is as long, or something after it "
                    f"mixes the samples. {_ADVICE}"
                ), False
            has_gradient[name] = has_gradient.get(name, False) or bool(rows.any())
    return None, not all(has_gradient.values())


def _keeps_apart(recorder: Recorder, outputs: Outputs, samples: int, default: bool = True) -> bool:
    """Return whether the samples stay apart, whichever axis the layers hold them on.

    The earliest call that has an axis of that length decides. With no such call, return `default`.
    """

    def by_axis(call: Call) -> Tensor:
        grad = call.grad
        # A table of positions may be as long as the batch by chance.
        is_table = isinstance(call.layer, Embedding) and grad.dim() == 2
        leading = 0 if is_table else max(1, grad.dim() - 1)
        axes = [axis for axis in (0, 1)[:leading] if grad.shape[axis] == samples]
        rows = [_nonzero_rows(grad.movedim(axis, 0)) for axis in axes]
        return torch.stack(rows) if rows else grad.new_zeros(0, samples, dtype=torch.bool)

    crossings = []
    for chosen, vectors in _noise_by_halves(outputs, samples):
        if calls := [rows for _, rows in _send(recorder, outputs, vectors, by_axis) if len(rows)]:
            crossings.append((calls[-1] & ~chosen).any(1))
    return not reduce(torch.logical_or, crossings).all() if crossings else default


def _may_begin_to_mix(recorder: Recorder, outputs: Outputs, samples: int) -> bool:
    """Return whether other values in a graph that passed `_probe` could mix the samples.

    Half of the samples send back NaN, which unlike a number gets past a weight or mask of zero. It
    must reach every operation, none of which may pick rows by index, and no other sample's row.
    """
    may_mix: list[bool] = []

    def note(name: str, grads: Sequence[Tensor | None]) -> None:
        if given := [grad for grad in grads if grad is not None and grad.numel()]:
            picks_rows = name.startswith(_INDEXING_OPERATIONS)
            may_mix.append(picks_rows or not any(x.isnan().any() for x in given))

    def has_nan(call: Call) -> Tensor:
        return _backprops(call).isnan().flatten(1).any(1)

    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for node in nodes_behind(y.grad_fn for y, _ in outputs):
            stack.enter_context(node.register_prehook(partial(note, node.name())))
        for chosen, noise in islice(_noise_by_halves(outputs, samples), 2):
            vectors = [x.masked_fill_(x != 0, torch.nan) for x in noise]
            reached = _send(recorder, outputs, vectors, has_nan)
            may_mix += [bool(rows[~chosen].any()) for _, rows in reached]
    return any(may_mix)


def _send(
    recorder: Recorder,
    outputs: Outputs,
    vectors: Sequence[Tensor],
    read: Callable[[Call], Tensor],
) -> list[tuple[str, Tensor]]:
    """Return what `read` says of each call's rows. No B is kept, so this takes no extra memory."""
    reached = []

    def receive(forward: Forward, call: Call) -> None:
        if not call.layer.is_stack:
            reached.append((call.layer.name, read(call)))

    send({recorder: receive}, [y for y, _ in outputs], vectors, retain_graph=True)
    return [(name, rows.cpu()) for name, rows in reached]


def _noise_by_halves(outputs: Outputs, samples: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield the halves of `log₂ N` splits that separate every pair, with noise in their rows."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(samples, generator=generator, device="cpu")
    for bit, side in product(range(max(1, samples - 1).bit_length()), (0, 1)):
        if (chosen := (order >> bit) % 2 == side).any():
            yield chosen, [_noise_in_rows(y, chosen, axis, generator) for y, axis in outputs]


def _noise_in_rows(y: Tensor, chosen: Tensor, axis: int, generator: torch.Generator) -> Tensor:
    shape = y.movedim(axis, 0).shape
    # No invariance can hide random noise. All samples share it, as the logits may be huge.
    noise = torch.randn(y.numel() // len(chosen), generator=generator, device="cpu").to(y)
    return torch.outer(chosen.to(y), noise).view(shape).movedim(0, axis)


def _backprops(call: Call) -> Tensor:
    rows = call.backprops
    return rows.source if isinstance(rows, Patches) else dense(rows)


def _nonzero_rows(rows: Tensor) -> Tensor:
    """Return which rows along the first axis hold any gradient."""
    rows = rows.unsqueeze(-1)
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=torch.bool)
    largest: Tensor = torch.linalg.vector_norm(rows, torch.inf, dim=tuple(range(1, rows.dim())))
    # A sample that is not finite turns its own zeros to NaN, which is no sign of mixing.
    return (largest != 0) & largest.isfinite()
