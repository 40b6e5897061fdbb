"""A step for an embedding that has no curvature, from one running mean for each of its rows."""

import math

import torch
from torch import Tensor

from kfacopt.curvature.block import State
from kfacopt.distributed.sharding import gather_full, local_shard
from kfacopt.preconditioners.bucket import Column

MEMORY = 100
"""That of the running mean, in steps."""


def new_state(rows: int) -> State:
    """As a block's `extras`."""
    return {"row_squares": (rows,), "row_steps": 0}


def step(column: Column) -> None:
    """Subtract `lr · g / (v · mean v)^¼` from each row, for its gradient g.

    v is the running mean of g's mean square. RMSprop would divide by `√v`. Half-way between that
    and one divisor for all, rare rows overfit less. There is no momentum, which would only spread a
    rare row's one gradient over later steps. No row moves further than RMSprop's could.
    """
    gradients = column.gradients()
    scales = map(_scales, map(gather_full, gradients), column.states)
    column.descend(gradients, scales=list(map(local_shard, scales, column.parameters)))


def _scales(gradient: Tensor, state: State) -> Tensor:
    squares, features = state["row_squares"], gradient.shape[1]
    state["row_steps"] += 1
    # A product with a vector is quicker than a sum along so short an axis.
    new = gradient.square().mv(gradient.new_full((features,), 1 / features))
    roots = squares.lerp_(new, 1 / min(state["row_steps"], MEMORY)).sqrt()
    divisors = torch.maximum(roots.mul_(squares.mean().sqrt_()), new.div_(MEMORY))
    return divisors.rsqrt_().nan_to_num_(nan=math.nan, posinf=0).unsqueeze(1).expand_as(gradient)
