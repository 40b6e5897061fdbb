"""Turns what earlier releases or AdamW saved into today's format. Nothing else knows theirs.

Format 1 holds the natural update, or a normalized one with eigenbases, which was the default.
Format 2 adds the orthogonal update, with other running means. Momentum, moments and factors carry
over from all of them.
"""

import pickle
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kfacopt.estimation.factor import Structure
from kfacopt.optim.options import Group
from kfacopt.preconditioners.curvature import Roots, State
from kfacopt.preconditioners.matrix import MOMENTS, TrainedMatrix
from kfacopt.preconditioners.subgroup import BETA2

FORMAT_VERSION = 3

MARK = "migrating"
"""The key that marks a state which `complete` must fit to its layer, once that layer is known."""

_KEPT_SETTINGS = "optimizer", "curvature", "sharing"
_NORMALIZED_DAMPING = {"KFAC": 0.03, "EKFAC": 0.01, "DiagGGN": 1e-4}
_HOW_ADAMW_RAN = "foreach", "fused", "capturable", "differentiable"
_STILL_READ = "kfacopt.engine.hook", "kfacopt.curvature.operator"
"""The modules whose objects an old pickle may hold outside its optimizers."""
_GUESS_WEIGHT = 30
"""How many of Adam's steps a second moment counts for, if it is only the momentum's square."""


def upgraded(saved: dict[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """Return the checkpoint in today's format, for the optimizer that has these groups."""
    run, settings = saved["param_groups"][0], groups[0]["settings"]
    if run["format_version"] == FORMAT_VERSION:
        return saved
    old = run["settings"]
    new_groups = [group | {"format_version": FORMAT_VERSION} for group in saved["param_groups"]]
    if old["update"] == "normalized" and settings["update"] != "natural":
        usual = _NORMALIZED_DAMPING[old["optimizer"]]
        usual = min(usual, 1e-3) if old["curvature"] == "empirical" else usual
        for ours, group in zip(groups, new_groups, strict=True):
            if settings["update"] != "normalized":
                group["settings"] = settings | {key: old[key] for key in _KEPT_SETTINGS}
            if group["damping"] == usual:
                group["damping"] = ours["damping"]
    states = {key: {**state, MARK: True} for key, state in saved["state"].items() if state}
    for state in states.values() if old["update"] != "natural" else ():
        if "offered" in state:  # so that the next step collects, and reads the roles
            state["offered"] = False
    return {"state": states, "param_groups": new_groups}


def complete(matrix: TrainedMatrix, states: Sequence[State]) -> None:
    """Fit the marked states of a matrix's parameters to it. What they lack starts afresh."""
    marks = [state.pop(MARK, False) for state in states]
    if not (any(marks) and "layout" in matrix.state):
        return
    old, new, curvature = matrix.state, matrix.new_state(), matrix.preconditioner
    if "diagonal" in old and "role" not in old and not curvature.true_scale:
        for state in states:  # its steps took their length from Adam's moments
            state.pop("second_moment", None)
            state["adam_steps"] = 0
    fits = all(_fits(old.get(key), new[key]) for key in new.keys() & curvature.shapes())
    for key in new.keys() - {"optional"}:  # which is chosen anew
        if _fits(old.get(key), new[key]):
            new[key] = old[key]
        elif key.endswith("_factor") and torch.is_tensor(old.get(key)):
            new[key] = _recut(old[key], curvature.sides[key.removesuffix("_factor")])
    if not fits or (isinstance(curvature, Roots) and "role" not in old):
        new.update(ready=False, stale=bool(new["collections"]))
    for key in old.keys() - MOMENTS:
        del old[key]
    old.update(new)


def complete_moments(state: State) -> None:
    """Fit the marked state of a parameter that takes AdamW steps, such as a norm's scale."""
    if state.pop(MARK, False) and "momentum" in state:
        if "second_moment" not in state:
            squares = state["momentum"].square() * (1 - BETA2**_GUESS_WEIGHT)
            state.update(second_moment=squares, adam_steps=_GUESS_WEIGHT)
        for key in state.keys() - MOMENTS:
            del state[key]


def _fits(old: object, new: object) -> bool:
    if isinstance(new, Tensor):
        return isinstance(old, Tensor) and old.shape == new.shape
    return old is not None


def _recut(factor: Tensor, side: Structure) -> Tensor:
    """Return a factor `[G, blocks, width, width]` in other diagonal blocks."""
    features = torch.arange(side.blocks * side.width, device=factor.device)
    features = features.view(side.blocks, side.width)
    rows, columns, width = features.unsqueeze(2), features.unsqueeze(1), factor.shape[2]
    is_known = (rows // width == columns // width) & (torch.maximum(rows, columns) < side.size)
    blocks = (rows // width).clamp_max(factor.shape[1] - 1)
    return factor[:, blocks, rows % width, columns % width] * is_known


def is_adamws(groups: Sequence[Group]) -> bool:
    used = [group for group in groups if group["params"]]
    return bool(used) and all("betas" in group and "settings" not in group for group in used)


def from_adamw(saved: Mapping[str, Any], our_groups: Sequence[Group]) -> dict[str, Any]:
    """Return AdamW's checkpoint as one of ours. Curvature starts from nothing, as in a new run."""
    groups = [
        {**ours, "step": 0, **{k: x for k, x in theirs.items() if k not in _HOW_ADAMW_RAN}}
        for ours, theirs in zip(our_groups, saved["param_groups"], strict=True)
    ]
    names = {"exp_avg": "momentum", "exp_avg_sq": "second_moment", "step": "adam_steps"}
    state = {}
    for key, theirs in saved["state"].items():
        if theirs:
            if missing := names.keys() - theirs.keys():
                raise ValueError(
                    f"Cannot load the checkpoint: its options are like AdamW's, but parameter "
                    f"{key!r} has no {min(missing)}. It is another class's, or damaged."
                )
            state[key] = {ours: theirs[name] for name, ours in names.items()}
            steps = float(theirs["step"])
            state[key]["adam_steps"] = int(steps) if steps.is_integer() else steps
    return {"state": state, "param_groups": groups}


def load_old_pickle(file: Any, map_location: Any = None) -> Any:
    """Open a file in which version 0.1 or 0.2 pickled an optimizer whole, as `torch.load` does.

    Each optimizer comes back as a stand-in, whose `state_dict()` a new optimizer can load. Like any
    pickle, the file can run code, so open only one that you trust.
    """
    module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=pickle.load)
    return torch.load(file, map_location, module, weights_only=False)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError):
            if not module.startswith("kfacopt."):
                raise
            return _Discarded
        if hasattr(found, "_family"):
            return _SavedOptimizer
        is_kept = not module.startswith("kfacopt.") or module.startswith(_STILL_READ)
        return found if is_kept else _Discarded


class _SavedOptimizer(Optimizer):
    """Holds a pickled optimizer's groups and state. It cannot step."""


class _Discarded:
    """Stands in for a class whose objects a new optimizer builds again."""

    def __init__(self, *arguments: object) -> None:
        pass
