"""The losses with a known Hessian, by name, module and function."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.estimation.cross_entropy import CrossEntropy, NegativeLogLikelihood
from kfacopt.estimation.hessian import SATURATED, Hessian, Loss, in_slices


class _Elementwise(Loss):
    """This loss sums single outputs, so H is diagonal. All axes but the last are positions."""

    @abstractmethod
    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor: ...

    def hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        has_weights = any(True for _ in self.module.buffers())  # which would have to be cut too
        axes = range(0 if has_weights else logits.dim() - 1)
        return in_slices(self._of_slice, logits, grad, axes)

    def _of_slice(self, logits: Tensor, grad: Tensor) -> Hessian:
        def counted() -> Tensor:
            """Return the unmasked outputs: those with a gradient, and zeros, which may be exact."""
            return (grad != 0) | (logits == 0)

        def root(vector: Tensor) -> Tensor:
            scale = self._diagonal(logits.to(working_dtype(logits)), grad).sqrt()
            return vector * (scale if self.literal else scale * counted())

        ignored = None
        if not self.literal:
            ignored = ~(counted().any(-1) if logits.dim() > 1 else counted())
        terms = math.prod(logits.shape[:-1]) if logits.dim() > 1 else len(logits)
        return Hessian(logits, root, logits.numel(), terms, ignored)


class SquaredError(_Elementwise):
    """Squared error has `H = 2`."""

    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor:
        return logits.new_full((), 2.0)

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        zero = torch.zeros_like(logits, dtype=working_dtype(logits))
        return self._gradient_change(zero, zero + 1, zero).sqrt().mul


class BinaryCrossEntropy(_Elementwise):
    """This loss has `H = w p (1 − p)`, where w includes `pos_weight` at a positive label."""

    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor:
        p = logits.sigmoid()
        weight = self._weights("weight", logits)
        weight = logits.new_ones(()) if weight is None else weight
        if (positive := self._weights("pos_weight", logits)) is not None:
            weight = weight * torch.where(grad < 0, positive, 1.0)
            implied = weight * (p - (grad < 0).to(p.dtype)) * (grad != 0)
            self._check_labels(implied, grad, "pos_weight")
        return weight * p * (1 - p)

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        self._needs_target("pos_weight", target)
        logits = logits.to(working_dtype(logits))
        high = torch.full_like(logits, SATURATED)
        target = torch.zeros_like(high) if target is None else target.to(high)
        weight = self._gradient_change(-high, high, target)
        return (weight * logits.sigmoid() * (-logits).sigmoid()).sqrt().mul


class Huber(SquaredError):
    """Huber's loss is quadratic near the target. Without the target, all outputs count as near."""

    is_exact = False

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        if target is None:
            raise ValueError(f"The Hessian of {self.module} depends on the labels. Pass target=.")
        with torch.enable_grad():
            x = logits.detach().to(working_dtype(logits)).requires_grad_()
            (slope,) = torch.autograd.grad(self.module(x, target.to(x)).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.sum(), x)[0].sqrt().mul


LOSSES: dict[str, tuple[type[nn.Module], Callable[..., Tensor], type[Loss]]] = {
    "cross_entropy": (nn.CrossEntropyLoss, F.cross_entropy, CrossEntropy),
    "mse": (nn.MSELoss, F.mse_loss, SquaredError),
    "bce_with_logits": (
        nn.BCEWithLogitsLoss,
        F.binary_cross_entropy_with_logits,
        BinaryCrossEntropy,
    ),
    "nll": (nn.NLLLoss, F.nll_loss, NegativeLogLikelihood),
    "huber": (nn.HuberLoss, F.huber_loss, Huber),
    "smooth_l1": (nn.SmoothL1Loss, F.smooth_l1_loss, Huber),
}
KNOWN_LOSSES = f"{', '.join(map(repr, LOSSES))}, or torch's module or function for one of them"


def describe(loss: object, class_dim: int | None = None, literal: bool = True) -> Loss | None:
    """Return the `Loss` for a name, module, function or `partial`, or None if it is unknown."""
    given, options = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    for name, (module_type, function, kind) in LOSSES.items():
        is_named = given is function or (isinstance(loss, str) and loss == name)
        if is_named and options.keys() <= inspect.signature(module_type).parameters.keys():
            return kind(module_type(**options), class_dim, literal)
        if isinstance(loss, module_type) and type(loss).forward is module_type.forward:
            return kind(loss, class_dim, literal)
    return None


def known_loss(loss: object, class_dim: int | None) -> Loss:
    if (described := describe(loss, class_dim)) is None:
        raise ValueError(
            f"The GGN needs a loss with a known Hessian: one of {KNOWN_LOSSES}; not {loss!r}. For "
            "any other, loss.backward() gives the empirical Fisher."
        )
    return described
