"""The two searches: for the best options, and for the run length that reaches a loss."""

import math
from collections.abc import Callable, Sequence

LENGTH_RATIO = 1.25

Options = dict[str, float]

_MULTIPLES = [2.0**power for power in range(-6, 9)]
LADDERS: dict[str, Sequence[float]] = {
    "lr": [float(f"{0.01 * 2 ** (index / 2):.2g}") for index in range(-24, 13)],
    "momentum": (0.0, 0.3, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98),
    "embedding_rate": _MULTIPLES,
    "head_rate": _MULTIPLES,
    "weight_decay": (0.0, 0.1, 0.3, 1.0, 3.0, 10.0),
}
"""The values that each option may take. Learning rates are half an octave apart."""


def tune(loss_at: Callable[..., float], start: Options, names: Sequence[str]) -> Options:
    """Move each named option in turn along its ladder, until neither neighbour is better.

    `loss_at` takes the options by name. It is asked for some twice, and so should be cached.
    """
    best = start
    for name in names:
        ladder = LADDERS[name]
        for direction in 1, -1:
            place = ladder.index(best[name]) + direction
            while 0 <= place < len(ladder):
                trial = best | {name: ladder[place]}
                # Where all runs diverge, the way out is down.
                if not (
                    loss_at(**trial) < loss_at(**best) or loss_at(**best) == -direction * math.inf
                ):
                    break
                best, place = trial, place + direction
    return best


def cross(loss_after: Callable[[int], float], target: float, first: int, longest: int) -> float:
    """The run length that ends at the target, or infinity if the longest run misses it.

    It is interpolated between two complete runs, one on each side and within `LENGTH_RATIO`.
    """
    losses: dict[int, float] = {}
    steps = min(first, longest)
    while True:
        losses[steps] = loss_after(steps)
        hit = min((n for n in losses if losses[n] <= target), default=None)
        miss = max((n for n in losses if hit is None or n < hit), default=None)
        if miss == longest:
            return math.inf
        if hit == 1:
            return hit
        if miss is None:
            steps = min(hit - 1, math.ceil(hit / LENGTH_RATIO))
        elif hit is None:
            trend = _on_line(losses, *sorted(losses)[-2:], target) if len(losses) > 1 else 0
            steps = int(min(longest, max(miss + 1, miss * LENGTH_RATIO, 1.2 * trend)))
        elif hit <= max(miss + 1, miss * LENGTH_RATIO):
            return _on_line(losses, miss, hit, target)
        else:
            # Stay far enough from both ends that either outcome may close the search.
            low, high = sorted((miss * LENGTH_RATIO, math.ceil(hit / LENGTH_RATIO)))
            between = min(max(_on_line(losses, miss, hit, target), low), high)
            steps = min(max(int(between), miss + 1), hit - 1)


def _on_line(losses: dict[int, float], short: int, long: int, target: float) -> float:
    """Where the line through two runs meets the target, if it falls; otherwise the longer run."""
    fall = losses[short] - losses[long]
    if not 0 < fall < math.inf:
        return long
    return long + (long - short) * (losses[long] - target) / fall
