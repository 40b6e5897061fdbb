"""Checks by behaviour that row n of every layer belongs to sample n, and to no other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice, product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.engine.graph import nodes_behind
from kfacopt.engine.listener import Forward
from kfacopt.layers.call import Call
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import Patches, dense
from kfacopt.samples.recorder import Recorder, send

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_ADVICE = "Keep the samples apart and on the first axis of every layer's input."
_PICKS = "Index", "Gather", "Scatter", "Take", "Put", "Embedding", "Roll"

Outputs = Sequence[tuple[Tensor, int]]
"""Tensors, each with the axis that its samples lie along, in one row or several each."""


class Verdict(NamedTuple):
    problem: str | None
    has_silent_layers: bool = False
    """Whether any got no gradient at all, as below one that starts at zero."""


def batch_norm_problem(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORMS) and (module.training or module.running_mean is None):
            return (
                f"{name!r} ({type(module).__name__}) normalizes by the batch's statistics, which "
                "mixes the samples. Put it in eval mode, or use GroupNorm or LayerNorm."
            )
    return None


def row_count_problem(calls: Iterable[Call], samples: int) -> str | None:
    wrong = (call for call in calls if call.samples != samples)
    return next((_wrong_length(call.layer.name, call.samples, samples) for call in wrong), None)


def _wrong_length(name: str, length: int, samples: int) -> str:
    return (
        f"The first axis of {name or 'the model'!r} has length {length}, but there are {samples} "
        f"samples. {_ADVICE}"
    )


def probe(recorder: Recorder, outputs: Outputs, samples: int) -> Verdict:
    """Send back half of the samples' outputs at a time. No gradient may cross to the other half."""
    alive: dict[str, bool] = {}
    for chosen, vectors in _halves(outputs, samples):
        reached = _send(recorder, outputs, vectors, lambda call: _reached(_source(call)))
        for name, rows in reached:
            if len(rows) != samples:
                return Verdict(_wrong_length(name, len(rows), samples))
        for name, rows in reached:
            if (rows & ~chosen).any():
                return Verdict(
                    f"At {name or 'the model'!r}, one sample's gradient reaches another's row: its "
                    "first axis is not the sample, though it is as long, or something after it "
                    f"mixes the samples. {_ADVICE}"
                )
            alive[name] = alive.get(name, False) or bool(rows.any())
    return Verdict(None, not all(alive.values()))


def keeps_apart(recorder: Recorder, outputs: Outputs, samples: int) -> bool:
    """Return False if the samples are seen to mix, whichever axis the layers hold them on.

    The witness is the earliest call that has an axis for them.
    """

    def by_axis(call: Call) -> Tensor:
        grad = call.grad
        # A table of positions may be as long as the batch by chance.
        leading = (
            0 if isinstance(call.layer, Embedding) and grad.dim() == 2 else max(1, grad.dim() - 1)
        )
        axes = [axis for axis in (0, 1)[:leading] if grad.shape[axis] == samples]
        rows = [_reached(grad.movedim(axis, 0)) for axis in axes]
        return torch.stack(rows) if rows else grad.new_zeros(0, samples, dtype=torch.bool)

    crosses = torch.tensor(False, device="cpu")
    for chosen, vectors in _halves(outputs, samples):
        witnesses = [rows for _, rows in _send(recorder, outputs, vectors, by_axis) if len(rows)]
        crosses = crosses | (witnesses[-1] & ~chosen).any(1) if witnesses else crosses
    return not crosses.all()


def may_begin_to_mix(recorder: Recorder, outputs: Outputs, samples: int) -> bool:
    """Return whether other values in a graph that passed `probe` could mix the samples.

    Half of the samples send back NaN, which unlike a number gets past a weight or mask of zero. It
    must reach every operation, none of which may pick rows by index, and no other sample's row.
    """
    doubts: list[bool] = []

    def note(name: str, grads: Sequence[Tensor | None]) -> None:
        if given := [grad for grad in grads if grad is not None and grad.numel()]:
            doubts.append(name.startswith(_PICKS) or not any(x.isnan().any() for x in given))

    def tainted(call: Call) -> Tensor:
        return _source(call).isnan().flatten(1).any(1)

    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        for node in nodes_behind(y.grad_fn for y, _ in outputs):
            stack.enter_context(node.register_prehook(partial(note, node.name())))
        for chosen, noise in islice(_halves(outputs, samples), 2):
            vectors = [x.masked_fill_(x != 0, torch.nan) for x in noise]
            reached = _send(recorder, outputs, vectors, tainted)
            doubts += [bool(rows[~chosen].any()) for _, rows in reached]
    return any(doubts)


def _send(
    recorder: Recorder,
    outputs: Outputs,
    vectors: Sequence[Tensor],
    read: Callable[[Call], Tensor],
) -> list[tuple[str, Tensor]]:
    """Return what `read` says of each call's rows. No B is kept, so this takes no extra memory."""
    reached = []

    def receive(forward: Forward, call: Call) -> None:
        reached.append((call.layer.name, read(call)))

    send({recorder: receive}, [y for y, _ in outputs], vectors, retain_graph=True)
    return [(name, rows.cpu()) for name, rows in reached]


def _halves(outputs: Outputs, samples: int) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield the halves of `log₂ N` splits, which part every pair, each with noise in its rows."""
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(samples, generator=generator, device="cpu")
    for bit, side in product(range(max(1, samples - 1).bit_length()), (0, 1)):
        if (chosen := (order >> bit) % 2 == side).any():
            yield chosen, [_noise_in_rows(y, chosen, axis, generator) for y, axis in outputs]


def _noise_in_rows(y: Tensor, chosen: Tensor, axis: int, generator: torch.Generator) -> Tensor:
    shape = y.movedim(axis, 0).shape
    # Random, so that no invariance hides it; one sample's worth, as the logits may be huge.
    noise = torch.randn(y.numel() // len(chosen), generator=generator, device="cpu").to(y)
    return torch.outer(chosen.to(y), noise).view(shape).movedim(0, axis)


def _source(call: Call) -> Tensor:
    rows = call.backprops
    return rows.source if isinstance(rows, Patches) else dense(rows)


def _reached(rows: Tensor) -> Tensor:
    """Return which rows along the first axis hold any gradient."""
    rows = rows.unsqueeze(-1)
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=torch.bool)
    largest: Tensor = torch.linalg.vector_norm(rows, torch.inf, dim=tuple(range(1, rows.dim())))
    # A sample that is not finite turns its own zeros to NaN, which is no sign of mixing.
    return (largest != 0) & largest.isfinite()
