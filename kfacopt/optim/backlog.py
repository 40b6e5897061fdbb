"""What steps that collect have found out, kept on the device until the host has to know it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kfacopt.estimation.block import CurvatureBlock, Visibility
from kfacopt.layers.embedding import Embedding
from kfacopt.preconditioners.rule import UpdateRule
from kfacopt.tables import listed

_MISSING = (
    "{} had gradients but no statistics, and will go without curvature until that changes. A layer "
    "is seen only if it is used within a module's call, after the optimizer is built, and reached "
    'by .backward(); unless the update is "orthogonal", it must also be called as a module, and '
    "lead to the logits that loss= reads. Name layers in skip= to train them with AdamW."
)
_STRAY = (
    "The parameters of {} are also used where the optimizer cannot see, as by F.linear(x, "
    "layer.weight) or by a tied module with a forward of its own, and the curvature misses those "
    "uses. Make them through a plain nn.Linear or nn.Embedding, or name the layers in skip= to "
    "train them with AdamW."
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
    stray: Tensor
    """Whether a use of its weight went by its layers."""
    fused: Tensor
    """Whether a custom kernel took its weight."""
    flipped: Tensor
    """Whether it multiplied its inputs along its first axis."""
    as_head: Tensor
    as_hidden: Tensor
    """Whether any rank saw it in these roles, if it had none yet."""
    is_likely_head: Tensor
    averaged: Tensor
    """Whether its sums entered its averages."""
    broken: Tensor
    """Whether they were left out for not being finite."""
    is_excused: Tensor
    """Whether there was cause to see nothing, such as an empty batch. The same for all blocks."""
    had_forward: Tensor
    """Whether any forward was seen. The same for all blocks."""


class Backlog:
    """The averages have already moved. The counts and flags in the state follow in `read`.

    When that happens changes no result, so it may differ between ranks and between runs.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Sequence[CurvatureBlock], UpdateRule, Tensor]] = []
        self.averaged: Tensor | None = None
        """How many collections each block's count is behind by."""
        self.problems: list[str] = []
        """What the user has yet to be warned of."""
        self._reported: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, blocks: Sequence[CurvatureBlock], rule: UpdateRule, findings: Findings) -> None:
        """The blocks are the same for all steps until it is read."""
        table = torch.stack([x.to(findings.rows.dtype) for x in findings], dim=1)
        self._steps.append((blocks, rule, table))
        earlier = 0 if self.averaged is None else self.averaged.to(table)
        self.averaged = findings.averaged.to(table) + earlier
        if len(self._steps) == _LONGEST:
            self.read()

    def read(self) -> list[CurvatureBlock]:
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

    def report_once(self, message: str, affected: Iterable[CurvatureBlock], cause: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self.report(message.format("{}", cause), affected)

    def _take_in(
        self, found: dict[CurvatureBlock, Findings], rule: UpdateRule
    ) -> list[CurvatureBlock]:
        found = {block: own for block, own in found.items() if block.state}  # not since emptied
        self.report(NOT_FINITE, (block for block, x in found.items() if x.broken))
        is_offered = any(x.seen or not x.is_excused for x in found.values())
        missed: dict[str | None, list[CurvatureBlock]] = {}
        for block, own in found.items():
            is_new = not block.state["offered"]
            block.state["offered"] |= is_offered
            if (is_shown := bool(own.as_head or own.as_hidden)) or own.is_likely_head:
                block.state.update(has_role=is_shown, is_head=not own.as_hidden)
                rule.adopt_role(block)
            missed.setdefault(_note_misses(block, own, rule, is_new), []).append(block)
            if own.flipped and "is_flipped" in block.state:
                block.state["is_flipped"] = True
            if own.seen and own.rows:
                rule.note_rows(block, float(own.rows))
            if own.averaged:
                block.state.update(collections=block.state["collections"] + 1, stale=True)
        for message in _STRAY, _MISSING:
            self.report(message, missed.get(message, ()))
        return [block for block, own in found.items() if own.averaged]


def _note_misses(
    block: CurvatureBlock, found: Findings, rule: UpdateRule, is_new: bool
) -> str | None:
    """Act on any use of the block that went unseen. Returns the warning that is due."""
    is_unseen = found.used and block.is_unknown and not (found.seen or found.is_excused)
    is_stray = (is_new or block.is_unknown) and not block.block.is_found and found.stray
    # A weight that one module uses in its own call has its curvature from there.
    if is_stray and (is_unseen or len(block.block.layers) > 1) and rule.seek(block):
        block.state["offered"] = False
        return None
    if not is_unseen:
        return _STRAY if is_stray and found.rows and not found.fused else None
    is_sought = block.visibility is Visibility.SOUGHT
    if is_sought and not found.stray:  # only a penalty in the loss may have used it so far
        return None if found.had_forward else _MISSING
    rule.note_unseen(block, bool(found.fused))
    # For these there is nothing that the user could mend, and `summary()` tells.
    is_expected = block.block.is_found or found.fused or isinstance(block.layer, Embedding)
    is_taken_by_loss = found.is_likely_head and not (found.as_head or found.as_hidden)
    return None if is_taken_by_loss or (is_sought and is_expected) else _MISSING
