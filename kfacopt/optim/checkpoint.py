"""Reads a `state_dict` back, after making sure that all of it fits.

Each parameter group holds `format_version`, `settings`, `seed` and `step` beside the usual options,
as groups are the one place that every checkpointer keeps whole. A parameter's state is a flat dict
of tensors and primitives: see `Plan`.
Older formats go through `migrate.py` first.
"""

import warnings
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import Tensor

from kfacopt.distributed.sharding import is_another_ranks, is_sharded, local_shard
from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.optim import migrate
from kfacopt.optim.damage import damage_in
from kfacopt.optim.foreign import from_adamw, is_adamws
from kfacopt.optim.groups import SHARED, Group, check_group, sync_momentum
from kfacopt.optim.migrate import FORMAT_VERSION
from kfacopt.optim.plan import Plan, describe_layout, layout
from kfacopt.optim.settings import Settings
from kfacopt.precision import working_dtype

# These decide what the saved tensors mean. The other settings are taken from the checkpoint.
_MUST_MATCH = ("optimizer", "curvature", "update", "sharing", "max_factor_dim")


def checked(saved: Any, own_groups: Sequence[Group]) -> tuple[dict[str, Any], Settings]:
    """The checkpoint in our own form, and its settings. Raises unless its groups are sound."""
    groups: Any = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if not (_is_list_of(Mapping, groups) and isinstance(saved.get("state"), Mapping)):
        raise _damaged('it is no dict of "state" and "param_groups", as an optimizer saves')
    if not all(_is_list_of(int | str, group.get("params")) for group in groups):
        raise _damaged('a group has no list of "params"')
    sizes = [[len(group["params"]) for group in which] for which in (groups, own_groups)]
    if sizes[0] != sizes[1]:
        raise _refusal(f"its groups hold {sizes[0]} parameters, and this optimizer's {sizes[1]}")
    if len({key for group in groups for key in group["params"]}) < sum(sizes[0]):
        raise _damaged("its groups name a parameter twice")
    if not _is_list_of(Mapping, list(saved["state"].values())):
        raise _damaged("a parameter's state is no dict")
    if is_adamws(groups):
        saved = from_adamw(saved, own_groups)
    run = next((group for group in saved["param_groups"] if group["params"]), groups[0])
    _check_version(run.get("format_version"))
    try:
        shared = {key: run[key] for key in SHARED}
        # torch.distributed.checkpoint gives an empty group back with none of its options.
        pairs = zip(own_groups, saved["param_groups"], strict=True)
        groups = [dict(x) if x["params"] else {**own, **x, **shared} for own, x in pairs]
        for own, group in zip(own_groups, groups, strict=True):
            _check_group(group, shared)
            if "role" in own:  # so that a run can be resumed with a role put right
                group["role"] = own["role"]
        saved = migrate.upgraded({"state": saved["state"], "param_groups": groups}, own_groups)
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


def states_for(
    plan: Plan,
    present: MutableMapping[Any, State],
    saved: Mapping[str, Any],
    groups: Sequence[Group],
) -> dict[Tensor, State]:
    """This rank's part of each parameter's saved state.

    If blocks have owners, all ranks must call it, and a refusal by one is a refusal by all.
    """
    plan.allocate_ahead(present)
    ranks, states, options = plan.placement.ranks, {}, {}
    for theirs, ours in zip(saved["param_groups"], groups, strict=True):
        for key, parameter in zip(theirs["params"], ours["params"], strict=True):
            states[parameter], options[parameter] = saved["state"].get(key, {}), (key, theirs)
    owners, held = plan.owners, plan.owners.held
    with together(plan):
        parts = [x for own in states.values() for x in own.values() if is_sharded(x)]
        size = max((x.device_mesh.size() for x in parts), default=1)
        if size > ranks.size or (held and any(map(is_another_ranks, parts))):
            raise _partial(f"was saved as one of {size} ranks' parts")
    with ExitStack() as undo:
        undo.callback(setattr, owners, "held", held)
        owners.follow(states, ranks)
        owners.to_load(states, ranks)
        with together(plan):
            for parameter, state in states.items():
                key, group = options[parameter]
                foreign = owners.foreign(parameter, state, ranks)
                if state and "momentum" not in foreign | state.keys():
                    raise _partial(f"has no momentum for parameter {key!r}")
                if state and (fault := damage_in(state, group)):
                    raise _damaged(f"parameter {key!r} has {fault}")
            copies = read(states, plan.blocks_for(states), plan.survey.names)
        undo.pop_all()
    return copies


def together(plan: Plan) -> AbstractContextManager[None]:
    """Where blocks have owners, one rank's ValueError in this is every rank's."""
    if not (plan.trainable and plan.shards):
        return nullcontext()
    return plan.placement.ranks.failing_together(plan.trainable[0].device)


def read(
    saved: Mapping[Tensor, State],
    blocks: Mapping[Tensor, CurvatureBlock],
    names: Mapping[Tensor, str],
) -> dict[Tensor, State]:
    """A copy of each parameter's saved state, on its device. Raises if anything does not fit."""
    states = {}
    for index, (parameter, state) in enumerate(saved.items()):
        if state:
            _check_fit(state, parameter, blocks.get(parameter), names.get(parameter, index))
            states[parameter] = {k: _copy(k, value, parameter) for k, value in state.items()}
    return states


def _check_fit(state: State, parameter: Tensor, block: CurvatureBlock | None, name: object) -> None:
    for key in state.keys() & {"momentum", "second_moment"}:
        if (found := tuple(state[key].shape)) != (shape := tuple(parameter.shape)):
            raise _refusal(f"the {key} of parameter {name!r} has shape {found}, not {shape}")
    if block is not None and "layout" in state:
        if state["layout"] != (here := layout(block.block)):
            was, now = map(describe_layout, (state["layout"], here))
            raise _refusal(f"parameter {name!r} was in a layer with {was}, not {now}")
        if misfit := migrate.MARK not in state and block.misfit():
            raise _refusal(f"parameter {name!r} has {misfit}")
    if state["adam_steps"] and "momentum" in state and "second_moment" not in state:
        warnings.warn(
            f"Parameter {name!r} was taking AdamW steps for want of statistics. The checkpointer "
            "loaded only state that a new optimizer has, so its moments start again. Name its "
            "layer in skip= to have them allocated from the start.",
            RuntimeWarning,
            stacklevel=4,
        )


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


def _partial(cause: str) -> ValueError:
    return ValueError(
        f"Cannot load the checkpoint: it {cause}. It is damaged, or one rank's part of a sharded "
        "run. Load that on the same rank of as many, with the model given, or save and load with "
        "torch.distributed.checkpoint."
    )


def _damaged(cause: str) -> ValueError:
    return ValueError(f"Cannot load the checkpoint: {cause}. It is damaged; use an earlier one.")
