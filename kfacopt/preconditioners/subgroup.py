"""Lists of parameters that move together by foreach operations, and AdamW's step for them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfacopt.devices import working_dtype
from kfacopt.distributed.dtensors import laid_out_as, local_part
from kfacopt.preconditioners.curvature import State

BETA2 = 0.999
# Adam's usual 1e-8 would make the step depend on the loss's scale. This is just large enough to
# take over where a squared gradient underflows in float32.
EPSILON = 1e-16


class Subgroup(NamedTuple):
    """Parameters of one group, dtype and device, each with its state.

    Of sharded parameters, its methods give and take this rank's parts.
    """

    parameters: list[Tensor]
    states: list[State]
    group: dict[str, Any]
    places: Sequence[int]
    """Where each parameter is in the subgroup that this one was selected from."""
    numbers: Sequence[int]
    """Each parameter's index among all of the optimizer's parameters."""
    is_sharded: bool
    is_traced: bool = False
    """Whether its settings are tensors of a graph, which foreach operations do not take."""

    def with_gradients(self, wanted: Iterable[bool]) -> "Subgroup":
        """Return those of the wanted parameters that have a gradient."""
        at = [i for i, ok in enumerate(wanted) if ok and self.parameters[i].grad is not None]
        states, numbers = [self.states[i] for i in at], [self.numbers[i] for i in at]
        parameters = [self.parameters[i] for i in at]
        return Subgroup(parameters, states, self.group, at, numbers, self.is_sharded)

    def gradients(self) -> list[Tensor]:
        """Return the gradients, negated if the group has `maximize`."""
        grads = list(map(gradient, self.parameters))
        if self.is_sharded:
            grads = self.local(list(map(laid_out_as, grads, self.parameters)))
        return list(torch._foreach_neg(grads)) if self.group.get("maximize") else grads

    def momenta(self) -> list[Tensor]:
        return self.local([state["momentum"] for state in self.states])

    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(local_part, tensors)) if self.is_sharded else tensors

    def nesterov(self, beta: float) -> Sequence[Tensor]:
        """Update the momenta, and return Nesterov's look-ahead in new tensors."""
        grads, momenta = self.gradients(), self.momenta()
        if self.is_traced:
            return [g.lerp(m.lerp_(g, 1 - beta), beta) for g, m in zip(grads, momenta, strict=True)]
        torch._foreach_lerp_(momenta, grads, 1 - beta)
        return torch._foreach_lerp(grads, momenta, beta)

    def adam_directions(self) -> list[Tensor]:
        """Update Adam's moments, and return `m̂ / (√v̂ + ε)` (Kingma and Ba, 2015)."""
        for state, parameter in zip(self.states, self.parameters, strict=True):
            allocate_moments(state, parameter)
            state["adam_steps"] += 1
        beta1, steps = self.group["momentum"], [state["adam_steps"] for state in self.states]
        beta2 = float(self.group["betas"][1]) if "betas" in self.group else BETA2
        is_complex = self.parameters[0].is_complex()
        squares = self.local([state["second_moment"] for state in self.states])
        lists = self.momenta(), squares, self.gradients()
        m, v, g = ([torch.view_as_real(x) if is_complex else x for x in xs] for xs in lists)
        torch._foreach_lerp_(m, g, 1 - beta1)
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, g, g, value=1 - beta2)
        roots = torch._foreach_div(v, [1 - beta2**count for count in steps])
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, self.group.get("eps") or EPSILON)
        torch._foreach_mul_(roots, [1 - beta1**count for count in steps])
        return [torch.view_as_complex(x) if is_complex else x for x in torch._foreach_div(m, roots)]

    def descend(
        self, directions: Sequence[Tensor], size: float = 1.0, scales: Sequence[Tensor] = ()
    ) -> None:
        """Apply decoupled weight decay, then subtract `lr · size · directions · scales`."""
        lr, decay = self.group["lr"], self.group["weight_decay"]
        if self.is_traced:
            for weight, direction in zip(self.parameters, directions, strict=True):
                weight.copy_(weight * (1 - lr * decay) - lr * size * direction)
            return
        lr = float(lr)
        weights = targets = self.local(self.parameters)
        dtype = working_dtype(weights[0])
        if is_narrow := weights[0].is_floating_point() and weights[0].dtype != dtype:
            weights = [parameter.to(dtype) for parameter in weights]
        if decay:
            torch._foreach_mul_(weights, 1 - lr * decay)
        if scales:
            torch._foreach_addcmul_(weights, list(directions), list(scales), -lr * size)
        else:
            torch._foreach_sub_(weights, list(directions), alpha=lr * size)
        for index, parameter in enumerate(targets if is_narrow else ()):
            keys = self.group["seed"], self.group["step"], self.numbers[index]
            round_into(parameter, weights[index], hash(keys) % 2**63)


def allocate_moments(state: State, parameter: Tensor) -> None:
    if "second_moment" not in state:
        first, second = (torch.zeros_like(parameter, dtype=working_dtype(parameter)) for _ in "12")
        state.update(momentum=first, second_moment=second, adam_steps=0)


def gradient(parameter: Tensor) -> Tensor:
    """Return the parameter's gradient, dense and in the working precision."""
    grad, dtype = parameter.grad, working_dtype(parameter)
    assert grad is not None
    grad = grad.to_dense() if grad.is_sparse else grad
    return grad if grad.dtype == dtype else grad.to(dtype)


def round_into(parameter: Tensor, exact: Tensor, seed: int) -> None:
    """Round the float32 `exact` up or down, so that the parameter equals it on average.

    So 16-bit weights keep their small steps (Gupta et al., 2015). The same seed gives the same
    result, so nothing has to be saved or sent. `exact` is overwritten.
    """
    bits = exact.view(torch.int32)
    spacing = 2 ** round(math.log2(torch.finfo(parameter.dtype).eps / torch.finfo(exact.dtype).eps))
    generator = torch.Generator("cpu" if bits.is_meta else bits.device).manual_seed(seed)
    noise = torch.randint(
        spacing, bits.shape, generator=generator, dtype=bits.dtype, device=bits.device
    )
    is_nan = exact.isnan()  # a GPU's NaN has all bits set, and would carry into the sign
    bits.add_(noise.masked_fill_(is_nan, 0)).bitwise_and_(-spacing)
    parameter.copy_(exact)
