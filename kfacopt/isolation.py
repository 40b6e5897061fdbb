"""Runs a user's code without leaving a trace in torch's random streams or a model's buffers."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

RandomStates = dict[torch.device, Tensor]
_CPU = torch.device("cpu")


def random_states(devices: Iterable[torch.device]) -> RandomStates:
    """Return the states of torch's default generators for the CPU and these devices."""
    others = {device for device in devices if device.type != "cpu"}
    states = {device: torch.get_device_module(device).get_rng_state(device) for device in others}
    return {_CPU: torch.get_rng_state(), **states}


@contextmanager
def streams_at(states: RandomStates) -> Iterator[None]:
    """Put torch's generators in these states, and back afterwards."""
    before = random_states(states)
    try:
        _set_states(states)
        yield
    finally:
        _set_states(before)


@contextmanager
def seeded_streams(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seed torch's generators of the CPU and these devices, and put them back afterwards."""
    states = {d: torch.Generator(d).manual_seed(seed).get_state() for d in {_CPU, *devices}}
    with streams_at(states):
        yield


def host_random_states() -> object:
    """Return the states of Python's and NumPy's generators, in a form that `==` can compare."""
    numpy = sys.modules.get("numpy.random")
    _, words, *place = (None, None) if numpy is None else numpy.get_state()
    return random.getstate(), None if words is None else words.tobytes(), place


@contextmanager
def seeded_host_streams(python_seed: int, numpy_seed: int | list[int]) -> Iterator[None]:
    """Seed Python's and NumPy's generators, and put them back afterwards."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(python_seed)
        if (numpy := sys.modules.get("numpy.random")) is not None:
            stack.callback(numpy.set_state, numpy.get_state())
            numpy.seed(numpy_seed)
        yield


@contextmanager
def attributes_kept(model: nn.Module) -> Iterator[list[tuple[nn.Module, dict[str, object]]]]:
    """Yield each module with its plain attributes, and restore those afterwards."""
    before = [(module, dict(vars(module))) for module in model.modules()]
    try:
        yield before
    finally:
        for module, attributes in before:
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def buffers_kept(models: Iterable[nn.Module]) -> Iterator[None]:
    before = {buffer: buffer.clone() for model in models for buffer in model.buffers()}
    try:
        yield
    finally:
        for buffer, value in before.items():
            buffer.data.copy_(value)


def _set_states(states: RandomStates) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
