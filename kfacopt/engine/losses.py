"""Losses, described by a square root of their Hessian in the logits.

With `H = R Rᵀ`, sending `R e` backward for every unit vector e gives the GGN exactly, and sending
`R s` for random signs s gives it in expectation. The optimizer never sees the targets. What it
needs of them, the ignored positions and each position's weight, is read off the loss's gradient.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.layers.base import working_dtype

MAX_EXACT_PASSES = 1024


@dataclass(frozen=True)
class Hessian:
    """The Hessian of the summed loss at some logits."""

    logits: Tensor
    root: Callable[[Tensor], Tensor]
    """Multiplies a tensor shaped like the logits by R."""
    divisor: Tensor | float
    """What a mean reduction divides the sum by."""
    terms: Tensor | float
    """How many positions a mean is over, each with a loss of its own."""
    ignored: Tensor | None
    """For each position, whether the loss leaves it out."""

    def sampled(self, generator: torch.Generator) -> Iterator[Tensor]:
        """One vector v with `E[v vᵀ] = H`."""
        yield self.root(self._signs(self.logits.shape, generator))

    def exact(self, generator: torch.Generator) -> Iterator[Tensor]:
        """A vector for each output of a sample, with `Σ v vᵀ = H` in every sample.

        All samples go at once. Each gets a random sign, which changes nothing while samples stay
        apart, and cancels their cross terms in expectation where they mix, as under BatchNorm.
        """
        samples, outputs = len(self.logits), math.prod(self.logits.shape[1:])
        for index in range(outputs):
            unit = self.logits.new_zeros(samples, outputs)
            unit[:, index] = self._signs((samples,), generator)
            yield self.root(unit.view(self.logits.shape))

    def _signs(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        bits = torch.randint(
            2, shape, generator=generator, dtype=torch.int8, device=generator.device
        )
        return bits.to(self.logits).mul_(2).sub_(1)


class Loss(ABC):
    """A torch loss module with a known Hessian.

    With `literal`, the user's loss is taken to be that module and no more. Without it, the user may
    also have masked or weighted it by hand.
    """

    def __init__(self, module: Any, class_dim: int | None, literal: bool) -> None:
        self.module, self.class_dim, self.literal = module, class_dim, literal
        self._axes: dict[object, int | None] = {}

    def hessian(self, logits: Tensor, grad: Tensor, source: object = None) -> Hessian:
        """The Hessian where the loss has gradient `grad`. `source` is what made the logits."""
        return self._hessian(logits.to(working_dtype(logits)), grad.to(logits.device), source)

    @abstractmethod
    def _hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian: ...

    def _weights(self, name: str, logits: Tensor) -> Tensor | None:
        weights = getattr(self.module, name)
        return None if weights is None else weights.to(logits)

    def _check_labels(self, implied: Tensor, grad: Tensor, option: str) -> None:
        """Weights that depend on the label are right only if the labels read explain `grad`."""
        if not self.literal:
            return
        grad = (grad / grad.abs().amax()).to(implied.dtype)
        if torch.cosine_similarity(implied.flatten(), grad.flatten(), dim=0) < 0.995:
            raise ValueError(
                f'With {option}, update="natural" needs hard labels, but the loss\'s gradient is '
                'not that of loss= on hard labels. Use update="normalized", or leave out loss=.'
            )


class CrossEntropy(Loss):
    """`H = w (diag p − p pᵀ)` at each position, where w is the total weight of its target."""

    def _hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        if logits.dim() == 1:
            logits, grad = logits.unsqueeze(0), grad.unsqueeze(0)
        if (axis := self._axes.get(source, self.class_dim)) is None:
            axis = self._axes[source] = _class_axis(logits, grad)
        if axis is None:
            return Hessian(logits, torch.zeros_like, 0, 0, None)
        if not -logits.dim() <= axis < logits.dim():
            raise ValueError(
                f"class_dim={axis} is no axis of logits of shape {list(logits.shape)}."
            )
        p = logits.softmax(axis)
        # A position that is right beyond the reach of rounding has no gradient either, but counts.
        counted = grad.any(axis, keepdim=True) | (p.count_nonzero(axis).unsqueeze(axis) == 1)
        weight = label_weight = counted.to(p.dtype)
        if (classes := self._weights("weight", logits)) is not None:
            last = (tensor.movedim(axis, -1) for tensor in (p, grad, weight))
            weight, label_weight = (
                w.movedim(-1, axis) for w in self._label_weights(classes, *last)
            )
        sqrt_p, sqrt_weight = p.sqrt(), weight.sqrt()

        def root(vector: Tensor) -> Tensor:
            u = sqrt_p * vector
            return u.addcmul_(p, u.sum(axis, keepdim=True), value=-1).mul_(sqrt_weight)

        divisor = label_weight.sum()
        return Hessian(logits, root, divisor, divisor, ~counted.squeeze(axis))

    def _label_weights(
        self, classes: Tensor, p: Tensor, grad: Tensor, counted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each position's w and its label's class weight. Classes lie along the last axis.

        Label y gives a gradient along `hard[y]·(p − e_y) + smooth`; the best aligned y is taken.
        """
        smoothing: float = self.module.label_smoothing
        hard = (1 - smoothing) * classes
        smooth = smoothing * (classes.mean() * p - classes / len(classes))

        def dot(x: Tensor, y: Tensor) -> Tensor:
            return (x * y).sum(-1, keepdim=True)

        g = grad.to(p.dtype)
        if smoothing:
            along = hard * (dot(g, p) - g) + dot(g, smooth)
            squared = (
                hard.square() * (dot(p, p) - 2 * p + 1)
                + 2 * hard * (dot(smooth, p) - smooth)
                + dot(smooth, smooth)
            )
            labels = (along / squared.clamp_min(1e-30).sqrt()).argmax(-1, keepdim=True)
        else:
            labels = g.argmin(-1, keepdim=True)
        implied = (hard[labels] * p + smooth).scatter_add(-1, labels, -hard[labels])
        self._check_labels(implied * counted, g, "class weights")
        return (hard[labels] + smoothing * classes.mean()) * counted, classes[labels] * counted


class _Elementwise(Loss):
    """A sum over single outputs, so H is diagonal. Positions run along all axes but the last."""

    @abstractmethod
    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor: ...

    def _hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        scale, ignored = self._diagonal(logits, grad).sqrt(), None
        if not self.literal:
            # An output with no gradient was masked, unless it is a zero that met a zero target.
            counted = (grad != 0) | (logits == 0)
            scale = scale * counted
            ignored = ~(counted.any(-1) if logits.dim() > 1 else counted)
        terms = math.prod(logits.shape[:-1]) if logits.dim() > 1 else len(logits)
        return Hessian(logits, scale.mul, logits.numel(), terms, ignored)


class SquaredError(_Elementwise):
    """`H = 2`."""

    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor:
        return logits.new_full((), 2.0)


class BinaryCrossEntropy(_Elementwise):
    """`H = w p (1 − p)`, where w takes in `pos_weight` at a positive label."""

    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor:
        p = logits.sigmoid()
        weight = self._weights("weight", logits)
        weight = logits.new_ones(()) if weight is None else weight
        if (positive := self._weights("pos_weight", logits)) is not None:
            weight = weight * torch.where(grad < 0, positive, 1.0)
            self._check_labels(
                weight * (p - (grad < 0).to(p.dtype)) * (grad != 0), grad, "pos_weight"
            )
        return weight * p * (1 - p)


LOSSES: dict[str, tuple[type[nn.Module], type[Loss]]] = {
    "cross_entropy": (nn.CrossEntropyLoss, CrossEntropy),
    "mse": (nn.MSELoss, SquaredError),
    "bce_with_logits": (nn.BCEWithLogitsLoss, BinaryCrossEntropy),
}


def describe(loss: object, class_dim: int | None = None, literal: bool = True) -> Loss | None:
    """The `Loss` for a name or a module, or None if its Hessian is not known."""
    for name, (module_type, kind) in LOSSES.items():
        if isinstance(loss, str) and loss == name:
            return kind(module_type(), class_dim, literal)
        if isinstance(loss, module_type) and type(loss).forward is module_type.forward:
            return kind(loss, class_dim, literal)
    return None


def _class_axis(logits: Tensor, grad: Tensor) -> int | None:
    """The axis along which cross-entropy's gradient sums to zero; None if it cannot show yet."""
    tolerance = 0.01 if grad.dtype == logits.dtype else 0.1
    grad = grad.to(logits.dtype)
    size = grad.abs().sum().item()
    if not 0 < size < math.inf:
        return None
    residues = {axis: grad.sum(axis).abs().sum().item() / size for axis in (-1, 1)}
    axis = -1 if residues[-1] <= max(residues[1], 1e-5) else 1
    if residues[axis] <= tolerance:
        return axis
    for axis in residues:
        # Where every prediction is certain, the gradient is mostly rounding error.
        if logits.shape[axis] > 1 and logits.softmax(axis).amax(axis).amin() > 1 - tolerance / 10:
            return axis
    raise ValueError(
        f'loss="cross_entropy" does not fit the model\'s output of shape {list(logits.shape)}: the '
        "loss's gradient sums to zero along neither the last axis nor axis 1. The output must be "
        "logits, not log-probabilities. Pass class_dim= if the classes lie on another axis, or "
        "leave out loss= if the loss is something else. Where a model's parts are called one by "
        "one, each part that feeds the loss is taken to give logits."
    )
