"""The two searches: for the best learning rate, and for the run length that reaches a loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.training import Result

GRID_SIZE = 5
LENGTH_RATIO = 1.2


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


@dataclass(frozen=True)
class Crossing:
    """Steps and seconds to a target. Both are infinite if the longest run allowed missed it."""

    steps: float
    seconds: float
    runs: list[Result]


def cross(run: Callable[[int], Result], target: float, guess: int, longest: int) -> Crossing:
    """Lengthen or shorten complete runs until two lie either side of the target; interpolate."""
    runs = [run(min(guess, longest))]
    shorten = runs[0].loss <= target
    while (runs[-1].loss <= target) == shorten:
        last = runs[-1]
        if last.steps == (1 if shorten else longest):
            return Crossing(*((last.steps, last.seconds) if shorten else (math.inf,) * 2), runs)
        steps = last.steps / LENGTH_RATIO if shorten else math.ceil(last.steps * LENGTH_RATIO)
        runs.append(run(min(int(steps), longest)))
    hit, miss = sorted(runs[-2:], key=lambda result: result.loss)
    back = (target - hit.loss) / (miss.loss - hit.loss)
    return Crossing(
        hit.steps + back * (miss.steps - hit.steps),
        hit.seconds + back * (miss.seconds - hit.seconds),
        runs,
    )
