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
    for delay in range(min(TURNS, step - _TURNS_FROM)):
        if round_starts(settings, step - 1 - delay):
            return [p for p in preconditioners if turn(p) == delay]
    return []


def round_starts(settings: Settings, step: int) -> bool:
    """Whether a round of decompositions is due. The natural update's all happen at once."""
    every = settings.eigen_every or _interval(EIGEN_EVERY, within=step // 2)
    if settings.factor_every and not settings.eigen_every:
        # The nearest multiple, so that fresh statistics do not lie unused.
        every = settings.factor_every * max(1, round(every / settings.factor_every))
    return step % every == 0


def turn(preconditioner: Preconditioner) -> int:
    """Parts the widening layers from the narrowing ones, and neighbouring octaves of size.

    Equal shapes stay together, to be batched or divided among ranks. Nothing but the shape counts,
    so neither another rank nor a resumed run can disagree.
    """
    outputs, inputs = preconditioner.outputs, preconditioner.inputs
    return 2 * (outputs > inputs) + max(outputs, inputs).bit_length() % 2


def _interval(settled: int, within: int) -> int:
    """A default interval starts at 1, and doubles while it stays `within` so many steps."""
    return min(settled, 1 << max(0, within.bit_length() - 1))
