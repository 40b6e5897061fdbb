"""The ledger of released steps, and the privacy that they cost."""

import json
import math
from collections import Counter
from typing import Any, NamedTuple

from kfacopt.arguments import check_count, check_number

FORMAT_VERSION = 1

_MOST_LEVELS = 16
"""Each level of noise takes the accountant about a second. More are rounded down, by up to 2%."""


class Entry(NamedTuple):
    """A kind of step. Each optimizer has its own `run`, so that ledgers can be merged."""

    run: int
    rate: float
    noise_multiplier: float
    sampled: bool
    """Whether the optimizer's loader drew a batch for it."""


class Ledger:
    """How many steps of each kind have been released."""

    def __init__(self) -> None:
        self.steps: Counter[Entry] = Counter()

    def dump(self) -> str:
        """One string, since some checkpointers load only into containers of the same shape."""
        entries = [[*entry, count] for entry, count in self.steps.items()]
        return json.dumps({"format_version": FORMAT_VERSION, "entries": entries})

    @classmethod
    def parse(cls, text: str) -> "Ledger":
        saved, ledger = json.loads(text), cls()
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's privacy ledger has format {saved['format_version']}, and this "
                f"kfacopt reads up to {FORMAT_VERSION}. Upgrade kfacopt."
            )
        ledger.steps.update({Entry(*entry): count for *entry, count in saved["entries"]})
        return ledger

    def merge(self, other: "Ledger") -> None:
        """Count every step in either, once. Going back to a checkpoint gives no budget back."""
        self.steps |= other.steps

    def epsilon(self, delta: float) -> float:
        check_number("delta", delta, positive=True, below=1)
        if 0 in (levels := {entry.noise_multiplier for entry in self.steps}):
            return math.inf
        totals: Counter[tuple[float, float]] = Counter()
        for (_, rate, sigma, _), count in self.steps.items():
            if len(levels) > _MOST_LEVELS:
                sigma = min(sigma, 1.02 ** math.floor(math.log(sigma, 1.02)))
            totals[rate, sigma] += count
        accountant = _library().pld.PLDAccountant()
        for (rate, sigma), count in totals.items():
            accountant.compose(_event(rate, sigma, count))
        return float(accountant.get_epsilon(delta))


def noise_multiplier_for(
    epsilon: float,
    delta: float,
    *,
    expected_batch_size: float,
    dataset_size: int,
    steps: int | None = None,
    epochs: float | None = None,
) -> float:
    """The least noise, to within 0.1%, at which so many steps cost no more than `epsilon`.

    Give `steps`, or `epochs`: so many passes over `PrivateOptimizer.loader(dataset)`.
    """
    check_number("epsilon", epsilon, positive=True)
    check_number("delta", delta, positive=True, below=1)
    rate, library = sampling_rate(expected_batch_size, dataset_size), _library()
    if (steps is None) == (epochs is None):
        raise ValueError("Give either steps= or epochs=.")
    if steps is None:
        check_number("epochs", epochs, positive=True)
        steps = math.ceil((epochs or 0) * steps_per_epoch(rate))
    check_count("steps", steps)

    def suffices(sigma: float) -> bool:
        spent = library.pld.PLDAccountant().compose(_event(rate, sigma, steps))
        return bool(spent.get_epsilon(delta) <= epsilon)

    # From above, since the accountant's time and memory soar as the noise falls.
    high = 2.0
    while not suffices(high):
        if (high := 2 * high) > 1e6:
            raise ValueError(f"The accountant cannot resolve an epsilon as small as {epsilon}.")
    while suffices(low := high / 1.4):
        if (high := low) < 0.2:
            raise ValueError(f"epsilon={epsilon}, delta={delta} needs almost no noise. Lower them.")
    bracket = library.ExplicitBracketInterval(low, high)
    return float(
        library.calibrate_dp_mechanism(
            library.pld.PLDAccountant,
            lambda sigma: _event(rate, sigma, steps),
            epsilon,
            delta,
            bracket,
            tol=low / 1000,
        )
    )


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


def _event(rate: float, sigma: float, steps: int) -> Any:
    library = _library()
    step = library.PoissonSampledDpEvent(rate, library.GaussianDpEvent(sigma))
    return library.SelfComposedDpEvent(step, steps)


def _library() -> Any:
    try:
        import dp_accounting
    except ImportError as error:
        raise ImportError(
            "Accounting needs the dp-accounting package, which kfacopt's privacy extra installs."
        ) from error
    return dp_accounting
