"""What the main update spends on each matrix, and the size of its step.

A batch of R rows takes the model `6 R` operations for each weight. Roots in blocks of width w take
`4 w`, and orthogonalising h rows together between `4 h` and `22 h`. So both have to be small beside
R. R is summed over ranks and micro-batches, and is kept in the state, so neither the layout nor a
resume changes a choice.
"""

import math
from typing import NamedTuple

from kfacopt.estimation.factor import choose_structures
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.matrix import TrainedMatrix, Visibility

SMALL_MODEL = 2**20
"""Matrices with no more weights than this in all, vocabularies aside, are always cheap enough."""

ROWS_PER_WIDTH = 8
ROWS_PER_HEIGHT = 16
LEAST_HEIGHT = 8

STEP_RMS = {Role.HIDDEN: 0.7, Role.HEAD: 0.7, Role.EMBEDDING: 2.8}
"""The root mean square of a step, in units of `lr`, set so that AdamW's `lr` suits."""

LEAST_STEP_RMS = 0.3
"""The size for a hidden matrix with few rows, and for an adapter, whose two halves both move."""

BASE_RANK, MOST_GAIN = 32, 2.0
"""A step of this rank has its role's size, and one of a higher rank up to so many times that."""

NARROW = 64
"""A matrix up to this width keeps its role's size in the smallest batch."""


class Treatment(NamedTuple):
    """How one matrix steps. Matrices share a bucket only if theirs are equal."""

    role: Role = Role.HIDDEN
    is_measured: bool = True
    """Whether its statistics are taken."""
    whitens: bool = True
    """Whether its step uses them."""
    exponents: tuple[float, float] = 0.0, 0.0
    """The powers of BB and of AA that it is divided by."""
    height: int | None = None
    """How many of its rows are orthogonalised together. None is all."""
    is_row_wise: bool = False
    """Whether it is a table that `tables.py` steps."""
    is_flipped: bool = False
    """Whether its rows stand for its inputs, as a bare parameter's may."""
    step_rms: float = 1.0
    warms_momentum: bool = False
    """Whether its momentum starts low. That helps a matrix without curvature, but not a kernel."""
    reason: str = ""
    """The note that `summary()` shows if the treatment is not the usual one."""


def choose_treatment(matrix: TrainedMatrix) -> Treatment:
    """Return what suits the matrix's role and shape, and the rows that its batches have had."""
    state, layer = matrix.state, matrix.layer
    # A power of two, so that batches of unequal sizes seldom change the choice.
    rows = 2 ** round(math.log2(state["rows"])) if state["rows"] else 0
    is_hidden, treatment = matrix.role is Role.HIDDEN, Treatment(matrix.role)
    is_table = matrix.is_optional and isinstance(layer, Embedding) and not is_hidden
    if is_unseen := matrix.visibility >= Visibility.OPAQUE and not rows:
        treatment = treatment._replace(is_measured=bool(matrix.watched_layers()))
    elif not matrix.keeps_curvature:
        treatment = treatment._replace(is_measured=False, reason="half of a low-rank adapter")
    elif is_table and 0 < 2 * rows < layer.shape[2]:
        reason = f"about {rows:,} look-ups a step leave most of its rows unseen"
        treatment = treatment._replace(is_measured=False, reason=reason)
    elif matrix.is_optional and is_hidden:
        treatment = _within_cost(treatment, layer, rows)
    whitens = treatment.is_measured and (state["ready"] or not (matrix.is_optional or is_unseen))
    return treatment._replace(
        whitens=whitens,
        is_row_wise=is_table and not whitens,
        is_flipped=state["is_flipped"],
        step_rms=_step_rms(matrix, rows),
        warms_momentum=is_hidden and not (treatment.is_measured or layer.sliding),
    )


def _step_rms(matrix: TrainedMatrix, rows: int) -> float:
    """Return the size of the matrix's step. It depends on no choice that is made for its cost.

    AdamW's step is nearly of rank 1, so its `lr` falls as a model widens. A step that is spread
    over r directions has as large a spectral norm with `√r` times the entries' size. Only those
    directions count that the batch has rows enough to tell from noise.
    """
    size = STEP_RMS[matrix.role]
    if matrix.is_adapter:
        return LEAST_STEP_RMS
    if matrix.role is Role.HEAD or matrix.layer.sliding:
        return size
    width = min(matrix.layer.shape[1:])
    gain = min(math.sqrt(min(width, rows / ROWS_PER_WIDTH) / BASE_RANK), MOST_GAIN)
    if matrix.role is Role.EMBEDDING:
        return size * max(gain, 1)
    # In a small batch, most of the directions that `polar` raises in a wide matrix are noise.
    least = max(size * math.sqrt(min(1, NARROW / width)), LEAST_STEP_RMS)
    return max(size * gain, least)


def _within_cost(treatment: Treatment, layer: Layer, rows: int) -> Treatment:
    _, outputs, inputs = layer.shape
    width = max(math.ceil(x.size / x.blocks) for x in choose_structures(layer, None).values())
    pays = rows >= ROWS_PER_WIDTH * (width - 1)  # a bias's column may have widened a block
    height = max(LEAST_HEIGHT, rows // ROWS_PER_HEIGHT)
    is_whole = height >= min(outputs, inputs - 1)
    notes = ["too few to pay for curvature"] * (not pays)
    notes += [f"orthogonalised {height} rows at a time"] * (not is_whole)
    return treatment._replace(
        is_measured=pays,
        height=None if is_whole else height,
        reason=f"batches of about {rows:,} rows: {'; '.join(notes)}" if notes else "",
    )
