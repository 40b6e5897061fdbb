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
from kfacopt.layers.roles import Role

SMALL_MODEL = 2**20
"""Hidden matrices with no more weights than this in all are cheap enough, whatever the batch."""

ROWS_PER_WIDTH = 8
ROWS_PER_HEIGHT = 16
LEAST_HEIGHT = 8

STEP_RMS = {
    Role.HIDDEN: 0.7,
    Role.HEAD: 0.7,
    Role.EMBEDDING: 2.8,  # a norm follows it, so it can grow without harm
    Role.TABLE: 0.4,
    Role.ADAPTER: 0.35,  # both matrices move the product, so they share a step
}
"""The root mean square of a whitened step, in units of `lr`, set so that AdamW's `lr` suits."""

UNWHITENED_STEP_RMS = 0.3
"""More of such a step lies along the stiff directions, so it has to be shorter."""

UNWHITENED_KERNEL_STEP_RMS = 0.55
"""A convolution's does better when longer, from scratch and in fine-tuning."""

SPARSE_HEAD_STEP_RMS = 1.5
"""For a head whose batches have fewer rows than it has inputs."""

_REASONS = {
    Role.HEAD: "the head",
    Role.TABLE: "a table in a model with no layer norm",
    Role.ADAPTER: "half of a low-rank adapter",
}


class Effort(NamedTuple):
    """How the orthogonal update treats one matrix."""

    earns_curvature: bool = True
    """Whether its statistics are taken."""
    whitens: bool = True
    """Whether its step uses them."""
    height: int | None = None
    """How many of its rows are orthogonalised together. None is all."""
    step_rms: float = 1.0
    warms_momentum: bool = False
    """Whether its momentum starts low. That helps a matrix without curvature, but not a kernel."""
    reason: str = ""
    """For people, where any of that is not the usual."""


def choose_effort(block: CurvatureBlock) -> Effort:
    """From the block's role and shape, and the rows that its batches have had."""
    effort = Effort(step_rms=STEP_RMS[block.role], reason=_REASONS.get(block.role, ""))
    # A power of two, so that batches of unequal sizes seldom change the choice.
    rows = 2 ** round(math.log2(block.state["rows"])) if block.state["rows"] else 0
    if is_unseen := block.visibility >= Visibility.OPAQUE and not rows:
        effort = effort._replace(earns_curvature=block.is_watched)
    elif block.role is Role.HEAD and rows < block.inputs - 1:
        # Most of such a step is noise, so it takes a longer one to learn as much.
        effort = effort._replace(step_rms=SPARSE_HEAD_STEP_RMS)
    elif block.optional and block.role is Role.EMBEDDING and 0 < 2 * rows < block.inputs:
        reason = f"about {rows:,} look-ups a step leave most of its rows unseen"
        effort = effort._replace(earns_curvature=False, reason=reason)
    elif block.optional and block.role is Role.HIDDEN:
        effort = _limit_cost(effort, block, rows)
    earns = block.takes_statistics and effort.earns_curvature
    whitens = earns and (block.state["ready"] or not (block.optional or is_unseen))
    is_kernel = block.layer.sliding and block.role is Role.HIDDEN
    unwhitened = UNWHITENED_KERNEL_STEP_RMS if is_kernel else UNWHITENED_STEP_RMS
    size = effort.step_rms if whitens else unwhitened
    warms = not (earns or is_kernel)
    return effort._replace(
        earns_curvature=earns, whitens=whitens, step_rms=size, warms_momentum=warms
    )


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
