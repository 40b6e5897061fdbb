"""Checks by behaviour that row n of every layer belongs to sample n, and to no other."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt.engine.listener import Forward
from kfacopt.engine.outputs import gradients_shown
from kfacopt.layers.call import Call
from kfacopt.layers.rows import Patches, dense
from kfacopt.samples.recorder import Recorder, send

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_ADVICE = "Keep the samples apart and on the first axis of every layer's input."
_PICKS = "Index", "Gather", "Scatter", "Take", "Put", "Embedding", "Roll"

Outputs = Sequence[tuple[Tensor, int]]
"""Tensors, each with the axis that its samples lie along, in one row or several each."""


class Verdict(NamedTuple):
    problem: str | None
    silent: frozenset[str] = frozenset()
    """The layers that got no gradient at all, as below one that starts at zero."""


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


def probe(recorder: Recorder, outputs: Outputs, samples: int, splits: int | None) -> Verdict:
    """Send back some samples' outputs alone, then the others'. No gradient may cross over.

    Each of the `splits` parts half of the pairs of samples. None takes `log₂ N`, and parts all.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(samples, generator=generator, device="cpu")
    silent: set[str] = set()
    for bit in range(max(1, samples - 1).bit_length())[:splits]:
        alive: dict[str, bool] = {}
        for chosen in _halves(order, bit):
            vectors = [_noise_in_rows(y, chosen, axis, generator) for y, axis in outputs]
            reached = _send(recorder, [y for y, _ in outputs], vectors, _rows_reached)
            for name, rows in reached:
                if len(rows) != samples:
                    return Verdict(_wrong_length(name, len(rows), samples))
            for name, rows in reached:
                if (rows & ~chosen).any():
                    return Verdict(
                        f"At {name or 'the model'!r}, one sample's gradient reaches another's row: "
                        "its first axis is not the sample, though it is as long, or something "
                        f"after it mixes the samples. {_ADVICE}"
                    )
                alive[name] = alive.get(name, False) or bool(rows.any())
        silent |= {name for name, reached in alive.items() if not reached}
    return Verdict(None, frozenset(silent))


def may_begin_to_mix(recorder: Recorder, outputs: Outputs, samples: int) -> bool:
    """Whether other values in a graph that passed `probe` could mix the samples.

    Half of the samples send back NaN, which unlike a number gets past a weight or mask of zero. It
    must reach every operation, none of which may pick rows by index, and no other sample's row.
    """
    doubts: list[bool] = []

    def note(node: Node, grads: Sequence[Tensor]) -> None:
        doubts.append(node.name().startswith(_PICKS) or not any(x.isnan().any() for x in grads))

    def tainted(call: Call) -> Tensor:
        return _source(call).isnan().flatten(1).any(1)

    generator, ends = torch.Generator().manual_seed(0), [y for y, _ in outputs]
    with torch.autograd.set_detect_anomaly(False), gradients_shown(ends, note):
        for chosen in _halves(torch.randperm(samples, generator=generator, device="cpu"), 0):
            noise = (_noise_in_rows(y, chosen, axis, generator) for y, axis in outputs)
            vectors = [x.masked_fill_(x != 0, torch.nan) for x in noise]
            doubts += [bool(x[~chosen].any()) for _, x in _send(recorder, ends, vectors, tainted)]
    return any(doubts)


def _send(
    recorder: Recorder,
    outputs: Sequence[Tensor],
    vectors: Sequence[Tensor],
    read: Callable[[Call], Tensor],
) -> list[tuple[str, Tensor]]:
    """What `read` says of each call's rows. No B is kept, so this takes no extra memory."""
    reached = []

    def receive(forward: Forward, call: Call) -> None:
        reached.append((call.layer.name, read(call)))

    send({recorder: receive}, outputs, vectors, retain_graph=True)
    return [(name, rows.cpu()) for name, rows in reached]


def _halves(order: Tensor, bit: int) -> Iterator[Tensor]:
    chosen = (order >> bit) % 2 == 0
    return (half for half in (chosen, ~chosen) if half.any())


def _noise_in_rows(y: Tensor, chosen: Tensor, axis: int, generator: torch.Generator) -> Tensor:
    shape = y.movedim(axis, 0).shape
    # Random, so that no invariance hides it; one sample's worth, as the logits may be huge.
    noise = torch.randn(y.numel() // len(chosen), generator=generator, device="cpu").to(y)
    return torch.outer(chosen.to(y), noise).view(shape).movedim(0, axis)


def _source(call: Call) -> Tensor:
    rows = call.backprops
    return rows.source if isinstance(rows, Patches) else dense(rows)


def _rows_reached(call: Call) -> Tensor:
    rows = _source(call)
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=torch.bool)
    largest: Tensor = torch.linalg.vector_norm(rows, torch.inf, dim=tuple(range(1, rows.dim())))
    # A sample that is not finite turns its own zeros to NaN, which is no sign of mixing.
    return (largest != 0) & largest.isfinite()
