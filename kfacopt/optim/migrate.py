"""Brings what earlier releases saved up to today's format. Nothing else knows the old ones.

Format 1 holds the normalized update, which was the default, or the natural one. Format 2 holds the
orthogonal update with other running means. Momentum, moments and factors carry over from both.
"""

import pickle
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.estimation.structure import Structure
from kfacopt.optim.defaults import defaults_for
from kfacopt.optim.groups import Group
from kfacopt.preconditioners.adamw import BETA2

FORMAT_VERSION = 3

MARK = "migrating"
"""In a state that `complete` has yet to fit to its layer, which a forward may have to show."""

_KEPT_SETTINGS = "optimizer", "curvature", "sharing"
_MOMENTS = {"momentum", "second_moment", "adam_steps"}
_GUESS_WEIGHT = 30
"""How many of Adam's steps a second moment counts for, if it is only the momentum's square."""


def upgraded(saved: dict[str, Any], groups: Sequence[Group]) -> dict[str, Any]:
    """Return the checkpoint in today's format, for the optimizer that has these groups."""
    run, settings = saved["param_groups"][0], groups[0]["settings"]
    if run["format_version"] == FORMAT_VERSION:
        return saved
    old = run["settings"]
    new_groups = [group | {"format_version": FORMAT_VERSION} for group in saved["param_groups"]]
    if settings["update"] != "orthogonal":  # the other updates keep what they kept
        return {**saved, "param_groups": new_groups}
    if old["update"] == "normalized":
        usual_damping = defaults_for(old["optimizer"], "normalized", old["curvature"]).damping
        for ours, group in zip(groups, new_groups, strict=True):
            group["settings"] = settings | {key: old[key] for key in _KEPT_SETTINGS}
            if group["damping"] == usual_damping:
                group["damping"] = ours["damping"]
    states = {key: {**state, MARK: True} for key, state in saved["state"].items() if state}
    for state in states.values():
        if "offered" in state:  # so that the next step collects, and reads the roles
            state["offered"] = False
    return {"state": states, "param_groups": new_groups}


def complete(block: CurvatureBlock, states: Sequence[State]) -> None:
    """Fit the marked states of a block's parameters to it. What they lack starts afresh."""
    marks = [state.pop(MARK, False) for state in states]
    if not (any(marks) and "layout" in block.state):
        return
    old, new = block.state, block.new_state()
    if "diagonal" in old and "role" not in old:  # its steps took their length from Adam's moments
        for state in states:
            state.pop("second_moment", None)
            state["adam_steps"] = 0
    fits = all(_fits(old.get(key), new[key]) for key in new.keys() & block.curvature_shapes())
    for key in new.keys() - {"optional"}:  # which is chosen anew
        if _fits(old.get(key), new[key]):
            new[key] = old[key]
        elif key.endswith("_factor") and torch.is_tensor(old.get(key)):
            new[key] = _recut(old[key], block.structures[key.removesuffix("_factor")])
    has_roots = "role" in old or block.has_scales
    if not (has_roots and fits):
        new.update(ready=False, stale=bool(new["collections"]))
    for key in old.keys() - {*_MOMENTS, "layout"}:
        del old[key]
    old.update(new)


def complete_moments(state: State) -> None:
    """Fit the marked state of a parameter that takes AdamW steps, such as a norm's scale."""
    if state.pop(MARK, False) and "momentum" in state:
        if "second_moment" not in state:
            squares = state["momentum"].square() * (1 - BETA2**_GUESS_WEIGHT)
            state.update(second_moment=squares, adam_steps=_GUESS_WEIGHT)
        for key in state.keys() - _MOMENTS:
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


def refuse_old_pickle(run: Mapping[str, Any]) -> None:
    if run["format_version"] < FORMAT_VERSION:
        raise pickle.UnpicklingError(
            "This optimizer was pickled whole by an earlier kfacopt. Open the file with "
            "kfacopt.load_old_pickle, and load the optimizer's state_dict() into a new one."
        )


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
        return _Discarded if module.startswith("kfacopt.optim.") else found


class _SavedOptimizer(Optimizer):
    """Holds a pickled optimizer's groups and state. It cannot step."""


class _Discarded:
    """Stands in for a class whose objects a new optimizer builds again."""

    def __init__(self, *arguments: object) -> None:
        pass
