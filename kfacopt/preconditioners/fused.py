"""Compiles a bucket's step as one graph, whose passes over memory the compiler can fuse.

The step's own functions are traced once for each form of bucket, into a pure function of its
tensors. The rate and the other settings enter as a tensor too, so a schedule never recompiles.
"""

import copy
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from kfacopt import internals
from kfacopt.containers import tensors_in
from kfacopt.devices import from_host, working_dtype
from kfacopt.preconditioners.bucket import Bucket
from kfacopt.preconditioners.subgroup import Subgroup

_SETTINGS = "lr", "weight_decay", "damping"

_graphs: dict[Hashable, tuple[Callable[..., Any], Callable[..., Any]]] = {}
"""Each traced graph, with what runs it."""


def can_move(bucket: Bucket) -> bool:
    """Return whether one graph can take the bucket from its gradients to its new weights.

    Shards have to be sent, and 16-bit weights are rounded at random. A bucket that lacks some
    gradients would need a graph for each pattern of them.
    """
    parameters = [p for subgroup in bucket.subgroups for p in subgroup.parameters]
    is_plain = all(p.dtype == working_dtype(p) for p in parameters)
    is_local = bucket.is_held and not any(subgroup.is_sharded for subgroup in bucket.subgroups)
    is_whole = sum(len(subgroup.places) for subgroup in bucket.selected) == len(parameters)
    return is_plain and is_local and is_whole


def call(
    function: Callable[..., Any], bucket: Bucket, *tensors: Tensor, moves: bool = False
) -> Any:
    """Return `function(bucket, *tensors)`, by a compiled graph.

    Args:
        moves: Whether the function uses the parameters, their gradients and their momenta.
    """
    subgroups, like = bucket.selected if moves else [], bucket.members[0].parameter
    groups = [bucket.group, *(subgroup.group for subgroup in subgroups)]
    numbers = [bucket.beta, *(float(group[key]) for group in groups for key in _SETTINGS)]
    settings = from_host(numbers, like.device, working_dtype(like))
    lists = [[[p.detach() for p in x.parameters], x.gradients(), x.momenta()] for x in subgroups]
    inputs = settings, bucket.state, [] if moves else list(bucket.norms), lists, list(tensors)
    layouts = ((x.shape, x.stride(), x.dtype, x.device) for x in tensors_in(inputs))
    key = function, bucket.form, *layouts

    def pure(settings: Tensor, state: Any, norms: Any, lists: Any, tensors: Any) -> Any:
        return function(_stand_in(bucket, settings, state, norms, lists), *tensors)

    if key not in _graphs:
        traced = make_fx(pure, tracing_mode="fake")(*inputs)
        _graphs[key] = traced, torch.compile(traced.forward, fullgraph=True, dynamic=False)
    graph, compiled = _graphs[key]
    try:  # any call may be the one that compiles, as another optimizer can put that off
        return compiled(*inputs)
    except RuntimeError as error:
        if not internals.is_compilers_error(error):
            raise
        cause = str(error).strip().splitlines()[0]
        warnings.warn(f"fused=True steps eagerly, as compiling failed: {cause}", stacklevel=2)
    _graphs[key] = graph, graph
    return graph(*inputs)


def _stand_in(
    bucket: Bucket, settings: Tensor, state: Any, norms: Any, lists: Sequence[Any]
) -> Bucket:
    """Return a copy of the bucket that holds the traced tensors in place of its own."""
    traced = copy.copy(bucket)
    traced.beta, traced.norms, traced.is_fused = settings[0], norms, False
    traced.group, *groups = (
        dict(zip(_SETTINGS, row, strict=True)) for row in settings[1:].view(-1, len(_SETTINGS))
    )
    traced.hold(state)
    traced.selected = []
    for (weights, gradients, momenta), group in zip(lists, groups, strict=True):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        states, places = [{"momentum": x} for x in momenta], range(len(weights))
        traced.selected.append(Subgroup(weights, states, group, places, places, False, True))
    return traced
