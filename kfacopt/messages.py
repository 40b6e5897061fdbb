"""Checks of plain arguments, and the text of errors and tables."""

import math
from collections.abc import Sequence
from numbers import Integral, Real


def check_choice(name: str, value: object, *valid: str) -> None:
    if value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}.")


def check_count(name: str, value: object, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        note = ", or None" if optional else ""
        raise ValueError(f"{name} must be an integer of 1 or more{note}, not {value!r}.")


def check_number(
    name: str, value: object, positive: bool = False, below: float = math.inf, note: str = ""
) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < below and (value or not positive)):
        interval = f"{'(' if positive else '['}0, {below})"
        raise ValueError(f"{name} must be a number in {interval}{note}, not {value!r}.")


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """Return the rows as lines of a table. `sides` has `<` or `>` to align each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def listed(names: Sequence[str]) -> str:
    """Return the first five names, quoted and joined for a message, and a count of the rest."""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(repr(name or "the model") for name in names[:5]) + more
