"""Reads a `state_dict` back, after making sure that all of it fits.

Format 1. Each parameter group holds `format_version`, `settings`, `seed` and `step` beside the
usual options, as groups are the one place that every checkpointer keeps whole. A parameter's state
is a flat dict of tensors and primitives: see `Plan`.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from kfacopt.curvature.block import State
from kfacopt.distributed.sharding import local_shard
from kfacopt.optim.plan import Plan, describe_layout, layout
from kfacopt.optim.settings import Settings
from kfacopt.precision import working_dtype

FORMAT_VERSION = 1

# These decide what the saved tensors mean. The other settings are taken from the checkpoint.
_MUST_MATCH = ("optimizer", "curvature", "update", "sharing", "max_factor_dim")


def read(
    saved: Mapping[str, Any], groups: Sequence[dict[str, Any]], settings: Settings, plan: Plan
) -> dict[Tensor, State]:
    """A copy of each parameter's saved state, on its device. Raises if anything does not fit."""
    saved_groups = saved.get("param_groups") or [{}]
    _check_origin(saved_groups[0], settings)
    sizes = [[len(group["params"]) for group in which] for which in (saved_groups, groups)]
    if sizes[0] != sizes[1]:
        raise _refusal(f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}")
    states = {}
    for saved_group, group in zip(saved_groups, groups, strict=True):
        for key, parameter in zip(saved_group["params"], group["params"], strict=True):
            if state := saved["state"].get(key):
                _check_fit(state, parameter, plan, plan.survey.names.get(parameter, key))
                states[parameter] = {k: _copy(k, value, parameter) for k, value in state.items()}
    return states


def _check_origin(group: Mapping[str, Any], settings: Settings) -> None:
    version = group.get("format_version")
    if version is None:
        raise ValueError(
            f"Cannot load the checkpoint into {settings.optimizer}: it has no format_version, so "
            "it is from another optimizer class, one that is not kfacopt's."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"Cannot load the checkpoint: its format version is {version}, and this kfacopt reads "
            f"up to {FORMAT_VERSION}. Upgrade kfacopt."
        )
    theirs, ours = asdict(Settings(**group["settings"])), asdict(settings)
    for name in _MUST_MATCH:
        if theirs[name] != ours[name]:
            raise ValueError(
                f"Cannot load the checkpoint: it was saved with {name}={theirs[name]!r}, and this "
                f"is {name}={ours[name]!r}. Build the optimizer as it was built then."
            )


def _check_fit(state: State, parameter: Tensor, plan: Plan, name: object) -> None:
    expected = {"momentum": tuple(parameter.shape)}
    block, here = plan.blocks.get(parameter), state.get("layout")
    if block is not None and here is not None:
        here = layout(block.block)
        expected |= block.state_shapes() if state["layout"] == here else {}
    for key, shape in expected.items():
        found = tuple(state[key].shape) if key in state else None
        if found != shape:
            raise _refusal(f"the {key} of parameter {name!r} has shape {found}, not {shape}")
    if state["adam_steps"] and "second_moment" not in state:
        warnings.warn(
            f"Parameter {name!r} was taking AdamW steps for want of statistics. The checkpointer "
            "loaded only state that a new optimizer has, so its moments start again. Name its "
            "layer in skip= to have them allocated from the start.",
            RuntimeWarning,
            stacklevel=4,
        )
    if state.get("layout") != here:
        was, now = (describe_layout(code or 0) for code in (state["layout"], here))
        raise _refusal(f"parameter {name!r} was in a layer with {was}, not {now}")


def _copy(name: str, value: object, parameter: Tensor) -> object:
    if isinstance(value, Tensor):
        copy = value.detach().to(parameter.device, working_dtype(parameter), copy=True)
        return local_shard(copy, parameter) if name in ("momentum", "second_moment") else copy
    return value


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"Cannot load the checkpoint: {cause}. It is from another model, or from this one with "
        "other parameters frozen or grouped."
    )
