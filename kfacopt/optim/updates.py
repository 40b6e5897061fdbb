"""From gradients to new weights. Nothing here waits for the device."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from kfacopt.distributed.sharding import is_sharded
from kfacopt.grouping import alike
from kfacopt.layers.embedding import Embedding
from kfacopt.optim.settings import Settings
from kfacopt.optim.stacks import Source, Stack, stacked
from kfacopt.precision import working_dtype
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.base import Preconditioner, State

STEP_RMS = 0.4
"""The root mean square of a normalized step, in units of `lr`, set so that AdamW's `lr` suits."""

TOKEN_CAP = 8.0
"""The longest step for one token's embedding, as a multiple of the table's root mean square."""

GRAFT_BETA2 = 0.95


class Update:
    """One step for every parameter that has a gradient.

    A list of parameters always holds ones of the same `_kind`, so its first speaks for all.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], state: Mapping[Any, State]) -> None:
        self._state = state
        self._group = {p: group for group in groups for p in group["params"]}

    def apply(self, preconditioners: Iterable[Preconditioner], settings: Settings) -> None:
        remaining = {p: None for p in self._group if p.grad is not None}
        active = [
            preconditioner
            for preconditioner in preconditioners
            if preconditioner.state["ready"]
            and any(p in remaining for p in preconditioner.block.layer.parameters)
        ]
        for preconditioner in active:
            for parameter in preconditioner.block.layer.parameters:
                remaining.pop(parameter, None)
                if settings.natural or not preconditioner.grafted:
                    adamw.release(self._state[parameter])
        stacks = map(Stack, alike(active, self._block_kind, lambda p: p.largest_tensor))
        if settings.natural:
            self._natural(stacks, settings.kl_clip)
        else:
            for stack in stacks:
                self._normalized(stack)
        for parameters in alike(remaining, self._kind, Tensor.numel):
            self._move(parameters, self._adams_step(parameters))

    def _kind(self, parameter: Tensor) -> Hashable:
        if is_sharded(parameter):  # alone, so that a rank gathers one layer at most
            return id(parameter)
        place = id(self._group[parameter]), parameter.shape, parameter.dtype, parameter.device
        state = self._state[parameter]
        return *place, parameter.grad is None, "second_moment" in state and state["adam_steps"]

    def _block_kind(self, preconditioner: Preconditioner) -> Hashable:
        layer = preconditioner.block.layer
        layout = type(layer), preconditioner.state["layout"], preconditioner.units
        return *layout, *map(self._kind, layer.parameters)

    def _normalized(self, stack: Stack) -> None:
        """Nesterov momentum on the gradient, preconditioned, then given its length."""
        grafted, units = stack.preconditioner.grafted, stack.layer.units
        axes = (2, 3) if units > 1 else (1, 2, 3)
        length = partial(torch.linalg.vector_norm, dim=axes, keepdim=True)

        def with_momentum(parameters: list[Tensor]) -> Sequence[Tensor]:
            grads, averages = _gradients(parameters), self._momenta(parameters)
            momentum = self._group[parameters[0]]["momentum"]
            if not grafted:  # else Adam's step has just done this
                torch._foreach_lerp_(averages, grads, 1 - momentum)
            if is_sharded(grads[0]):  # older versions of torch lack the list form for these
                return [grads[0].lerp(averages[0], momentum)]
            return torch._foreach_lerp(grads, averages, momentum)

        adams_step = partial(self._adams_step, beta2=GRAFT_BETA2)
        graft = length(self._pack(stack, adams_step)) if grafted else None
        direction = self._solve(stack, self._pack(stack, with_momentum))
        scale = length(direction).reciprocal_().nan_to_num_(nan=math.nan, posinf=0)
        # Momentum alone, however faded, would be stretched to a full step.
        direction *= scale.mul_(_have_gradients(stack))
        if graft is None:
            size = STEP_RMS * math.sqrt(math.prod(direction.shape[1:]) / units)
            if isinstance(stack.layer, Embedding):
                _cap_tokens(direction)
        else:
            direction, size = direction.mul_(graft), 1.0
        for parameters, steps in stack.unpack(direction):
            self._move(parameters, steps, size)

    def _natural(self, stacks: Iterable[Stack], kl_clip: float | None) -> None:
        """`(F + damping)⁻¹ g`, shortened to the KL bound, then heavy-ball momentum."""
        found: list[tuple[list[Tensor], list[Tensor]]] = []
        terms = []
        for stack in stacks:
            grad = self._pack(stack, _gradients)
            step = self._solve(stack, grad)
            found += stack.unpack(step)
            if kl_clip is not None:
                products = zip(stack.columns, stack.layer.unpack(step * grad), strict=True)
                terms += [self._group[c[0]]["lr"] ** 2 * product.sum() for c, product in products]
        if kl_clip is not None and terms:
            total = torch.stack([term.to(terms[0].device) for term in terms]).sum()
            factor = (kl_clip / total.clamp_min(kl_clip)).sqrt()
            for _, steps in found:
                torch._foreach_mul_(steps, factor.to(steps[0].device))
        for parameters, steps in found:
            velocities = self._momenta(parameters)
            torch._foreach_mul_(velocities, self._group[parameters[0]]["momentum"])
            torch._foreach_add_(velocities, steps)
            self._move(parameters, velocities)

    def _adams_step(self, parameters: list[Tensor], beta2: float = adamw.BETA2) -> list[Tensor]:
        states, beta1 = [self._state[p] for p in parameters], self._group[parameters[0]]["momentum"]
        return adamw.directions(states, _gradients(parameters), beta1, beta2)

    def _momenta(self, parameters: list[Tensor]) -> list[Tensor]:
        return [self._state[p]["momentum"] for p in parameters]

    def _pack(self, stack: Stack, source: Source) -> Tensor:
        def or_zeros(parameters: list[Tensor]) -> Sequence[Tensor]:
            if parameters[0].grad is None:
                return [torch.zeros_like(self._state[parameters[0]]["momentum"])] * len(parameters)
            return source(parameters)

        return stack.pack(or_zeros)

    def _solve(self, stack: Stack, matrices: Tensor) -> Tensor:
        return stack.solve(matrices, self._group[stack.columns[0][0]]["damping"])

    def _move(self, parameters: list[Tensor], directions: list[Tensor], size: float = 1.0) -> None:
        group = self._group[parameters[0]]
        if group["weight_decay"]:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(parameters, directions, alpha=group["lr"] * size)


def _have_gradients(stack: Stack) -> Tensor:
    """Whether any entry of each block's is not zero, as `[K, 1, 1, 1]` on the device."""
    norms = (
        stacked(torch._foreach_norm(_gradients(column)))
        for column in stack.columns
        if column[0].grad is not None
    )
    return (reduce(torch.add, norms) != 0).view(-1, 1, 1, 1)


def _cap_tokens(direction: Tensor) -> None:
    """Keep the few tokens of a batch from sharing a step sized for the whole table.

    Each table in `direction`, `[K, 1, width, tokens]`, has length 1. The cap is about Adam's step
    for a rare token.
    """
    cap = TOKEN_CAP / math.sqrt(direction.shape[3])
    direction *= cap / torch.linalg.vector_norm(direction, dim=2, keepdim=True).clamp_min_(cap)


def gradient(parameter: Tensor) -> Tensor:
    """The parameter's gradient, dense and in the working precision."""
    grad, dtype = parameter.grad, working_dtype(parameter)
    assert grad is not None
    grad = grad.to_dense() if grad.is_sparse else grad
    return grad if grad.dtype == dtype else grad.to(dtype)


def _gradients(parameters: list[Tensor]) -> list[Tensor]:
    return [gradient(parameter) for parameter in parameters]
