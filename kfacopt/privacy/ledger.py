"""Counts the private steps that some weights have taken, and keeps that count with them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from kfacopt.privacy.accounting import epsilon_of

FORMAT_VERSION = 1

LEDGER = "privacy_ledger"
"""The key under which a checkpoint's parameter groups hold the ledger, as JSON."""

_ATTRIBUTE = "_kfacopt_privacy_ledger"


class Entry(NamedTuple):
    """An entry describes a kind of step. Each optimizer has a new `run`, so ledgers can merge."""

    run: int
    rate: float
    noise_multiplier: float
    was_drawn: bool
    """Whether the optimizer's loader drew the step's batch."""


@dataclass(eq=False)
class Record:
    """A record holds a ledger's data. It is copied and pickled as text, which needs no kfacopt."""

    counts: Counter[Entry] = field(default_factory=Counter)
    assigned: dict[str, Any] = field(default_factory=dict)
    """The values that have been assigned to `noise_multiplier` and `max_norm`."""

    def dump(self) -> str:
        """Return one string, since some checkpointers load only into containers of one shape."""
        entries = [[*entry, count] for entry, count in self.counts.items()]
        saved = {"format_version": FORMAT_VERSION, "entries": entries, "assigned": self.assigned}
        return json.dumps(saved)

    @classmethod
    def parse(cls, text: "str | Record") -> "Record":
        if isinstance(text, Record):
            return text
        saved = json.loads(text)
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's privacy ledger has format {saved['format_version']}, and this "
                f"kfacopt reads up to {FORMAT_VERSION}. Upgrade kfacopt."
            )
        counts = Counter({Entry(*entry): count for *entry, count in saved["entries"]})
        return cls(counts, saved.get("assigned", {}))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.dump(),)


class Ledger:
    """A ledger keeps one record in the optimizer's groups and on every module that has weights.

    So the count survives a new optimizer, a copy of the model, another model around the same
    modules, and the merging of an adapter into frozen weights.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer, self.record = model, optimizer, Record()

    def count_step(self, entry: Entry) -> None:
        self._merge_copies()
        self.record.counts[entry] += 1

    def totals(self) -> Counter[tuple[float, float, bool]]:
        """Return the number of steps by rate, noise multiplier and `was_drawn`, over all runs."""
        self.write()
        totals = Counter[tuple[float, float, bool]]()
        for entry, count in self.record.counts.items():
            totals[entry[1:]] += count
        return totals

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on ε, or raise if the steps have none."""
        steps, undrawn = Counter[tuple[float, float]](), 0
        for (rate, noise, was_drawn), count in self.totals().items():
            steps[rate, noise] += count
            undrawn += 0 if was_drawn else count
        epsilon = epsilon_of(steps, delta)
        if undrawn and epsilon < float("inf"):
            raise RuntimeError(
                f"Epsilon is unknown, as optimizer.loader did not draw the batches of {undrawn:,} "
                f"steps. Only Poisson sampling would have kept it within {epsilon:.6g}. Train new "
                "weights on the loader's batches, with one step for each."
            )
        return epsilon

    def reset(self) -> None:
        self.record = Record(assigned=self.record.assigned)
        self._attach()
        self.write()

    def write(self, *_: object) -> None:
        """Put the record's text in the groups. It grows with a schedule, so no step does this."""
        self._merge_copies()
        set_in_groups(self._optimizer, LEDGER, self.record.dump())

    def close(self) -> None:
        """Leave text in the groups. The model may belong to a later optimizer by now."""
        if self.record in saved_values(self._optimizer.param_groups, LEDGER):
            set_in_groups(self._optimizer, LEDGER, self.record.dump())

    def _merge_copies(self) -> None:
        """Count every step in any copy, once. Going back to a checkpoint gives no budget back."""
        copies = saved_values(self._optimizer.param_groups, LEDGER)
        copies |= saved_values(map(vars, self._model.modules()), _ATTRIBUTE)
        for other in copies - {self.record}:
            self.record.counts |= Record.parse(other).counts
        self._attach()

    def _attach(self) -> None:
        set_in_groups(self._optimizer, LEDGER, self.record)
        for module in self._model.modules():
            if [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                vars(module)[_ATTRIBUTE] = self.record


def saved_values(groups: Iterable[Mapping[str, Any]], key: str) -> set[Any]:
    return {group[key] for group in groups if key in group}


def set_in_groups(optimizer: Optimizer, key: str, value: object) -> None:
    """Put a value in the checkpoint. `torch.distributed.checkpoint` drops an empty group's keys."""
    groups = optimizer.param_groups
    first = next(group for group in groups if group["params"])
    for group in groups:
        if group is groups[0] or group is first or key in group:
            group[key] = value
