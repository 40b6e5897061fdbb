"""The vectors that are sent backward from the logits to measure a curvature matrix."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kfacopt.precision import working_dtype

MAX_EXACT_PASSES = 1024


def curvature_vectors(
    logits: Tensor,
    samples: int | None,
    generator: torch.Generator | None,
    signed: bool = True,
    dtype: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Vectors v, shaped like the logits, with `Σ v vᵀ = I` in each sample. `R v` gives the GGN.

    Args:
        samples: So many vectors of random signs, for which that holds in expectation. None is
            exact: a unit vector for each of a sample's outputs, in all samples at once.
        signed: Whether each sample's unit vector gets a random sign. That changes nothing while
            samples stay apart, and cancels their cross terms on average where they mix.
        dtype: By default, the logits' working precision.
    """
    like = logits.new_empty((), dtype=dtype or working_dtype(logits)).expand(logits.shape)
    for _ in range(samples or 0):
        yield random_signs(like, generator).div_(math.sqrt(samples or 1))
    outputs = math.prod(like.shape[1:])
    for index in range(0 if samples else outputs):
        unit = like.new_zeros(len(like), outputs)
        unit[:, index] = random_signs(unit[:, 0], generator) if signed else 1
        yield unit.view(like.shape)


def check_exact_passes(logits: Tensor, what: str, instead: str) -> None:
    if (outputs := math.prod(logits.shape[1:])) > MAX_EXACT_PASSES:
        raise ValueError(
            f"{what} takes a backward pass for each of a sample's {outputs:,} outputs, and the "
            f"limit is {MAX_EXACT_PASSES:,}. {instead}"
        )


def random_signs(like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    bits = torch.randint(2, like.shape, generator=generator, dtype=like.dtype, device=device)
    return bits.to(like).mul_(2).sub_(1)
