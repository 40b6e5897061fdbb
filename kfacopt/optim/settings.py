"""The options that hold for a whole optimizer, their defaults and their valid values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kfacopt.arguments import check_choice, check_count, check_number

MAX_FACTOR_DIM = 1024
MAX_PATCHES = 1024


@dataclass(frozen=True)
class Settings:
    """The constructor's plain-valued options, as `CurvatureOptimizer` documents them."""

    optimizer: str
    curvature: str
    update: str
    sharing: str
    max_factor_dim: int
    max_patches: int | None
    factor_every: int | None
    eigen_every: int | None
    factor_decay: float
    kl_clip: float | None
    adapts_damping: bool

    def __post_init__(self) -> None:
        check_choice("curvature", self.curvature, "empirical", "sampled", "exact")
        check_choice("update", self.update, "normalized", "natural")
        check_choice("sharing", self.sharing, "expand", "reduce")
        check_count("max_factor_dim", self.max_factor_dim)
        for name in ("max_patches", "factor_every", "eigen_every"):
            check_count(name, getattr(self, name), optional=True)
        check_number("factor_decay", self.factor_decay, below=1)
        if self.kl_clip is not None:
            check_number("kl_clip", self.kl_clip, positive=True)
        natural_only = {"kl_clip": self.kl_clip is not None, 'damping="auto"': self.adapts_damping}
        for option, given in natural_only.items():
            if given and self.update != "natural":
                raise ValueError(f'{option} needs update="natural".')

    def decay(self, collections: int) -> float:
        """The weight left to an average of so many collections. The first ones count alike."""
        return min(self.factor_decay, collections / (collections + 1))


def check_group(group: Mapping[str, Any]) -> None:
    """Raise unless these are valid options of one parameter group."""
    lr = group["lr"]
    check_number("lr", lr.item() if isinstance(lr, Tensor) else lr)
    check_number("momentum", group["momentum"], below=1)
    check_number("weight_decay", group["weight_decay"])
    check_number("damping", group["damping"], positive=True, note=', or "auto" in the constructor')
    for name in Settings.__dataclass_fields__.keys() - {"optimizer"} | {"loss"}:
        if name in group:
            raise ValueError(
                f"{name} holds for the whole optimizer: pass it to the constructor. A parameter "
                "group can set lr, momentum, weight_decay and damping."
            )
