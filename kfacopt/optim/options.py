"""An optimizer's options: those that hold for all of it, and those of each parameter group."""

import inspect
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from kfacopt.layers.roles import Role
from kfacopt.messages import check_choice, check_count, check_number
from kfacopt.preconditioners.natural import Natural
from kfacopt.preconditioners.orthogonal import Normalized, Orthogonal
from kfacopt.preconditioners.rule import UpdateRule

RULES: dict[str, type[UpdateRule]] = {
    "orthogonal": Orthogonal,
    "normalized": Normalized,
    "natural": Natural,
}
"""Each value of `update=`, with its rule."""

MAX_FACTOR_DIM = 1024
MAX_PATCHES = 1024


class Defaults(NamedTuple):
    """What an update uses for the arguments that are not given."""

    damping: float = 0.03
    max_factor_dim: int | None = None
    factor_decay: float = 0.65
    factor_every: int = 37
    """It is a prime, so that a layer used on every second or third step is not always missed."""
    eigen_every: int = 37
    ramps: tuple[int, int] = 1, 1
    """Until it has settled, each of the two intervals is at most the step count over its ramp."""


def defaults_for(optimizer: str, update: str, curvature: str) -> Defaults:
    check_choice("update", update, *RULES)
    if issubclass(RULES[update], Natural):
        # A diagonal goes out of date much sooner than a basis does.
        decay, every = (0.6, 5) if optimizer == "DiagGGN" else (0.8, 19)
        return Defaults(1e-3, MAX_FACTOR_DIM, decay, every, eigen_every=38, ramps=(4, 2))
    defaults = Defaults(max_factor_dim=MAX_FACTOR_DIM if update == "normalized" else None)
    # Without `polar`, nothing else makes up for the empirical Fisher's weaker power.
    needs_less = optimizer == "DiagGGN" or (update, curvature) == ("normalized", "empirical")
    return defaults._replace(damping=1e-3) if needs_less else defaults


@dataclass(frozen=True)
class Settings:
    """These are the constructor's plain-valued options, as `CurvatureOptimizer` documents them."""

    optimizer: str
    curvature: str
    update: str
    sharing: str
    max_factor_dim: int | None
    max_patches: int | None
    factor_every: int | None
    eigen_every: int | None
    factor_decay: float
    kl_clip: float | None
    adapts_damping: bool

    @classmethod
    def with_defaults(cls, **given: Any) -> "Settings":
        defaults = defaults_for(given["optimizer"], given["update"], given["curvature"])
        for name in "max_factor_dim", "factor_decay":
            given[name] = getattr(defaults, name) if given[name] is None else given[name]
        if given["max_patches"] == "auto":
            is_exact = issubclass(RULES[given["update"]], Natural) or given["sharing"] == "reduce"
            given["max_patches"] = None if is_exact else MAX_PATCHES
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("curvature", self.curvature, "empirical", "sampled", "exact")
        check_choice("update", self.update, *RULES)
        check_choice("sharing", self.sharing, "expand", "reduce")
        for name in ("max_factor_dim", "max_patches", "factor_every", "eigen_every"):
            check_count(name, getattr(self, name), optional=True)
        check_number("factor_decay", self.factor_decay, below=1)
        if not isinstance(self.adapts_damping, bool):
            raise ValueError(f"adapts_damping must be a bool, not {self.adapts_damping!r}.")
        if self.kl_clip is not None:
            check_number("kl_clip", self.kl_clip, positive=True)
        natural_only = {"kl_clip": self.kl_clip is not None, 'damping="auto"': self.adapts_damping}
        for option, given in natural_only.items():
            if given and not self.is_natural:
                raise ValueError(f'{option} needs update="natural".')

    @cached_property
    def defaults(self) -> Defaults:
        return defaults_for(self.optimizer, self.update, self.curvature)

    @cached_property
    def rule(self) -> UpdateRule:
        return RULES[self.update](self.optimizer, self.max_factor_dim, self.sends, self.kl_clip)

    @property
    def is_natural(self) -> bool:
        """Whether the update needs the curvature of the very loss in `.grad`, at its true scale.

        The others do as well with TF32's products and a sample of a large batch's rows. They also
        cover the matrices that only their operations show, or that no logits lead to.
        """
        return issubclass(RULES[self.update], Natural)

    @property
    def is_exact(self) -> bool:
        """Whether no other curvature may stand in for the one that was asked for."""
        return self.is_natural or self.curvature == "exact"

    @property
    def sends(self) -> bool:
        """Whether the curvature takes backward passes of our own."""
        return self.curvature != "empirical"

    @property
    def joins_calls(self) -> bool:
        """Whether the curvature needs all of a sample's uses of a weight together."""
        return self.optimizer != "KFAC" or self.sharing == "reduce"

    def collects(self, step: int) -> bool:
        settled, ramp = self.defaults.factor_every, self.defaults.ramps[0]
        return step % (self.factor_every or _interval(settled, within=step // ramp)) == 0

    def decomposes(self, step: int) -> bool:
        settled, ramp = self.defaults.eigen_every, self.defaults.ramps[1]
        every = self.eigen_every or _interval(settled, within=step // ramp)
        if self.factor_every and not self.eigen_every:
            # The nearest multiple, so that fresh statistics do not lie unused.
            every = self.factor_every * max(1, round(every / self.factor_every))
        return step % every == 0

    def weight(self, collections: int) -> float:
        """Return the new sums' weight in the running average, which starts as a plain mean."""
        return max(1 / (collections + 1), 1 - self.factor_decay)


settings_of = lru_cache(typed=True)(Settings)
"""This caches the `Settings` of a group's dict, so that they are not checked at every step."""


def _interval(settled: int, within: int) -> int:
    """Return the largest power of two up to `within`, but at least 1 and at most `settled`."""
    return min(settled, 1 << max(0, within.bit_length() - 1))


Group = dict[str, Any]

SHARED = "format_version", "settings", "seed", "step"
"""The keys whose values are the same in all groups."""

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
    """Return the checked group with its defaults. `momentum` and `betas[0]` set each other."""
    group = {**defaults, **given}
    check_group(group)
    if "betas" in given and given.get("momentum", given["betas"][0]) != given["betas"][0]:
        raise ValueError(
            f"momentum={given['momentum']} and betas={given['betas']} disagree. Give only one."
        )
    sync_momentum(group, None if "betas" in given else defaults["momentum"])
    return group


def sync_momentum(group: Group, before: float | None) -> None:
    """Copy whichever of `momentum` and `betas[0]` has changed from `before` to the other."""
    if "betas" in group:
        beta1, beta2 = group["betas"]
        if float(beta1) != before:
            group["momentum"] = float(beta1)
        elif group["momentum"] != before:
            group["betas"] = group["momentum"], beta2


def caller_named(method: str, package: str = "") -> Any:
    """Return the nearest object up the stack that runs this method of that package, or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == method and frame.f_globals.get("__name__", "").startswith(
            package
        ):
            return frame.f_locals.get("self")
    return None


def _plain(value: object) -> object:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
