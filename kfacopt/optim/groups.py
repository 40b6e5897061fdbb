"""The options of a parameter group: ours, and those of `torch.optim.AdamW`."""

import inspect
import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from kfacopt.layers.roles import Role
from kfacopt.messages import check_choice, check_number
from kfacopt.optim.settings import Settings

Group = dict[str, Any]

SHARED = "format_version", "settings", "seed", "step"
"""What all groups hold alike."""

_REFUSED = {
    "amsgrad": "no running maximum is kept",
    "capturable": "steps differ from one another, so one CUDA graph cannot replay them",
    "differentiable": "the step runs without autograd",
}


def check_group(group: Mapping[str, Any]) -> None:
    """Raise unless these are valid options of one parameter group."""
    check_number("lr", _plain(group["lr"]))
    if "betas" in group:
        if not (isinstance(betas := group["betas"], Sequence) and len(betas) == 2):
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}.")
        for index, beta in enumerate(betas):
            check_number(f"betas[{index}]", _plain(beta), below=1)
    check_number("momentum", group["momentum"], below=1)
    check_number("eps", group.get("eps", 0))
    check_number("weight_decay", group["weight_decay"])
    check_number("damping", group["damping"], positive=True, note=', or "auto" in the constructor')
    check_switches(group)
    given_roles([{**group, "params": ()}])
    for name in Settings.__dataclass_fields__.keys() - {"optimizer"} | {"loss"}:
        if name in group:
            raise ValueError(
                f"{name} holds for the whole optimizer: pass it to the constructor. A parameter "
                "group can set AdamW's options, momentum, damping and role."
            )


def check_switches(group: Mapping[str, Any]) -> None:
    """Raise if one of AdamW's switches asks for what cannot be done."""
    for name, cause in _REFUSED.items():
        if group.get(name):
            raise ValueError(f"{name}=True is not supported, as {cause}. Leave it out.")
    if not group.get("decoupled_weight_decay", True) and group["weight_decay"]:
        raise ValueError(
            "decoupled_weight_decay=False, which is Adam's, is not supported. Use AdamW's decay, "
            "or add the penalty to the loss."
        )
    if group.get("maximize") and group.get("settings", {}).get("adapts_damping"):
        raise ValueError('maximize=True cannot go with damping="auto". Negate the loss instead.')


def given_roles(groups: Sequence[Group]) -> dict[Tensor, Role]:
    """Return the role of each parameter whose group names one."""
    named = [group for group in groups if group.get("role") is not None]
    for group in named:
        check_choice("role", group["role"], *(role.value for role in Role))
    return {parameter: Role(group["role"]) for group in named for parameter in group["params"]}


def with_one_momentum(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Group:
    """The group with its defaults. `momentum` and `betas[0]` are one thing, and either sets it."""
    group = {**defaults, **given}
    check_group(group)
    if "betas" in given and given.get("momentum", given["betas"][0]) != given["betas"][0]:
        raise ValueError(
            f"momentum={given['momentum']} and betas={given['betas']} disagree. Give only one."
        )
    sync_momentum(group, None if "betas" in given else defaults["momentum"])
    return group


def sync_momentum(group: Group, before: float | None) -> None:
    """Whichever of `momentum` and `betas[0]` is no longer as `before` sets the other."""
    if "betas" in group:
        beta1, beta2 = group["betas"]
        if float(beta1) != before:
            group["momentum"] = float(beta1)
        elif group["momentum"] != before:
            group["betas"] = group["momentum"], beta2


def warn_if_built_by_trainer(lr: float) -> None:
    """For an optimizer that was given no `lr`, which Trainer passes only to those it knows."""
    frames = traceback.walk_stack(inspect.currentframe())
    if any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames):
        warnings.warn(
            f"Trainer does not pass its learning_rate to this optimizer, which will train at {lr}. "
            'Use optimizer_cls_and_kwargs=(KFAC, {"lr": args.learning_rate}).',
            RuntimeWarning,
            stacklevel=3,
        )


def _plain(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
