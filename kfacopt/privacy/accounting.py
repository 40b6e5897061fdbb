"""The ledger of released steps, and the privacy that they cost."""

import json
import math
from collections import Counter
from typing import Any, NamedTuple

from kfacopt.arguments import check_count, check_number

FORMAT_VERSION = 1


class Entry(NamedTuple):
    """A kind of step. Each optimizer has its own `run`, so that ledgers can be merged."""

    run: int
    rate: float
    noise_multiplier: float
    sampled: bool
    """Whether the batch was the one that the optimizer's loader drew."""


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
        totals: Counter[tuple[float, float]] = Counter()
        for entry, count in self.steps.items():
            totals[entry.rate, entry.noise_multiplier] += count
        if any(sigma == 0 for _, sigma in totals):
            return math.inf
        accountant = _library().pld.PLDAccountant()
        for (rate, sigma), count in totals.items():
            accountant.compose(_event(rate, sigma, count))
        return float(accountant.get_epsilon(delta))


def noise_multiplier_for(
    epsilon: float, delta: float, *, expected_batch_size: float, dataset_size: int, steps: int
) -> float:
    """The least noise, to within 0.1%, at which so many steps cost no more than `epsilon`."""
    check_number("epsilon", epsilon, positive=True)
    check_number("delta", delta, positive=True, below=1)
    check_count("steps", steps)
    rate, library = sampling_rate(expected_batch_size, dataset_size), _library()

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
