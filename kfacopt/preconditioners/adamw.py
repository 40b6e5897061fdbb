"""The direction for a parameter that has no curvature."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.preconditioners.base import State

BETA2 = 0.999
# Adam's usual 1e-8 would make the step depend on the loss's scale. This is just large enough to
# take over where a squared gradient underflows in float32.
EPSILON = 1e-16


def allocate(state: State) -> None:
    if "second_moment" not in state:
        state["momentum"].zero_()
        state.update(second_moment=torch.zeros_like(state["momentum"]), adam_steps=0)


def release(state: State) -> None:
    """Hand the parameter over to a curvature block, whose momentum starts from rest."""
    if "second_moment" in state:
        state["momentum"].zero_()
        state["adam_steps"] = 0
        del state["second_moment"]


def directions(
    states: Sequence[State], grads: Sequence[Tensor], beta1: float, beta2: float
) -> list[Tensor]:
    """Update Adam's moments and return `m̂ / √v̂`, for parameters of one dtype and step count."""
    for state in states:
        allocate(state)
        state["adam_steps"] += 1
    steps, is_complex = states[0]["adam_steps"], grads[0].is_complex()
    lists = [s["momentum"] for s in states], [s["second_moment"] for s in states], grads
    first, second, g = ([torch.view_as_real(x) if is_complex else x for x in xs] for xs in lists)
    torch._foreach_lerp_(first, g, 1 - beta1)
    torch._foreach_mul_(second, beta2)
    torch._foreach_addcmul_(second, g, g, value=1 - beta2)
    roots = torch._foreach_div(second, 1 - beta2**steps)
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, EPSILON)
    torch._foreach_mul_(roots, 1 - beta1**steps)
    return [torch.view_as_complex(x) if is_complex else x for x in torch._foreach_div(first, roots)]
