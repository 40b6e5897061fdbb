"""Checks by behaviour that row n of every layer belongs to sample n, and to no other."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from kfacopt.engine.listener import Forward
from kfacopt.layers.call import Call
from kfacopt.layers.rows import Patches, dense
from kfacopt.samples.recorder import Recorder, send

_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
_ADVICE = "Keep the samples apart and on the first axis of every layer's input."


class Verdict(NamedTuple):
    problem: str | None
    silent: frozenset[str] = frozenset()
    """The layers that got no gradient at all, as below one that starts at zero."""


def batch_norm_problem(model: nn.Module) -> str | None:
    for name, module in model.named_modules():
        if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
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


def probe(
    recorder: Recorder,
    outputs: Sequence[Tensor],
    axis: int = 0,
    every_pair: bool = False,
    seed: int = 0,
    source: Tensor | None = None,
) -> Verdict:
    """Send back some samples' outputs alone, then the others'. No gradient may cross over.

    One split, at random, parts half of the pairs of samples; `every_pair` takes `log₂ N` splits.
    The gradient at `source`, an input of the model, shows mixing that comes before any layer.
    """
    samples, generator = outputs[0].shape[axis], torch.Generator().manual_seed(seed)
    order = torch.randperm(samples, generator=generator, device="cpu")
    silent: set[str] = set()
    for bit in range(max(1, samples - 1).bit_length() if every_pair else 1):
        alive: dict[str, bool] = {}
        at_source = []
        for chosen in _halves(order, bit):
            vectors = [_noise_in_rows(y, chosen, axis, generator) for y in outputs]
            reached, grads = _send(recorder, outputs, vectors, source)
            for name, rows in reached:
                if len(rows) != samples:
                    return Verdict(_wrong_length(name, len(rows), samples))
            for name, rows in reached:
                if (rows & ~chosen).any():
                    return Verdict(
                        f"At {name or 'the model'!r}, one sample's gradient reaches another's row: "
                        "its first axis is not the sample, or something after it mixes the "
                        f"samples. {_ADVICE}"
                    )
                alive[name] = alive.get(name, False) or bool(rows.any())
            at_source += [_nonzero(grad) for grad in grads if grad is not None]
        if len(at_source) == 2 and (at_source[0] & at_source[1]).any():
            return Verdict(
                "Several samples' losses depend on the same entry of the model's first input, so "
                f"something ahead of its trainable layers mixes the samples. {_ADVICE}"
            )
        silent |= {name for name, reached in alive.items() if not reached}
    return Verdict(None, frozenset(silent))


def _send(
    recorder: Recorder, outputs: Sequence[Tensor], vectors: Sequence[Tensor], source: Tensor | None
) -> tuple[list[tuple[str, Tensor]], Sequence[Tensor | None]]:
    """Which rows of each call get a gradient. No B is kept, so this takes no extra memory."""
    reached = []

    def receive(forward: Forward, call: Call) -> None:
        reached.append((call.layer.name, _rows_reached(call)))

    grads = send({recorder: receive}, outputs, vectors, True, [] if source is None else [source])
    return [(name, rows.cpu()) for name, rows in reached], grads


def _halves(order: Tensor, bit: int) -> Iterator[Tensor]:
    chosen = (order >> bit) % 2 == 0
    return (half for half in (chosen, ~chosen) if half.any())


def _noise_in_rows(y: Tensor, chosen: Tensor, axis: int, generator: torch.Generator) -> Tensor:
    shape = y.movedim(axis, 0).shape
    # Random, so that no invariance hides it; one sample's worth, as the logits may be huge.
    noise = torch.randn(shape[1:], generator=generator, device="cpu").to(y)
    return (chosen.to(y).view(-1, *[1] * noise.dim()) * noise).movedim(0, axis)


def _nonzero(x: Tensor) -> Tensor:
    """A sample that is not finite turns its own zeros to NaN, which is no sign of mixing."""
    return (x != 0) & x.isfinite()


def _rows_reached(call: Call) -> Tensor:
    rows = call.backprops
    rows = rows.source if isinstance(rows, Patches) else dense(rows)
    if not rows.numel():
        return rows.new_zeros(len(rows), dtype=torch.bool)
    return _nonzero(torch.linalg.vector_norm(rows, torch.inf, dim=tuple(range(1, rows.dim()))))
