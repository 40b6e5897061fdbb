"""Reads a `state_dict` back, after making sure that all of it fits.

Each parameter group holds `format_version`, `settings`, `seed` and `step` beside the usual options,
as groups are the one place that every checkpointer keeps whole. A parameter's state is a flat dict
of tensors and primitives: see `Plan`.

Format 2 adds the orthogonal update. The other updates still write format 1, key for key, because
`torch.distributed.checkpoint` cannot load a checkpoint into an optimizer whose keys differ.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from kfacopt.curvature.block import CurvatureBlock, State
from kfacopt.distributed.sharding import local_shard
from kfacopt.optim.plan import describe_layout, layout
from kfacopt.optim.settings import Settings
from kfacopt.precision import working_dtype
from kfacopt.preconditioners.rule import UpdateRule

FORMAT_VERSIONS = {"normalized": 1, "natural": 1, "orthogonal": 2}

# These decide what the saved tensors mean. The other settings are taken from the checkpoint.
_MUST_MATCH = ("optimizer", "curvature", "update", "sharing", "max_factor_dim")


def saved_settings(saved: Mapping[str, Any], optimizer: str) -> Settings:
    """Raises unless the checkpoint is one of ours that this version can read."""
    group = (saved.get("param_groups") or [{}])[0]
    version, newest = group.get("format_version"), max(FORMAT_VERSIONS.values())
    if version is None:
        raise ValueError(
            f"Cannot load the checkpoint into {optimizer}: it has no format_version, so it is from "
            "another optimizer class, one that is not kfacopt's."
        )
    if version > newest:
        raise ValueError(
            f"Cannot load the checkpoint: its format version is {version}, and this kfacopt reads "
            f"up to {newest}. Upgrade kfacopt."
        )
    return Settings(**group["settings"])


def check_settings(saved: Settings, own: Settings) -> None:
    for name in _MUST_MATCH:
        if (theirs := getattr(saved, name)) != (ours := getattr(own, name)):
            raise ValueError(
                f"Cannot load the checkpoint: it was saved with {name}={theirs!r}, and this is "
                f"{name}={ours!r}. Build the optimizer as it was built then."
            )


def unshared(state: State) -> State:
    """With copies in place of a bucket's views, each of which would pickle the whole bucket."""

    def is_view(x: object) -> bool:
        return type(x) is Tensor and x.untyped_storage().nbytes() > x.nbytes

    return {key: value.clone() if is_view(value) else value for key, value in state.items()}


def by_parameter(saved: Mapping[str, Any], groups: Sequence[dict[str, Any]]) -> dict[Tensor, State]:
    """Each parameter's saved state as it is, or an empty one."""
    both = saved["param_groups"], groups
    sizes = [[len(group["params"]) for group in which] for which in both]
    if sizes[0] != sizes[1]:
        raise _refusal(f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}")
    keys, parameters = ([x for group in which for x in group["params"]] for which in both)
    return {p: saved["state"].get(key) or {} for key, p in zip(keys, parameters, strict=True)}


def read(
    saved: Mapping[str, Any],
    groups: Sequence[dict[str, Any]],
    blocks: Mapping[Tensor, CurvatureBlock],
    names: Mapping[Tensor, str],
    new_rule: UpdateRule | None,
) -> dict[Tensor, State]:
    """A copy of each parameter's saved state, on its device. Raises if anything does not fit.

    Args:
        blocks: Those of the checkpoint's update.
        new_rule: That update's rule, if the optimizer has had another until now.
    """
    run, states = saved["param_groups"][0], {}
    for index, (parameter, state) in enumerate(by_parameter(saved, groups).items()):
        if state:
            if new_rule is not None and run["step"]:
                _check_whole(state, parameter in blocks, new_rule, run["settings"])
            _check_fit(state, parameter, blocks.get(parameter), names.get(parameter, index))
            states[parameter] = {k: _copy(k, value, parameter) for k, value in state.items()}
    return states


def _check_whole(state: State, has_block: bool, rule: UpdateRule, settings: State) -> None:
    if (has_block and "layout" not in state) or (rule.grafted and "second_moment" not in state):
        raise ValueError(
            "Cannot load the checkpoint: part of its state was left out, as torch.distributed."
            "checkpoint loads only the keys that the optimizer has. Build the optimizer with "
            f"update={settings['update']!r}, and load again."
        )


def _check_fit(state: State, parameter: Tensor, block: CurvatureBlock | None, name: object) -> None:
    expected = {"momentum": tuple(parameter.shape)}
    here = state.get("layout")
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
