"""Runs a user's code on a random stream of its own."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def own_stream(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seed torch's generators of the CPU and these devices, and put them back afterwards."""
    with ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        for device in {device for device in devices if device.type != "cpu"}:
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
