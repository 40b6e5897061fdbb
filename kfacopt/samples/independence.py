"""Checks by behaviour that row n of every layer belongs to sample n, and to no other."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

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
    for call in calls:
        if call.samples != samples:
            return (
                f"The first axis of {call.layer.name or 'the model'!r} has length {call.samples}, "
                f"but there are {samples} samples. {_ADVICE}"
            )
    return None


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
            (reached,), grads = send(
                [recorder], outputs, vectors, True, [] if source is None else [source]
            )
            if problem := row_count_problem((call for _, call in reached), samples):
                return Verdict(problem)
            for _, call in reached:
                rows = _rows_reached(call).cpu()
                if (rows & ~chosen).any():
                    return Verdict(
                        f"At {call.layer.name or 'the model'!r}, one sample's gradient reaches "
                        "another's row: its first axis is not the sample, or something after it "
                        f"mixes the samples. {_ADVICE}"
                    )
                alive[call.layer.name] = alive.get(call.layer.name, False) or bool(rows.any())
            at_source += [_nonzero(grad) for grad in grads if grad is not None]
        if len(at_source) == 2 and (at_source[0] & at_source[1]).any():
            return Verdict(
                "Several samples' losses depend on the same entry of the model's first input, so "
                f"something ahead of its trainable layers mixes the samples. {_ADVICE}"
            )
        silent |= {name for name, reached in alive.items() if not reached}
    return Verdict(None, frozenset(silent))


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
    return _nonzero(rows.source if isinstance(rows, Patches) else dense(rows)).flatten(1).any(1)
