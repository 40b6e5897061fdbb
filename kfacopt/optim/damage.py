"""Finds what no run could have written in a parameter's saved state.

A wrong value that a run could have written cannot be told from a right one.
"""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from kfacopt.distributed.sharding import local_part
from kfacopt.estimation.block import State, Visibility
from kfacopt.preconditioners.normalized import GRAFT_BETA2

_LARGEST = 1e15
"""Of a gradient. Sums of the squares of larger ones overflow in float32."""

_NUMBERS: dict[str, tuple[type, float]] = {
    **dict.fromkeys(["offered", "stale", "ready", "optional"], (bool, 1)),
    **dict.fromkeys(["adam_steps", "collections", "layout", "row_steps"], (Integral, _LARGEST)),
    **dict.fromkeys(["rows", "mean_rows", "damping"], (Real, _LARGEST)),
    **dict.fromkeys(["input_exponent", "output_exponent"], (Real, 1)),
    "visibility": (Integral, max(Visibility)),
    **dict.fromkeys(["is_adapter", "is_head", "has_role", "is_flipped"], (bool, 1)),
}
"""The type and the largest value of each. None is negative."""

_SQUARES = 0, _LARGEST**2 / 10
_TENSORS: dict[str, tuple[float, float]] = {
    **dict.fromkeys(["second_moment", "eigenvalues", "scales", "diagonal"], _SQUARES),
    "row_squares": _SQUARES,
    "momentum": (-_LARGEST, _LARGEST),
    "history": _SQUARES,
    "variance": (0, 2),
    "basis": (-1.01, 1.01),
    "factor": (-_SQUARES[1], _SQUARES[1]),
    "root": (-1e4, 1e4),
}
"""The range of each one's entries, by its name without its side."""


def damage_in(state: State, group: Mapping[str, Any]) -> str | None:
    """The first fault, in words. Entries that others have added are let by."""
    needed = {"adam_steps", *(["layout"] if "offered" in state else [])}
    if missing := needed - state.keys():
        return f"no {min(missing)}"
    for key, value in state.items():
        if key in _NUMBERS:
            kind, largest = _NUMBERS[key]
            if not (isinstance(value, kind) and 0 <= value <= largest):  # type: ignore[operator]
                return f"{key}={value!r}"
        elif (name := str(key).removeprefix("input_").removeprefix("output_")) in _TENSORS:
            if not (torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())):
                return f"a {key} that is no tensor of floats"
            if not _is_possible(name, _entries(value)):
                return f"values in {key} that are not finite, or out of its range"
    if "second_moment" in state and state["adam_steps"] and _outgrows_its_square(state, group):
        return "a momentum far too large for its second_moment"
    return None


def _entries(tensor: Tensor) -> Tensor:
    """Those on this rank, as real numbers."""
    part = local_part(tensor.detach())
    part = torch.view_as_real(part) if part.is_complex() else part
    return torch.empty(0) if part.is_meta else part


def _is_possible(name: str, x: Tensor) -> bool:
    if not x.numel():
        return True
    least, most = _TENSORS[name]
    if not least <= float(x.min()) <= float(x.max()) <= most:
        return False
    if name not in ("factor", "root") or x.dim() != 4:
        return True
    # A positive semi-definite matrix has its largest entries on its diagonal.
    diagonal = x.diagonal(dim1=2, dim2=3)
    return bool(diagonal.min() >= 0 and x.abs().max() <= 1.01 * diagonal.max())


def _outgrows_its_square(state: State, group: Mapping[str, Any]) -> bool:
    """Adam's `|m| / √v` is bounded if `β₁² < β₂`. Past that bound, one step wrecks the weights."""
    first, second = (_entries(state[key]) for key in ("momentum", "second_moment"))
    beta2 = min(GRAFT_BETA2, group.get("betas", (0, 1))[1])
    if first.shape != second.shape or group["momentum"] ** 2 >= beta2:
        return False
    return bool((first.abs() > 1e4 * (second.to(first).sqrt() + group.get("eps", 1e-16))).any())
