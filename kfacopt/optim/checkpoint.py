"""Reads a `state_dict` back, after making sure that all of it fits.

Each parameter group holds `format_version`, `settings`, `seed` and `step` beside the usual options,
as groups are the one place that every checkpointer keeps whole. A parameter's state is a flat dict
of tensors and primitives: see `Planner`.
Older formats go through `migrate.py` first.
"""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import working_dtype
from kfacopt.distributed.dtensors import is_another_ranks, is_sharded, local_part, local_shard
from kfacopt.messages import listed
from kfacopt.optim import migrate
from kfacopt.optim.migrate import FORMAT_VERSION
from kfacopt.optim.options import SHARED, Group, Settings, check_group, sync_momentum
from kfacopt.optim.planner import Planner
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.matrix import TrainedMatrix

# These decide what the saved tensors mean. The other settings are taken from the checkpoint.
_MUST_MATCH = ("optimizer", "curvature", "update", "sharing", "max_factor_dim")

_ONE_PART = (
    "The checkpoint is one rank's part of a run with shard=True, so the momentum and curvature of "
    "{} start again. To keep them, save on every rank, or with torch.distributed.checkpoint."
)


def checked(saved: Any, our_groups: Sequence[Group]) -> tuple[dict[str, Any], Settings]:
    """Return the checkpoint in today's form, and its settings. Raise if a group is unsound."""
    groups: Any = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not (_is_list_of(Mapping, groups) and isinstance(saved.get("state"), Mapping)):
        raise _damaged('it is no dict of "state" and "param_groups", as an optimizer saves')
    if not all(_is_list_of(int | str, group.get("params")) for group in groups):
        raise _damaged('a group has no list of "params"')
    sizes = [[len(group["params"]) for group in which] for which in (groups, our_groups)]
    if sizes[0] != sizes[1]:
        raise _refusal(f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}")
    if len({key for group in groups for key in group["params"]}) < sum(sizes[0]):
        raise _damaged("its groups name a parameter twice")
    if not _is_list_of(Mapping, list(saved["state"].values())):
        raise _damaged("a parameter's state is no dict")
    if migrate.is_adamws(groups):
        saved = migrate.from_adamw(saved, our_groups)
    run = next((group for group in saved["param_groups"] if group["params"]), groups[0])
    _check_version(run.get("format_version"))
    try:
        shared = {key: run[key] for key in SHARED}
        # torch.distributed.checkpoint gives an empty group back with none of its options.
        pairs = zip(our_groups, saved["param_groups"], strict=True)
        groups = [dict(x) if x["params"] else {**ours, **x, **shared} for ours, x in pairs]
        for ours, group in zip(our_groups, groups, strict=True):
            _check_group(group, shared)
            if "role" in ours:  # so that a run can be resumed with a role put right
                group["role"] = ours["role"]
        saved = migrate.upgraded({"state": saved["state"], "param_groups": groups}, our_groups)
        return saved, Settings(**saved["param_groups"][0]["settings"])
    except KeyError as error:
        raise _damaged(f"a group has no {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot load the checkpoint: {error}") from error


def _is_list_of(kind: Any, value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _check_version(version: object) -> None:
    if version is None:
        raise ValueError(
            "Cannot load the checkpoint: it has no format_version, so it is damaged or from "
            "another optimizer class. Only kfacopt's and AdamW's can be loaded."
        )
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"Cannot load the checkpoint: its format version is {version}, and this kfacopt reads "
            f"up to {FORMAT_VERSION}. Upgrade kfacopt."
        )


def _check_group(group: Group, shared: Group) -> None:
    # A scheduler's last step may take the rate below zero.
    check_group({**group, "lr": abs(group["lr"])} if "initial_lr" in group else group)
    sync_momentum(group, None)
    for key in SHARED:
        is_count = key == "settings" or (isinstance(group[key], int) and group[key] >= 0)
        if not is_count or group[key] != shared[key]:
            raise ValueError(f"a group's {key} is {group[key]!r}, which is invalid or not shared.")
    if group["format_version"] < 1:
        raise ValueError("there is no format version 0.")


def check_settings(saved: Settings, ours: Settings) -> None:
    for name in _MUST_MATCH:
        if (theirs := getattr(saved, name)) != (here := getattr(ours, name)):
            raise ValueError(
                f"Cannot load the checkpoint: it was saved with {name}={theirs!r}, and this is "
                f"{name}={here!r}. Build the optimizer as it was built then."
            )


def without_views(state: State) -> State:
    """Return the state with copies of a bucket's views, each of which would pickle the whole."""

    def is_view(x: object) -> bool:
        return type(x) is Tensor and x.untyped_storage().nbytes() > x.nbytes

    return {key: value.clone() if is_view(value) else value for key, value in state.items()}


def states_for(planner: Planner, saved: Mapping[str, Any]) -> dict[Tensor, State]:
    """Return a copy of this rank's part of each parameter's saved state, on its device.

    If matrices have owners, all ranks must call it, and a refusal by one is a refusal by all.
    """
    plan, owners, ranks, states = planner.plan, planner.owners, planner.placement.ranks, {}
    for theirs, ours in zip(saved["param_groups"], planner.optimizer.param_groups, strict=True):
        for key, parameter in zip(theirs["params"], ours["params"], strict=True):
            states[parameter] = saved["state"].get(key, {})
    with failing_together(planner):
        parts = [x for state in states.values() for x in state.values() if is_sharded(x)]
        size = max((x.device_mesh.size() for x in parts), default=1)
        if size > ranks.size or (owners.held and any(map(is_another_ranks, parts))):
            raise _incomplete(f"was saved as one of {size} ranks' parts")
        if parts and saved["param_groups"][0]["step"]:
            _check_not_truncated(states.values())
    with ExitStack() as undo:
        undo.callback(setattr, owners, "held", owners.held)
        owners.assign_from_checkpoint(states, ranks)
        owners.gather_loaded(states, ranks)
        missing = _held_elsewhere(planner, states)
        states |= {parameter: {} for parameter in missing}
        with failing_together(planner):
            matrices = planner.matrices(plan.survey, plan.trainable, states)
            owners.set_owners(matrices, ranks)
            by_parameter = {matrix.parameter: matrix for matrix in matrices}
            for index, (p, state) in enumerate(states.items()):
                name = plan.survey.names.get(p, index)
                if state and "momentum" not in owners.foreign(p, state, ranks) | state.keys():
                    raise _incomplete(f"has no momentum for parameter {name!r}")
                if state:
                    _check_state(state, p, by_parameter.get(p), name)
        undo.pop_all()
    if missing:
        known = plan.survey.names
        names = [known.get(p, f"parameter {n}") for n, p in enumerate(states) if p in missing]
        warnings.warn(_ONE_PART.format(listed(names)), RuntimeWarning, stacklevel=3)
    return {
        p: {k: _copy(k, x, p) for k, x in state.items()} for p, state in states.items() if state
    }


def _held_elsewhere(planner: Planner, states: Mapping[Tensor, State]) -> set[Tensor]:
    """Return the parameters whose tensors stayed on a rank that did not save. All ranks agree."""
    owners, ranks = planner.owners, planner.placement.ranks
    lacks = [
        bool(state)
        and not (any(map(torch.is_tensor, state.values())) or owners.foreign(p, state, ranks))
        for p, state in states.items()
    ]
    lacks = ranks.any(lacks, next(iter(states)).device) if owners.are_used else lacks
    return set(compress(states, lacks))


def failing_together(planner: Planner) -> AbstractContextManager[None]:
    """Return a context that raises one rank's ValueError on all, if matrices have owners."""
    if not (planner.plan.trainable and planner.owners.are_used):
        return nullcontext()
    return planner.placement.ranks.failing_together(planner.plan.trainable[0].device)


def _check_not_truncated(states: Iterable[State]) -> None:
    """Raise if no parameter has curvature or Adam's second moment, as one must after a step."""
    if not any("layout" in state or "second_moment" in state for state in states):
        raise ValueError(
            "Cannot load the checkpoint: torch.distributed.checkpoint has read only the momentum, "
            "as this optimizer does not know its layers yet. Build it with model=."
        )


def _check_state(
    state: State, parameter: Tensor, matrix: TrainedMatrix | None, name: object
) -> None:
    """Raise unless the keys and shapes are right and all is finite. Unknown keys are allowed."""
    for key in "adam_steps", *(["layout"] if "offered" in state else []):
        if not isinstance(state.get(key), int) or state[key] < 0:
            raise _damaged(f"parameter {name!r} has no {key}")
    for key, value in state.items():
        if not _is_finite(value):
            raise _damaged(f"parameter {name!r} has values in {key} that are not finite")
    for key in state.keys() & {"momentum", "second_moment"}:
        if (shape := tuple(getattr(state[key], "shape", [None]))) != parameter.shape:
            raise _refusal(
                f"the {key} of parameter {name!r} has shape {shape}, not {tuple(parameter.shape)}"
            )
    if matrix is not None and "layout" in state:
        if state["layout"] != matrix.layout:
            was, now = map(describe_layout, (state["layout"], matrix.layout))
            raise _refusal(f"parameter {name!r} was in a layer with {was}, not {now}")
        if misfit := migrate.MARK not in state and matrix.misfit():
            raise _refusal(f"parameter {name!r} has {misfit}")
    if state["adam_steps"] and "momentum" in state and "second_moment" not in state:
        warnings.warn(
            f"Parameter {name!r} was taking AdamW steps for want of statistics. The checkpointer "
            "loaded only state that a new optimizer has, so its moments start again. Name its "
            "layer in skip= to have them allocated from the start.",
            RuntimeWarning,
            stacklevel=4,
        )


def _is_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.is_meta or bool(local_part(value.detach()).isfinite().all())
    return not isinstance(value, float) or math.isfinite(value)


def describe_layout(code: int) -> str:
    has = [name for bit, name in ((1, "weight"), (2, "bias")) if code & bit]
    return f"{'transposed ' if code & 4 else ''}{' and '.join(has)} in {code // 8} group(s)"


def _copy(name: str, value: object, parameter: Tensor) -> object:
    if isinstance(value, Tensor):
        copy = value.detach().to(parameter.device, working_dtype(parameter), copy=True)
        return local_shard(copy, parameter) if name in ("momentum", "second_moment") else copy
    return value


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"Cannot load the checkpoint: {cause}. It is damaged, from another model, or from this one "
        "with other parameters frozen or grouped."
    )


def _incomplete(cause: str) -> ValueError:
    return ValueError(
        f"Cannot load the checkpoint: it {cause}. It is damaged, or one rank's part of a sharded "
        "run. Load that on the same rank of as many, with the model given, or save and load with "
        "torch.distributed.checkpoint."
    )


def _damaged(cause: str) -> ValueError:
    return ValueError(f"Cannot load the checkpoint: {cause}. It is damaged; use an earlier one.")
