"""Which steps collect statistics, and which decompose the factors of which blocks."""

from kfacopt.estimation.block import CurvatureBlock
from kfacopt.optim.settings import Settings

SPREAD = 4
"""The default decompositions follow a collection over so many steps, so that none is very slow."""

_SPREAD_FROM = 32
"""Before this step, the curvature changes too fast to wait."""


def collects(settings: Settings, step: int) -> bool:
    settled, ramp = settings.defaults.factor_every, settings.defaults.ramps[0]
    return step % (settings.factor_every or _interval(settled, within=step // ramp)) == 0


def decomposes(settings: Settings, step: int, block: CurvatureBlock) -> bool:
    """Whether the block's factors are decomposed at this step, if they have changed."""
    if settings.eigen_every or block.true_scale or step < _SPREAD_FROM:
        return round_starts(settings, step)
    start = step - 1 - decomposition_delay(block)
    return start >= _SPREAD_FROM and round_starts(settings, start)


def may_decompose(settings: Settings, step: int) -> bool:
    """False only if `decomposes` is false for every block."""
    return any(round_starts(settings, start) for start in range(max(0, step - SPREAD), step + 1))


def round_starts(settings: Settings, step: int) -> bool:
    """Whether a round of decompositions is due. At true scale they all happen at once."""
    settled, ramp = settings.defaults.eigen_every, settings.defaults.ramps[1]
    every = settings.eigen_every or _interval(settled, within=step // ramp)
    if settings.factor_every and not settings.eigen_every:
        # The nearest multiple, so that fresh statistics do not lie unused.
        every = settings.factor_every * max(1, round(every / settings.factor_every))
    return step % every == 0


def decomposition_delay(block: CurvatureBlock) -> int:
    """How many steps, 0 to 3, this block waits for its decomposition.

    Equal shapes wait alike, to be batched or divided among ranks. Nothing but the shape counts, so
    neither another rank nor a resumed run can disagree.
    """
    return 2 * (block.outputs > block.inputs) + max(block.outputs, block.inputs).bit_length() % 2


def _interval(settled: int, within: int) -> int:
    """A default interval starts at 1, and doubles while it stays `within` so many steps."""
    return min(settled, 1 << max(0, within.bit_length() - 1))
