"""Random numbers that no seed in the program can reproduce."""

import secrets

import torch

from kfacopt.engine import internals


def secret_generator(device: torch.device) -> torch.Generator:
    """A generator seeded by the operating system. Each serves one step, and none is ever saved."""
    generator = torch.Generator(device).manual_seed(secrets.randbits(64))
    if device.type == "cpu":
        internals.fill_cpu_generator(generator, secrets.token_bytes)
    elif device.type == "cuda":
        generator.set_offset(4 * secrets.randbits(60))
    return generator
