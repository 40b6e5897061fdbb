"""The two searches: for the best learning rate, and for the run length that reaches a loss."""

import math
from collections.abc import Callable

GRID_SIZE = 5
LENGTH_RATIO = 1.25
WEIGHT_DECAYS = 0.0, 0.03, 0.1, 0.3, 1.0


def grid_lr(index: int) -> float:
    """The learning rates that anyone may use: half an octave apart, through 0.01."""
    return float(f"{0.01 * 2 ** (index / 2):.2g}")


def tune(loss_at: Callable[[float], float], centre: float) -> dict[float, float]:
    """The loss at each learning rate of a grid, which grows until its best point is inside it."""
    middle = round(2 * math.log2(centre / 0.01))
    indices = range(middle - GRID_SIZE // 2, middle + GRID_SIZE // 2 + 1)
    losses = {index: loss_at(grid_lr(index)) for index in indices}
    while (best := min(sorted(losses), key=losses.__getitem__)) in (min(losses), max(losses)):
        if len(losses) == 4 * GRID_SIZE:
            raise RuntimeError(f"No best learning rate inside the grid: {losses}")
        index = best - 1 if best == min(losses) else best + 1
        losses[index] = loss_at(grid_lr(index))
    return {grid_lr(index): losses[index] for index in sorted(losses)}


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
