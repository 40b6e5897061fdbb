"""Counts the private steps that some weights have taken, and keeps that count with them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from kfacopt.privacy.accounting import epsilon_of

FORMAT_VERSION = 1

LEDGER = "privacy_ledger"
"""The key under which a checkpoint's parameter groups hold the ledger, as JSON."""

_ATTRIBUTE = "_kfacopt_privacy_ledger"


class Entry(NamedTuple):
    """A kind of step. Each optimizer has its own `run`, so that ledgers can be merged."""

    run: int
    rate: float
    noise_multiplier: float
    was_drawn: bool
    """Whether the optimizer's loader drew the step's batch."""


Counts = Counter[tuple[Any, ...]]
"""The number of steps for each `Entry`. Its keys are plain tuples, so a pickle needs no kfacopt."""


class Ledger:
    """Every module of the model refers to the counts, and checkpoints hold them.

    So they outlast the optimizer, a copy of the model, another model around the same parts, and the
    merging of an adapter into frozen weights.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._counts: Counts = Counter()
        self._merged_texts: set[str] = set()
        self.assigned: dict[str, Any] = {}
        """The values that have been assigned to `noise_multiplier` and `max_norm`."""

    def enter(self, entry: Entry) -> None:
        self._gather()
        self._counts[tuple(entry)] += 1

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on ε, or raise if the steps have none."""
        self._gather()
        steps, undrawn = Counter[tuple[float, float]](), 0
        for (_, rate, noise, was_drawn), count in self._counts.items():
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
        self._gather()
        self._counts = Counter()
        for module in self._model.modules():
            vars(module).pop(_ATTRIBUTE, None)
        self.write()

    def write(self, *_: object) -> None:
        """Put the counts in the parameter groups. They grow with a schedule, so no step does so."""
        self._gather()
        entries = [[*entry, count] for entry, count in self._counts.items()]
        # One string, since some checkpointers load only into containers of the same shape.
        saved = {"format_version": FORMAT_VERSION, "entries": entries, "assigned": self.assigned}
        self._merged_texts = {text := json.dumps(saved)}
        set_in_groups(self._optimizer, LEDGER, text)

    def _gather(self) -> None:
        """Count every step in any copy, once. Going back to a checkpoint gives no budget back."""
        holders = [vars(module) for module in self._model.modules()]
        copies = {id(x[_ATTRIBUTE]): x[_ATTRIBUTE] for x in holders if _ATTRIBUTE in x}
        texts = saved_values(self._optimizer.param_groups, LEDGER) - self._merged_texts
        for other in (*copies.values(), *texts):
            if other is not self._counts:
                self._counts |= parse(other)[0] if isinstance(other, str) else other
        self._merged_texts |= texts
        for holder in holders:
            holder[_ATTRIBUTE] = self._counts


def parse(text: str) -> tuple[Counts, dict[str, Any]]:
    """Return a saved ledger's counts, and the values that had been assigned."""
    saved = json.loads(text)
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint's privacy ledger has format {saved['format_version']}, and this "
            f"kfacopt reads up to {FORMAT_VERSION}. Upgrade kfacopt."
        )
    counts = Counter({tuple(entry): count for *entry, count in saved["entries"]})
    return counts, saved.get("assigned", {})


def saved_values(groups: Iterable[Mapping[str, Any]], key: str) -> set[str]:
    return {group[key] for group in groups if key in group}


def set_in_groups(optimizer: Optimizer, key: str, text: str) -> None:
    """Put a value in the checkpoint. `torch.distributed.checkpoint` drops an empty group's keys."""
    groups = optimizer.param_groups
    first = next(group for group in groups if group["params"])
    for group in groups:
        if group is groups[0] or group is first or key in group:
            group[key] = text
