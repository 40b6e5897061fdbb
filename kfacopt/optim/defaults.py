"""What each optimizer uses, under each update, for the arguments that are not given."""

from typing import NamedTuple

MAX_FACTOR_DIM = 1024
MAX_PATCHES = 1024


class Defaults(NamedTuple):
    damping: float
    exponent: float = 0.75
    """The power of the curvature that a normalized step divides by."""
    max_factor_dim: int | None = MAX_FACTOR_DIM
    factor_decay: float = 0.8
    factor_every: int = 19
    """A prime, so that a layer used on every second or third step is not always missed."""
    eigen_every: int = 38
    ramps: tuple[int, int] = 4, 2
    """Until they have settled, those two intervals stay within the steps taken over these."""


ORTHOGONAL = Defaults(
    damping=0.03,
    max_factor_dim=None,
    factor_decay=0.65,
    factor_every=37,
    eigen_every=37,
    ramps=(1, 1),
)
_NORMALIZED_DAMPING = {"KFAC": 0.03, "EKFAC": 0.01, "DiagGGN": 1e-4}


def defaults_for(optimizer: str, update: str, curvature: str) -> Defaults:
    is_diagonal, is_empirical = optimizer == "DiagGGN", curvature == "empirical"
    if update == "orthogonal":
        found = ORTHOGONAL._replace(damping=1e-3) if is_diagonal else ORTHOGONAL
    else:
        damping = 1e-3 if update == "natural" else _NORMALIZED_DAMPING[optimizer]
        found = Defaults(damping=min(damping, 1e-3) if is_empirical else damping)
        if is_diagonal:  # which goes out of date much sooner than a basis does
            found = found._replace(factor_every=5, factor_decay=0.6)
    # The empirical Fisher can be far from the curvature. A higher power of it is unstable.
    return found._replace(exponent=0.5) if is_empirical else found
