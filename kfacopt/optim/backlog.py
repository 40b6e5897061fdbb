"""What steps that collect have found out, kept on the device until the host has to know it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.curvature.block import CurvatureBlock
from kfacopt.preconditioners.rule import UpdateRule
from kfacopt.tables import listed

_MISSING = (
    "{} had gradients but no statistics, and will take AdamW steps until that changes. A layer is "
    "seen only if it is called as a module, after the optimizer is built, and reached by "
    ".backward(); with loss=, it must also lead to the model's logits. Name layers in skip= to "
    "accept this."
)
NOT_FINITE = "The statistics of {} were not finite, and were left out of the curvature."

_LONGEST = 1024
"""It is read at this length, if nothing has been decomposed for so long."""


class Findings(NamedTuple):
    """One step's, over all ranks. Each is `[blocks]`."""

    used: Tensor
    """Whether the block had a gradient."""
    seen: Tensor
    """Whether its calls were seen as well."""
    rows: Tensor
    averaged: Tensor
    """Whether its sums entered its averages."""
    broken: Tensor
    """Whether they were left out for not being finite."""
    is_excused: Tensor
    """Whether there was cause to see nothing, such as an empty batch. The same for all blocks."""


class Backlog:
    """The averages have already moved. The counts and flags in the state follow in `settle`.

    When that happens changes no result, so it may differ between ranks and between runs.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Sequence[CurvatureBlock], UpdateRule, Tensor]] = []
        self.averaged: Tensor | None = None
        """How many collections each block's count is behind by."""
        self.problems: list[str] = []
        """What the user has yet to be warned of."""

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, blocks: Sequence[CurvatureBlock], rule: UpdateRule, findings: Findings) -> None:
        """The blocks are the same for all steps until it is settled."""
        table = torch.stack([x.to(findings.rows.dtype) for x in findings], dim=1)
        self._steps.append((blocks, rule, table))
        earlier = 0 if self.averaged is None else self.averaged.to(table)
        self.averaged = findings.averaged.to(table) + earlier
        if len(self._steps) == _LONGEST:
            self.settle()

    def settle(self) -> list[CurvatureBlock]:
        """Wait for the device, if anything is unread. Returns the blocks last averaged."""
        steps, self._steps, self.averaged, averaged = self._steps, [], None, []
        tables = torch.stack([x.to(steps[0][2]) for *_, x in steps]).tolist() if steps else []
        for (blocks, rule, _), table in zip(steps, tables, strict=True):
            averaged = self._take_in(
                dict(zip(blocks, map(Findings._make, table), strict=True)), rule
            )
        return averaged

    def report(self, message: str, affected: Iterable[CurvatureBlock]) -> None:
        if names := [block.layer.name for block in affected]:
            self.problems.append(message.format(listed(names)))

    def _take_in(
        self, found: dict[CurvatureBlock, Findings], rule: UpdateRule
    ) -> list[CurvatureBlock]:
        found = {block: own for block, own in found.items() if block.state}  # not since emptied
        unseen = (b for b, x in found.items() if x.used and not (x.seen or x.is_excused))
        self.report(_MISSING, (b for b in unseen if not (b.state["collections"] or b.can_step)))
        self.report(NOT_FINITE, (block for block, x in found.items() if x.broken))
        is_offered = any(x.seen or not x.is_excused for x in found.values())
        for block, own in found.items():
            block.state["offered"] |= is_offered
            if own.seen and own.rows:
                rule.note_rows(block, float(own.rows))
            if own.averaged:
                block.state.update(collections=block.state["collections"] + 1, stale=True)
        return [block for block, own in found.items() if own.averaged]
