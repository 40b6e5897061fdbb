"""The most memory that tensors take during training."""

from collections.abc import Callable
from itertools import accumulate

import torch

from benchmarks.training import Run

STEPS = 3  # on default intervals, the first steps all collect and decompose


def peak_bytes(start: Callable[[], Run], device: torch.device) -> int:
    """The allocator's high-water mark, with weights and optimizer state but not the data set."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        start().train(STEPS)
        return torch.cuda.max_memory_allocated(device) - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        start().train(STEPS)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
