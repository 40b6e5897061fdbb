"""AdamW (Loshchilov and Hutter, 2019), for a parameter that has no curvature."""

import torch
from torch import Tensor

from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.precision import working_dtype
from kfacopt.preconditioners.bucket import Subgroup

BETA2 = 0.999
# Adam's usual 1e-8 would make the step depend on the loss's scale. This is just large enough to
# take over where a squared gradient underflows in float32.
EPSILON = 1e-16


def allocate(state: State, parameter: Tensor) -> None:
    if "second_moment" not in state:
        first, second = (torch.zeros_like(parameter, dtype=working_dtype(parameter)) for _ in "12")
        state.update(momentum=first, second_moment=second, adam_steps=0)


def release(state: State, keeps_room: bool, restarts: bool) -> None:
    """Hand the parameter over to a curvature block.

    It `restarts` from rest if that block's momentum is no mean of gradients.
    """
    if state["adam_steps"] or not keeps_room:
        if restarts:
            state["momentum"].zero_()
        state["adam_steps"] = 0
        state["second_moment"].zero_() if keeps_room else state.pop("second_moment")


def needs_room(block: CurvatureBlock) -> bool:
    """Whether it may well turn out to take AdamW steps. A checkpoint's keys must not tell which."""
    return block.layer.is_bare and block.parameter.dim() == 2


def directions(subgroup: Subgroup, beta2: float = BETA2) -> list[Tensor]:
    """Update Adam's moments and return `m̂ / (√v̂ + ε)`. The group's `betas` and `eps` come first."""
    for state, parameter in zip(subgroup.states, subgroup.parameters, strict=True):
        allocate(state, parameter)
        state["adam_steps"] += 1
    beta1, steps = subgroup.group["momentum"], [state["adam_steps"] for state in subgroup.states]
    beta2 = float(subgroup.group["betas"][1]) if "betas" in subgroup.group else beta2
    is_complex = subgroup.parameters[0].is_complex()
    squares = subgroup.local([state["second_moment"] for state in subgroup.states])
    lists = subgroup.momenta(), squares, subgroup.gradients()
    first, second, g = ([torch.view_as_real(x) if is_complex else x for x in xs] for xs in lists)
    torch._foreach_lerp_(first, g, 1 - beta1)
    torch._foreach_mul_(second, beta2)
    torch._foreach_addcmul_(second, g, g, value=1 - beta2)
    roots = torch._foreach_div(second, [1 - beta2**count for count in steps])
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, subgroup.group.get("eps") or EPSILON)
    torch._foreach_mul_(roots, [1 - beta1**count for count in steps])
    return [torch.view_as_complex(x) if is_complex else x for x in torch._foreach_div(first, roots)]
