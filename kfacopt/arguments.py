"""Checks of plain arguments, whose errors name the valid values."""

import math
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
