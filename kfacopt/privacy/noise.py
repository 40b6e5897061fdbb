"""Draws Gaussian noise and other random numbers that no seed in the program can reproduce."""

import math
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from kfacopt import internals
from kfacopt.devices import batches_by_kind, traits, working_dtype
from kfacopt.isolation import seeded_host_streams, streams_at


def noise_like(tensors: Sequence[Tensor], deviation: float, secure: bool) -> dict[Tensor, Tensor]:
    """Return independent noise for each tensor: of its shape, on its device, in float32 or better.

    Args:
        secure: Whether every random bit comes from the operating system's cryptographic generator.
    """
    noise: dict[Tensor, Tensor] = {}
    for group in batches_by_kind(tensors, lambda x: (x.device, working_dtype(x)), Tensor.numel):
        sizes = [tensor.numel() for tensor in group]
        flat = group[0].new_empty(sum(sizes), dtype=working_dtype(group[0]))
        if deviation:
            _fill_normal(flat, deviation, None if secure else secret_generator(flat.device))
        else:
            flat.zero_()
        noise |= {x: part.view(x.shape) for x, part in zip(group, flat.split(sizes), strict=True)}
    return noise


def secret_generator(device: torch.device) -> torch.Generator:
    """Return a generator that the operating system has seeded. It is never reused or saved."""
    generator = torch.Generator(device).manual_seed(secrets.randbits(64))
    if device.type == "cpu":
        internals.fill_cpu_generator(generator, secrets.token_bytes)
    elif device.type == "cuda":
        generator.set_offset(4 * secrets.randbits(60))
    return generator


@contextmanager
def secret_streams(devices: Iterable[torch.device]) -> Iterator[None]:
    """Give dropout and augmentations unknown random numbers, and put the streams back afterwards.

    Under a known seed, one more example would visibly shift those of all the examples after it.
    """
    states = {d: secret_generator(d).get_state() for d in {torch.device("cpu"), *devices}}
    words = [secrets.randbits(32) for _ in range(4)]
    with streams_at(states), seeded_host_streams(secrets.randbits(128), words):
        yield


def _fill_normal(flat: Tensor, deviation: float, generator: torch.Generator | None) -> None:
    """Fill a vector by Box and Muller's transform: `√(−2 ln u)` times an angle's cosine and sine.

    u has 63 random bits, so the noise reaches 9.4 deviations. torch's own float32 noise has 24 and
    stops at 5.8, where one example could push the sum beyond all that noise alone can give.
    """
    for chunk in flat.split(traits(flat.device).chunk_elements):
        pairs = (len(chunk) + 1) // 2
        radii = _uniform(pairs, torch.int64, chunk, generator).log_().mul_(-2).sqrt_()
        angles = _uniform(pairs, torch.int32, chunk, generator).mul_(2 * math.pi)
        radii.mul_(deviation)
        torch.mul(radii, angles.cos(), out=chunk[:pairs])
        chunk[pairs:] = radii.mul_(angles.sin_())[: len(chunk) - pairs]


def _uniform(
    count: int, integer: torch.dtype, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Return numbers in (0, 1]. Those near zero keep all of the integer's random bits."""
    largest = torch.iinfo(integer).max
    if generator is None:
        random_bytes = bytearray(secrets.token_bytes(count * integer.itemsize))
        words = torch.frombuffer(random_bytes, dtype=integer).to(like.device) & largest
    else:
        words = like.new_empty(count, dtype=integer).random_(generator=generator)
    return words.to(like.dtype).add_(0.5).div_(float(largest + 1))
