"""The direction for a parameter that has no curvature."""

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


def direction(state: State, grad: Tensor, beta1: float, beta2: float = BETA2) -> Tensor:
    """Update Adam's moments and return `m̂ / √v̂`."""
    allocate(state)
    state["adam_steps"] = steps = state["adam_steps"] + 1
    tensors = state["momentum"], state["second_moment"], grad
    first, second, g = map(torch.view_as_real, tensors) if grad.is_complex() else tensors
    first.lerp_(g, 1 - beta1)
    second.mul_(beta2).addcmul_(g, g, value=1 - beta2)
    root = second.div(1 - beta2**steps).sqrt_().add_(EPSILON)
    result: Tensor = first.div(root).div_(1 - beta1**steps)
    return torch.view_as_complex(result) if grad.is_complex() else result
