"""A table of how each parameter is being trained."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from kfacopt.engine.eager import Eagerly
from kfacopt.estimation.block import CurvatureBlock, State, Visibility
from kfacopt.layers.roles import Role
from kfacopt.optim.plan import BY_DESIGN, Plan
from kfacopt.preconditioners.effort import Effort
from kfacopt.tables import aligned

SCREEN = 30
"""A table with more rows than this groups those that repeat."""

_UNWHITENED = {"orthogonalised": "only orthogonalised", "row-wise": "row-wise", "AdamW": "on AdamW"}

_UNSEEN = {
    Visibility.OPAQUE: "unseen: no statistics have reached it",
    Visibility.UNMULTIPLIED: "unseen: no matrix product with it has shown",
}


class Row(NamedTuple):
    name: str
    treatment: str
    parameters: int
    factors: str
    bytes: int
    note: str
    role: str = ""


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it for the table."""

    _rows: list[Row]
    _eagerly: Eagerly | None = None

    @property
    def coverage(self) -> float:
        """The share of trainable parameters that do not fall back to AdamW, from 0 to 1.

        Those that the update leaves to AdamW by design do not count either way. A layer that goes
        without curvature because of its cost is covered.
        """
        rows = [row for row in self._rows if row.note != BY_DESIGN]
        total = sum(row.parameters for row in rows)
        return sum(row.parameters for row in rows if row.treatment != "AdamW") / (total or 1)

    @property
    def shares(self) -> dict[str, float]:
        """The shares of all trainable parameters that take each kind of step. They add up to 1."""
        counts = dict.fromkeys(["whitened", *_UNWHITENED.values()], 0)
        for row in self._rows:
            counts[_UNWHITENED.get(row.treatment, "whitened")] += row.parameters
        return {kind: count / (sum(counts.values()) or 1) for kind, count in counts.items()}

    def __repr__(self) -> str:
        table = [("layer", "role", "treatment", "parameters", "output ⊗ input", "memory", "note")]
        for name, treatment, count, factors, size, note, role in _grouped(self._rows):
            table.append((name, role, treatment, f"{count:,}", factors, _size(size), note))
        lines = aligned(table, "<<<><><")
        if self._eagerly is not None:
            reason, whole_process = self._eagerly
            what = "all compiled code" if whole_process else "this model"
            lines.append(f"On steps that collect, {what} runs eagerly: {reason}.")
        total = sum(row.parameters for row in self._rows)
        shares = ", ".join(f"{share:.1%} {kind}" for kind, share in self.shares.items())
        held = _size(sum(row.bytes for row in self._rows))
        lines.append(f"Of {total:,} trainable parameters: {shares}. The optimizer holds {held}.")
        return "\n".join(lines)


def _grouped(rows: list[Row]) -> Iterator[Row]:
    """One row for the layers that differ only in the numbers in their names, with their sums."""
    alike: dict[object, list[Row]] = {}
    for index, row in enumerate(rows):
        pattern = row._replace(name=re.sub(r"\d+", "*", row.name), bytes=0)
        kind = BY_DESIGN if row.note == BY_DESIGN else pattern
        alike.setdefault(kind if len(rows) > SCREEN else index, []).append(row)
    for key, own in alike.items():
        first = own[0]
        if len(own) > 1:
            pieces = zip(*(re.split(r"(\d+)", row.name) for row in own), strict=False)
            name = "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
            first = first._replace(
                name=f"{len(own)} × {'vectors' if key == BY_DESIGN else name}",
                parameters=sum(row.parameters for row in own),
                bytes=sum(row.bytes for row in own),
            )
        yield first


def summarize(plan: Plan, state: Mapping[Any, State], eagerly: Eagerly | None) -> Summary:
    covered = {p for block in plan.blocks.values() for p in block.layer.parameters}
    cached = {b: bucket.cached_bytes() for bucket in plan.update.buckets for b in bucket.blocks}
    rows = []
    for index, parameter in enumerate(plan.trainable):
        if not parameter.requires_grad:
            continue
        if block := plan.blocks.get(parameter):
            rows.append(_block_row(block, plan.efforts[block], state, cached[block]))
        elif parameter not in covered:
            name = plan.survey.names.get(parameter, f"parameter {index}")
            reason = plan.survey.reasons.get(parameter, "in no module that has been called")
            size = _bytes(state[parameter].values())
            rows.append(Row(name, "AdamW", parameter.numel(), "", size, reason))
    return Summary(rows, eagerly)


def _block_row(
    block: CurvatureBlock, effort: Effort, state: Mapping[Any, State], cached: int
) -> Row:
    layer, *others = block.block.layers
    own, treatment = block.state, block.treatment
    names = dict.fromkeys(other.name for other in others if other.name != layer.name)
    notes = [f"shared with {', '.join(names)}"] if names else []
    is_unseen = block.visibility in _UNSEEN and not own.get("rows")
    is_undecided = block.optional and not (own["rows"] or is_unseen)
    if block.is_private:
        notes.append("a PrivateOptimizer lets it see only the noised gradient")
    elif is_unseen:
        notes.append(_UNSEEN[block.visibility])
    elif is_undecided:
        notes.append("its first batch will show whether curvature pays")
    elif effort.reason:
        notes.append(effort.reason)
    if effort.earns_curvature and not (effort.whitens or is_undecided or is_unseen):
        notes.append("no curvature yet")
    is_plain = is_unseen or not (effort.whitens or is_undecided)
    if is_plain:
        treatment = "orthogonalised" if block.role is Role.HIDDEN else "row-wise"
    took_adams_steps = any(state[p]["adam_steps"] for p in layer.parameters)
    if (is_unseen or (is_undecided and took_adams_steps)) and not block.can_step:
        treatment = "AdamW"
    elif own["offered"] and not block.can_step and took_adams_steps:
        treatment = "AdamW"
        missing = "no decomposition yet" if own["collections"] else "no statistics have reached it"
        notes.append(missing)
    return Row(
        layer.name or type(layer.module).__name__,
        treatment,
        sum(p.numel() for p in layer.parameters),
        "none" if is_plain else block.describe(),
        cached + _bytes(value for p in layer.parameters for value in state[p].values()),
        "; ".join(notes),
        block.role.value if "has_role" in own and (own["is_head"] or not block.lacks_role) else "",
    )


def _bytes(values: Iterable[object]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
