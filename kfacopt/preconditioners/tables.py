"""A step for an embedding that has no curvature, from one running mean for each of its rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket, Exchange, gradients
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.policy import STEP_RMS

MEMORY = 100
"""The number of steps that the running mean averages over."""


def new_state(rows: int) -> State:
    """Return a table's `extras`."""
    return {"row_squares": (rows,), "row_steps": 0}


def step(buckets: Sequence[Bucket], exchange: Exchange) -> None:
    """Subtract `lr · g / (v · mean v)^¼` from each row, for its gradient g.

    v is the running mean of g's mean square. RMSprop would divide by `√v`. Half-way between that
    and one divisor for all, rare rows overfit less. There is no momentum, which would only spread a
    rare row's one gradient over later steps. No row moves further than RMSprop's could.
    """
    sharded = [bucket for bucket in buckets if bucket.subgroups[0].is_sharded]
    for bucket in buckets:
        for subgroup in bucket.selected:
            for state in subgroup.states:
                state["row_steps"] += 1
            # In place where it can be, as a table is large and its step is little work.
            if bucket.is_held and bucket not in sharded:
                grads = subgroup.gradients()
                scales = list(map(_scales, grads, subgroup.states))
                subgroup.descend(grads, _size(bucket), scales)
    for bucket, subgroup, steps in exchange.steps(sharded, gradients, _scaled):
        subgroup.descend(steps, _size(bucket))


def _size(bucket: Bucket) -> float:
    """Return the step's size relative to a head's, which is about RMSprop's."""
    return bucket.treatment.step_rms / STEP_RMS[Role.HEAD]


def _scaled(bucket: Bucket, grads: Tensor) -> Tensor:
    steps = grads.clone()
    for subgroup in bucket.selected:
        for place, state in zip(subgroup.places, subgroup.states, strict=True):
            steps[place].T.mul_(_scales(grads[place].T, state))
    return steps


def _scales(gradient: Tensor, state: State) -> Tensor:
    squares, features = state["row_squares"], gradient.shape[1]
    # A product with a vector is quicker than a sum along so short an axis.
    new = gradient.square().mv(gradient.new_full((features,), 1 / features))
    roots = squares.lerp_(new, 1 / min(state["row_steps"], MEMORY)).sqrt()
    divisors = torch.maximum(roots.mul_(squares.mean().sqrt_()), new.div_(MEMORY))
    return divisors.rsqrt_().nan_to_num_(nan=math.nan, posinf=0).unsqueeze(1).expand_as(gradient)
