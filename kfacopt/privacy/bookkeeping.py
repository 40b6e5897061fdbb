"""Keeps the ledger with the weights that it is about, and in the optimizer's checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from kfacopt.privacy.accounting import Entry, Ledger

LEDGER = "privacy_ledger"
_ATTRIBUTE = "_kfacopt_privacy_ledger"


def saved_values(groups: Iterable[Mapping[str, Any]], key: str) -> set[str]:
    return {group[key] for group in groups if key in group}


class Books:
    """A copy lies in the wrapped optimizer, and in each module that has weights which it trains.

    So it outlasts another optimizer, a copy of the model, and another model around the same parts.
    Copies are merged whenever it is read.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer, self._ledger = model, optimizer, Ledger()
        self._merged: set[str] = set()

    def ledger(self) -> Ledger:
        """That of all steps which these weights are known to have taken."""
        holders = [vars(module) for module in self._model.modules()]
        texts = saved_values(self._optimizer.param_groups, LEDGER) | saved_values(
            holders, _ATTRIBUTE
        )
        for text in texts - self._merged:
            self._ledger.merge(Ledger.parse(text))
        self._write()
        return self._ledger

    def enter(self, entry: Entry) -> None:
        self.ledger().steps[entry] += 1
        self._write()

    def reset(self) -> None:
        self._ledger = Ledger()
        for module in self._model.modules():
            vars(module).pop(_ATTRIBUTE, None)
        self._write()

    def note(self, key: str, text: str) -> None:
        """Put it in the checkpoint. `torch.distributed.checkpoint` drops an empty group's keys."""
        groups = self._optimizer.param_groups
        first = next(group for group in groups if group["params"])
        for group in groups:
            if group is groups[0] or group is first or key in group:
                group[key] = text

    def _write(self) -> None:
        self._merged = {text := self._ledger.dump()}
        self.note(LEDGER, text)
        trained = {p for group in self._optimizer.param_groups for p in group["params"]}
        for module in self._model.modules() if self._ledger.steps else ():
            if any(p.requires_grad and p in trained for p in module.parameters(recurse=False)):
                vars(module)[_ATTRIBUTE] = text
