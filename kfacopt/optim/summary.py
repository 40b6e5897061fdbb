"""A table of how each parameter is being trained."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kfacopt.layers.roles import Role
from kfacopt.messages import aligned
from kfacopt.optim.plan import Plan
from kfacopt.optim.planner import BY_DESIGN
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.matrix import TrainedMatrix, Visibility
from kfacopt.preconditioners.policy import Treatment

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
    _why_eager: str | None = None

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
        if self._why_eager is not None:
            lines.append(
                f"On steps that collect, all compiled code runs eagerly: {self._why_eager}."
            )
        total = sum(row.parameters for row in self._rows)
        shares = ", ".join(f"{share:.1%} {kind}" for kind, share in self.shares.items())
        held = _size(sum(row.bytes for row in self._rows))
        lines.append(f"Of {total:,} trainable parameters: {shares}. The optimizer holds {held}.")
        return "\n".join(lines)


def _grouped(rows: list[Row]) -> Iterator[Row]:
    """Yield one row, of sums, for the layers that differ only in the numbers in their names."""
    alike: dict[object, list[Row]] = {}
    for index, row in enumerate(rows):
        pattern = row._replace(name=re.sub(r"\d+", "*", row.name), bytes=0)
        kind = BY_DESIGN if row.note == BY_DESIGN else pattern
        alike.setdefault(kind if len(rows) > SCREEN else index, []).append(row)
    for key, members in alike.items():
        first = members[0]
        if len(members) > 1:
            pieces = zip(*(re.split(r"(\d+)", row.name) for row in members), strict=False)
            name = "".join(piece[0] if len(set(piece)) == 1 else "*" for piece in pieces)
            first = first._replace(
                name=f"{len(members)} × {'vectors' if key == BY_DESIGN else name}",
                parameters=sum(row.parameters for row in members),
                bytes=sum(row.bytes for row in members),
            )
        yield first


def summarize(plan: Plan, why_eager: str | None, has_roles: bool) -> Summary:
    covered = {p for matrix in plan.treatments for p in matrix.layer.parameters}
    rows = []
    for index, (parameter, state) in enumerate(plan.states.items()):
        if not parameter.requires_grad:
            continue
        if matrix := plan.matrices.get(parameter):
            is_known = has_roles and (state["is_head"] or not matrix.lacks_role)
            row = _matrix_row(matrix, plan.treatments[matrix], plan.states)
            rows.append(row._replace(role=matrix.role.value if is_known else ""))
        elif parameter not in covered:
            name = plan.survey.names.get(parameter, f"parameter {index}")
            reason = plan.survey.reasons.get(parameter, "in no module that has been called")
            rows.append(Row(name, "AdamW", parameter.numel(), "", _bytes(state.values()), reason))
    return Summary(rows, why_eager)


def _matrix_row(matrix: TrainedMatrix, treatment: Treatment, states: Mapping[Tensor, State]) -> Row:
    layer, *others = matrix.weights.layers
    state, label = matrix.state, matrix.preconditioner.name
    names = dict.fromkeys(other.name for other in others if other.name != layer.name)
    notes = [f"shared with {', '.join(names)}"] if names else []
    is_unseen = matrix.visibility in _UNSEEN and not state["rows"]
    is_undecided = matrix.is_optional and not (state["rows"] or is_unseen)
    if matrix.is_private:
        notes.append("a PrivateOptimizer lets it see only the noised gradient")
    elif is_unseen:
        notes.append(_UNSEEN[matrix.visibility])
    elif is_undecided:
        notes.append("its first batch will show whether curvature pays")
    elif treatment.reason:
        notes.append(treatment.reason)
    if treatment.is_measured and not (treatment.whitens or is_undecided or is_unseen):
        notes.append("no curvature yet")
    if is_plain := is_unseen or not (treatment.whitens or is_undecided):
        label = "orthogonalised" if matrix.role is Role.HIDDEN else "row-wise"
    took_adams_steps = any(states[p]["adam_steps"] for p in layer.parameters)
    if (is_unseen or (is_undecided and took_adams_steps)) and not matrix.can_step:
        label = "AdamW"
    elif state["offered"] and not matrix.can_step and took_adams_steps:
        label = "AdamW"
        notes.append(
            "no decomposition yet" if state["collections"] else "no statistics have reached it"
        )
    return Row(
        layer.name or type(layer.module).__name__,
        label,
        sum(p.numel() for p in layer.parameters),
        "none" if is_plain else matrix.preconditioner.describe(),
        _bytes(value for p in layer.parameters for value in states[p].values()),
        "; ".join(notes),
    )


def _bytes(values: Iterable[object]) -> int:
    return sum(v.numel() * v.element_size() for v in values if isinstance(v, Tensor))


def _size(count: int) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:,.1f} KiB"
