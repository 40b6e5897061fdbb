"""Turns a checkpoint of `torch.optim.AdamW` into one of ours, so that a run can switch."""

from collections.abc import Mapping, Sequence
from typing import Any

from kfacopt.optim.groups import Group

_HOW_ADAMW_RAN = "foreach", "fused", "capturable", "differentiable"


def is_adamws(groups: Sequence[Group]) -> bool:
    used = [group for group in groups if group["params"]]
    return bool(used) and all("betas" in group and "settings" not in group for group in used)


def from_adamw(saved: Mapping[str, Any], own_groups: Sequence[Group]) -> dict[str, Any]:
    """Its options and moments carry over. Curvature starts from nothing, as in a new run."""
    groups = [
        {**own, "step": 0, **{k: x for k, x in theirs.items() if k not in _HOW_ADAMW_RAN}}
        for own, theirs in zip(own_groups, saved["param_groups"], strict=True)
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
