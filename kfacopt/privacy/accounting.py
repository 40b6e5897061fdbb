"""Computes the ε of Poisson-sampled Gaussian steps, with dp-accounting's PLD accountant."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

from kfacopt.messages import check_count, check_number

Steps = Mapping[tuple[float, float], int]
"""The number of steps at each sampling rate and noise multiplier."""

_MAX_NOISE_LEVELS = 32
"""The accountant's time grows with the number of different noise multipliers."""

_MAX_GRID_POINTS = 400_000
"""The accountant's time and memory grow with the points in its grids of privacy losses."""

_MIN_GRID_INTERVAL = 1e-4
"""The smallest distance between a grid's points. It is dp-accounting's default."""

_MIN_NOISE = 0.05
"""Below this, one step's privacy loss overflows the accountant's exponentials."""

_ROUNDING = 1e-15
"""An ample bound, for each step, on the error in δ from the accountant's Fourier transforms.

A smaller δ goes to the Rényi accountant, which is looser but has no such error.
"""

_LOG_NOISE_TOLERANCE = 5e-4


def epsilon_of(steps: Steps, delta: float) -> float:
    """Return an upper bound on ε, for data sets that differ by adding or removing one example."""
    check_number("delta", delta, positive=True, below=1)
    library = _import_dp_accounting()
    if not steps or not (least_noise := min(noise for _, noise in steps)):
        return math.inf if steps else 0.0
    # Without the gain from sampling, Gaussian steps have a closed form (Bun and Steinke, 2016).
    rho = sum(count / 2 / noise / noise for (_, noise), count in steps.items())
    loose_bound = rho + 2 * math.sqrt(rho * math.log(1 / delta))
    if least_noise < _MIN_NOISE:
        return loose_bound
    steps = _with_few_levels(steps)
    if (interval := _grid_interval(steps)) > 1:
        return loose_bound
    if delta > 2 * (rounding := _ROUNDING * (10 + sum(steps.values()))):
        accountant = library.pld.PLDAccountant(value_discretization_interval=interval)
        delta -= rounding
    else:
        accountant = library.rdp.RdpAccountant(orders=[*range(2, 65), 128, 256])
    for (rate, noise), count in steps.items():
        step = library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(noise))
        accountant.compose(step, count)
    return min(loose_bound, float(accountant.get_epsilon(delta)))


def noise_multiplier_for(
    epsilon: float,
    delta: float,
    *,
    expected_batch_size: float,
    dataset_size: int,
    steps: int | None = None,
    epochs: float | None = None,
) -> float:
    """Return the least noise, to within 0.1%, at which the run costs no more than `epsilon`.

    Give `steps`, or `epochs`: the number of passes over `PrivateOptimizer.loader(dataset)`.
    """
    check_number("epsilon", epsilon, positive=True)
    check_number("delta", delta, positive=True, below=1)
    rate = sampling_rate(expected_batch_size, dataset_size)
    if (steps is None) == (epochs is None):
        raise ValueError("Give either steps= or epochs=.")
    if steps is None:
        check_number("epochs", epochs, positive=True)
        steps = math.ceil((epochs or 0) * steps_per_epoch(rate))
    check_count("steps", steps)
    _import_dp_accounting()
    from scipy.optimize import brentq  # dp-accounting installs it

    @cache
    def excess(log_noise: float) -> float:
        """Return ln(spent / epsilon), which is nearly a straight line in ln(noise)."""
        spent = epsilon_of({(rate, math.exp(log_noise)): steps}, delta)
        return math.log(spent / epsilon + 1e-9)

    high = 1.0
    while excess(high) > 0:
        if (high := high + 1) > math.log(1e6):
            raise ValueError(f"The accountant cannot resolve an epsilon as small as {epsilon}.")
    while excess(high - 1) <= 0:
        if (high := high - 1) <= -2:
            raise ValueError(f"epsilon={epsilon}, delta={delta} needs almost no noise. Lower them.")
    log_noise = brentq(excess, high - 1, high, xtol=_LOG_NOISE_TOLERANCE)
    while excess(log_noise) > 0:
        log_noise += _LOG_NOISE_TOLERANCE
    return math.exp(log_noise)


def steps_per_epoch(rate: float) -> int:
    return round(1 / rate)


def sampling_rate(expected_batch_size: float, dataset_size: Any) -> float:
    check_number("expected_batch_size", expected_batch_size, positive=True)
    check_count("dataset_size", dataset_size)
    if expected_batch_size > dataset_size:
        raise ValueError(
            f"expected_batch_size, {expected_batch_size}, exceeds dataset_size, {dataset_size}."
        )
    return float(expected_batch_size / dataset_size)


def _grid_interval(steps: Steps) -> float:
    """Return the finest interval at which the grids stay small. A coarser one only raises ε."""
    ranges = variance = 0.0
    for (rate, noise), count in steps.items():
        ranges += (largest_loss := 0.5 / noise**2 + 10 / noise)
        variance += count * min(rate**2 * math.expm1(noise**-2), rate * largest_loss**2)
    # Each level's grid spans one step's losses, and the last one spans their sum's tails.
    width = ranges + 20 * math.sqrt(variance) + variance * len(steps) / ranges
    return max(_MIN_GRID_INTERVAL, width / _MAX_GRID_POINTS)


def _with_few_levels(steps: Steps) -> Steps:
    """Round a long schedule's noise down to a few levels, which can only raise ε."""
    levels = {noise for _, noise in steps}
    if len(levels) <= _MAX_NOISE_LEVELS:
        return steps
    least, rounded = min(levels), Counter[tuple[float, float]]()
    ratio = max(1.005, (max(levels) / least) ** (1 / _MAX_NOISE_LEVELS))
    for (rate, noise), count in steps.items():
        rounded[rate, least * ratio ** math.floor(math.log(noise / least, ratio))] += count
    return rounded


def _import_dp_accounting() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            "Accounting needs the dp-accounting package, which kfacopt's privacy extra installs."
        ) from error
    return dp_accounting
