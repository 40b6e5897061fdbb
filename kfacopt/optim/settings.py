"""The options that hold for a whole optimizer, and their valid values."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from torch import Tensor

from kfacopt.arguments import check_choice, check_count, check_number
from kfacopt.estimation.block import CurvatureBlock
from kfacopt.estimation.roots import RootBlock
from kfacopt.optim.defaults import MAX_PATCHES, Defaults, defaults_for
from kfacopt.preconditioners.natural import Natural
from kfacopt.preconditioners.normalized import Normalized
from kfacopt.preconditioners.orthogonal import Orthogonal
from kfacopt.preconditioners.rule import UpdateRule

UPDATES = "orthogonal", "normalized", "natural"


@dataclass(frozen=True)
class Settings:
    """The constructor's plain-valued options, as `CurvatureOptimizer` documents them."""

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
    def of(cls, arguments: Mapping[str, Any]) -> "Settings":
        """From the constructor's arguments, with the update's defaults for those not given."""
        given, update = dict(arguments), arguments["update"]
        defaults = defaults_for(given["optimizer"], update, given["curvature"])
        for name in "max_factor_dim", "factor_decay":
            given[name] = getattr(defaults, name) if given[name] is None else given[name]
        if given["max_patches"] == "auto":
            is_exact = update == "natural" or given["sharing"] == "reduce"
            is_exact |= (given["optimizer"], update) == ("DiagGGN", "normalized")
            given["max_patches"] = None if is_exact else MAX_PATCHES
        return cls(**{name: given[name] for name in cls.__dataclass_fields__})

    def __post_init__(self) -> None:
        check_choice("curvature", self.curvature, "empirical", "sampled", "exact")
        check_choice("update", self.update, *UPDATES)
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
            if given and self.update != "natural":
                raise ValueError(f'{option} needs update="natural".')

    @cached_property
    def defaults(self) -> Defaults:
        return defaults_for(self.optimizer, self.update, self.curvature)

    def rule(self, kind: type[CurvatureBlock]) -> UpdateRule:
        width, exponent = self.max_factor_dim, self.defaults.exponent
        return {
            "orthogonal": Orthogonal(kind if kind.has_scales else RootBlock, width, exponent),
            "normalized": Normalized(kind, width, exponent),
            "natural": Natural(kind, width, self.kl_clip),
        }[self.update]

    def weight(self, collections: Tensor) -> Tensor:
        """That of new sums in an average of so many collections. The first ones count alike."""
        return (collections + 1).reciprocal_().clamp_min_(1 - self.factor_decay)


settings_of = lru_cache(typed=True)(Settings)
"""From a group's `settings`, without checking them again at every step."""
