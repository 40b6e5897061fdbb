"""What the orthogonal update spends on each matrix, and the size of its step.

A batch of R rows takes the model `6 R` operations for each weight. Roots in blocks of width w take
`4 w`, and orthogonalising h rows together between `4 h` and `22 h`. So both have to be small beside
R. R is summed over ranks and micro-batches, and is kept in the state, so neither the layout nor a
resume changes a choice.
"""

import math
from typing import NamedTuple

from kfacopt.estimation.block import CurvatureBlock, Visibility
from kfacopt.estimation.structure import choose_structures
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role

SMALL_MODEL = 2**20
"""Matrices with no more weights than this in all, vocabularies aside, are always cheap enough."""

ROWS_PER_WIDTH = 8
ROWS_PER_HEIGHT = 16
LEAST_HEIGHT = 8

STEP_RMS = {Role.HIDDEN: 0.7, Role.HEAD: 0.7, Role.EMBEDDING: 2.8}
"""The root mean square of a step, in units of `lr`, set so that AdamW's `lr` suits."""

LEAST_STEP_RMS = 0.3
"""Of a hidden matrix with few rows, and of an adapter's, whose two matrices move one product."""

LEAST_ROWS = 512
"""A batch counts as this many, so that a narrow matrix keeps its size."""


class Effort(NamedTuple):
    """How the orthogonal update treats one matrix."""

    role: Role = Role.HIDDEN
    earns_curvature: bool = True
    """Whether its statistics are taken."""
    whitens: bool = True
    """Whether its step uses them."""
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
    """For people, where any of that is not the usual."""


def choose_effort(block: CurvatureBlock) -> Effort:
    """Return what suits the block's role and shape, and the rows that its batches have had."""
    # A power of two, so that batches of unequal sizes seldom change the choice.
    rows = 2 ** round(math.log2(block.state["rows"])) if block.state["rows"] else 0
    is_hidden, effort = block.role is Role.HIDDEN, Effort(block.role)
    is_table = block.optional and isinstance(block.layer, Embedding) and not is_hidden
    if is_unseen := block.visibility >= Visibility.OPAQUE and not rows:
        effort = effort._replace(earns_curvature=block.is_watched)
    elif not block.takes_statistics:
        effort = effort._replace(earns_curvature=False, reason="half of a low-rank adapter")
    elif is_table and 0 < 2 * rows < block.inputs:
        reason = f"about {rows:,} look-ups a step leave most of its rows unseen"
        effort = effort._replace(earns_curvature=False, reason=reason)
    elif block.optional and is_hidden:
        effort = _limit_cost(effort, block, rows)
    earns = effort.earns_curvature
    whitens = earns and (block.state["ready"] or not (block.optional or is_unseen))
    return effort._replace(
        whitens=whitens,
        is_row_wise=is_table and not whitens,
        is_flipped=block.state["is_flipped"],
        step_rms=_step_rms(block, rows),
        warms_momentum=is_hidden and not (earns or block.layer.sliding),
    )


def _step_rms(block: CurvatureBlock, rows: int) -> float:
    """Return the size of the block's step. It depends on no choice that is made for its cost."""
    size = STEP_RMS[block.role]
    if block.state["is_adapter"]:
        return LEAST_STEP_RMS
    if block.role is not Role.HIDDEN or block.layer.sliding:
        return size
    # With few rows for its width, most of the directions that `polar` raises are noise.
    enough = ROWS_PER_WIDTH * min(block.outputs, block.inputs)
    return max(size * math.sqrt(min(1, max(rows, LEAST_ROWS) / enough)), LEAST_STEP_RMS)


def _limit_cost(effort: Effort, block: CurvatureBlock, rows: int) -> Effort:
    width = max(math.ceil(x.size / x.blocks) for x in choose_structures(block.layer, None).values())
    earns = rows >= ROWS_PER_WIDTH * (width - 1)  # a bias's column may have widened a block
    height = max(LEAST_HEIGHT, rows // ROWS_PER_HEIGHT)
    is_whole = height >= min(block.outputs, block.inputs - 1)
    notes = ["too few to pay for curvature"] * (not earns)
    notes += [f"orthogonalised {height} rows at a time"] * (not is_whole)
    return effort._replace(
        earns_curvature=earns,
        height=None if is_whole else height,
        reason=f"batches of about {rows:,} rows: {'; '.join(notes)}" if notes else "",
    )
