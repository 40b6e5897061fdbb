"""From gradients to new weights. Nothing here waits for the device."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from kfacopt.distributed.sharding import split_like, whole
from kfacopt.layers.base import working_dtype
from kfacopt.layers.embedding import Embedding
from kfacopt.optim.settings import Settings
from kfacopt.preconditioners import adamw
from kfacopt.preconditioners.base import Preconditioner, State

STEP_RMS = 0.4
"""The root mean square of a normalized step, in units of `lr`, set so that AdamW's `lr` suits."""

TOKEN_CAP = 8.0
"""The longest step for one token's embedding, as a multiple of the table's root mean square."""

GRAFT_BETA2 = 0.95


class Update:
    """One step for every parameter that has a gradient."""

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
        if settings.natural:
            self._natural(active, settings.kl_clip)
        else:
            for preconditioner in active:
                self._normalized(preconditioner)
        for parameter in remaining:
            beta1 = self._group[parameter]["momentum"]
            self._move(
                parameter, adamw.direction(self._state[parameter], gradient(parameter), beta1)
            )

    def _normalized(self, preconditioner: Preconditioner) -> None:
        """Nesterov momentum on the gradient, preconditioned, then given its length."""
        axes = (1, 2) if preconditioner.units > 1 else (0, 1, 2)
        length = partial(torch.linalg.vector_norm, dim=axes, keepdim=True)

        def adams_step(parameter: Tensor) -> Tensor:
            beta1 = self._group[parameter]["momentum"]
            return adamw.direction(self._state[parameter], gradient(parameter), beta1, GRAFT_BETA2)

        def with_momentum(parameter: Tensor) -> Tensor:
            grad, average = gradient(parameter), self._state[parameter]["momentum"]
            momentum = self._group[parameter]["momentum"]
            if not preconditioner.grafted:  # else Adam's step has just done this
                average.lerp_(grad, 1 - momentum)
            return grad.lerp(average, momentum)

        graft = length(self._pack(preconditioner, adams_step)) if preconditioner.grafted else None
        direction = self._solve(preconditioner, self._pack(preconditioner, with_momentum))
        scale = length(direction).reciprocal_().nan_to_num_(nan=math.nan, posinf=0)
        # Momentum alone, however faded, would be stretched to a full step.
        direction *= scale.mul_(_has_gradient(preconditioner))
        if graft is None:
            size = STEP_RMS * math.sqrt(direction.numel() / preconditioner.units)
            if isinstance(preconditioner.block.layer, Embedding):
                _cap_tokens(direction)
        else:
            direction, size = direction.mul_(graft), 1.0
        for parameter, step in _by_parameter(preconditioner, direction):
            self._move(parameter, step, size)

    def _natural(self, active: Sequence[Preconditioner], kl_clip: float | None) -> None:
        """`(F + damping)⁻¹ g`, shortened to the KL bound, then heavy-ball momentum."""
        steps, terms = [], []
        for preconditioner in active:
            grad = self._pack(preconditioner, gradient)
            step = self._solve(preconditioner, grad)
            steps += _by_parameter(preconditioner, step)
            if kl_clip is not None:
                layer = preconditioner.block.layer
                products = zip(layer.parameters, layer.unpack(step * grad), strict=True)
                terms += [self._group[p]["lr"] ** 2 * product.sum() for p, product in products]
        if kl_clip is not None and terms:
            total = torch.stack([term.to(terms[0].device) for term in terms]).sum()
            factor = (kl_clip / total.clamp_min(kl_clip)).sqrt()
            steps = [(p, step * factor.to(step.device)) for p, step in steps]
        for parameter, step in steps:
            velocity = self._state[parameter]["momentum"]
            self._move(parameter, velocity.mul_(self._group[parameter]["momentum"]).add_(step))

    def _pack(self, preconditioner: Preconditioner, source: Callable[[Tensor], Tensor]) -> Tensor:
        """One layer's matrix. Under FSDP, this is the most that a rank ever gathers."""
        layer = preconditioner.block.layer
        parts = [
            torch.zeros_like(self._state[p]["momentum"]) if p.grad is None else source(p)
            for p in layer.parameters
        ]
        return layer.pack([whole(part) for part in parts])

    def _solve(self, preconditioner: Preconditioner, matrix: Tensor) -> Tensor:
        return preconditioner.solve(matrix, self._group[preconditioner.parameter]["damping"])

    def _move(self, parameter: Tensor, direction: Tensor, size: float = 1.0) -> None:
        group = self._group[parameter]
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction, alpha=group["lr"] * size)


def _has_gradient(preconditioner: Preconditioner) -> Tensor:
    """Whether any entry is not zero, as a tensor on the device."""
    grads = (p.grad for p in preconditioner.block.layer.parameters if p.grad is not None)
    return (
        reduce(
            torch.logical_or,
            (whole(torch.linalg.vector_norm(grad, dtype=working_dtype(grad))) for grad in grads),
        )
        != 0
    )


def _cap_tokens(direction: Tensor) -> None:
    """Keep the few tokens of a batch from sharing a step sized for the whole table.

    `direction`, `[1, width, tokens]`, has length 1. The cap is about Adam's step for a rare token.
    """
    cap = TOKEN_CAP / math.sqrt(direction.shape[2])
    direction *= cap / torch.linalg.vector_norm(direction, dim=1, keepdim=True).clamp_min_(cap)


def gradient(parameter: Tensor) -> Tensor:
    """The parameter's gradient, dense and in the working precision."""
    grad, dtype = parameter.grad, working_dtype(parameter)
    assert grad is not None
    grad = grad.to_dense() if grad.is_sparse else grad
    return grad if grad.dtype == dtype else grad.to(dtype)


def _by_parameter(preconditioner: Preconditioner, matrix: Tensor) -> list[tuple[Tensor, Tensor]]:
    layer = preconditioner.block.layer
    pairs = zip(layer.parameters, layer.unpack(matrix), strict=True)
    return [(p, split_like(part, p)) for p, part in pairs if p.grad is not None]
