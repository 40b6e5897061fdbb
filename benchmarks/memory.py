"""The most memory that tensors take."""

import gc
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch

from kfacopt.distributed.dtensors import local_part


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The allocator's high-water mark during the action, above what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def state_bytes(optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """What they hold between steps."""
    states = (state for optimizer in optimizers for state in optimizer.state.values())
    values = (value for state in states for value in state.values())
    # SOAP keeps its factors in lists.
    items = (x for value in values for x in (value if isinstance(value, list) else [value]))
    return sum(local_part(x).nbytes for x in items if torch.is_tensor(x))
