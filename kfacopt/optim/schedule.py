"""Which steps collect statistics, and which decompose the factors of which blocks."""

from collections.abc import Sequence

from kfacopt.optim.settings import Settings
from kfacopt.preconditioners.base import Preconditioner

EIGEN_EVERY = 38

TURNS = 4
"""The default decompositions follow a collection over so many steps, so that none is very slow."""

_TURNS_FROM = 32
"""Before this step, the curvature changes too fast to wait for a turn."""


def collects(settings: Settings, step: int, default_interval: int) -> bool:
    return step % (settings.factor_every or _interval(default_interval, within=step // 4)) == 0


def decomposing(
    settings: Settings, step: int, preconditioners: Sequence[Preconditioner]
) -> list[Preconditioner]:
    """The blocks whose factors are decomposed at this step, if they have changed."""
    if settings.eigen_every or settings.natural or step < _TURNS_FROM:
        return list(preconditioners) if round_starts(settings, step) else []
    for turn in range(min(TURNS, step - _TURNS_FROM)):
        if round_starts(settings, step - 1 - turn):
            return in_turns(preconditioners)[turn]
    return []


def round_starts(settings: Settings, step: int) -> bool:
    """Whether a round of decompositions is due. The natural update's all happen at once."""
    return step % (settings.eigen_every or _interval(EIGEN_EVERY, within=step // 2)) == 0


def in_turns(preconditioners: Sequence[Preconditioner]) -> list[list[Preconditioner]]:
    """Blocks of one shape share a turn, so that they can be batched, or divided among ranks."""
    turns: list[list[Preconditioner]] = [[] for _ in range(TURNS)]
    places: dict[tuple[int, int, int], int] = {}
    for preconditioner in preconditioners:
        place = places.setdefault(preconditioner.block.layer.shape, len(places))
        turns[place % TURNS].append(preconditioner)
    return turns


def _interval(settled: int, within: int) -> int:
    """A default interval starts at 1, and doubles while it stays `within` so many steps."""
    return min(settled, 1 << max(0, within.bit_length() - 1))
