"""Finds the rows of a layer that are padding, which must not shape AA.

A row is padding if its position, or its whole sample, is ignored, and no gradient reached it by way
of another position. So a wrong match of rows to positions drops nothing that counts.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from kfacopt.devices import traits
from kfacopt.layers.call import Call, Chunk
from kfacopt.layers.rows import Patches, dense


def ignored_positions(last: Call, output_shape: Sequence[int]) -> Tensor | None:
    """`[N, T]`: which positions an unknown loss ignores, from the last call before the output.

    Its zero gradients show that only if its rows are the output's positions. Those of a sample
    without positions may be a hinge's, and those of a whole batch a zero weight's.
    """
    rows, entries = last.samples * last.positions, math.prod(output_shape)
    if last.positions == 1 or all(rows * width != entries for width in (1, *output_shape[1:])):
        return None
    unreached = _unreached(last)
    return unreached & ~unreached.all()


def _unreached(call: Call) -> Tensor:
    """`[N, T]`: which rows got no gradient."""
    rows = call.backprops
    if isinstance(rows, Patches):
        return ~rows.source.flatten(1).any(1, keepdim=True).expand(-1, call.positions)
    return ~dense(rows).any(dim=(1, 3))


def padding_of(call: Call, *ignored: Tensor | None) -> Tensor | None:
    """`[N, T]`, for `Call.padding`. Each of `ignored` is true at some of the batch's positions."""
    found = None
    for mask in ignored:
        if mask is not None and call.group is not None:  # any routed row may be any position
            mask = mask.any().expand(call.samples, 1)
        if mask is None or not (call.samples and mask.numel()) or mask.numel() % call.samples:
            continue
        if not (traits(mask.device).queues or mask.any()):
            continue
        if call.layer.sample_axis and mask.shape == (call.positions, call.samples):
            mask = mask.T
        mask = mask.to(call.grad.device).reshape(call.samples, -1)
        mask = mask if mask.shape[1] == call.positions else mask.all(1, keepdim=True)
        found = mask if found is None else found | mask
    return None if found is None else found & _unreached(call)


def counted_rows(chunk: Chunk) -> Tensor | None:
    """`[n, 1, t]`, zero for padding and otherwise one. None is all ones."""
    if (padding := chunk.call.padding) is None:
        return None
    return 1 - dense(chunk.select(padding[:, None, :, None])).squeeze(3)
