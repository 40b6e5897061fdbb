"""Losses, described by a square root of their Hessian in the logits.

The root R has `H = R Rᵀ`. The optimizer never sees the targets. What it needs of them, the ignored
positions and each position's weight, is read off the loss's gradient.
"""

import copy
import inspect
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import traits
from kfacopt.precision import working_dtype

_SATURATED = 60.0  # a logit whose probability is 1, even in float64


class MismatchError(ValueError):
    """The loss that was differentiated is not the one that was named. `args[1]` says how."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Hessian:
    """The Hessian of the summed loss at some logits."""

    logits: Tensor
    root: Callable[[Tensor], Tensor]
    """Multiplies a tensor shaped like the logits by R, and may overwrite it."""
    divisor: Tensor | float
    """What a mean reduction divides the sum by."""
    terms: Tensor | float
    """How many positions a mean is over, each with a loss of its own."""
    ignored: Tensor | None
    """For each position, whether the loss leaves it out."""


def _in_slices(
    of_slice: Callable[[Tensor, Tensor], Hessian], logits: Tensor, grad: Tensor, axes: Sequence[int]
) -> Hessian:
    """A Hessian that is worked on in slices, as the logits can be a model's largest tensor.

    Args:
        of_slice: Takes logits and their gradient, and keeps no tensor of their size.
        axes: Those along which the loss may be cut. They are those of `ignored`.
    """
    most, size = traits(logits.device).chunk_elements, logits.numel()
    if size <= most or not axes:
        return of_slice(logits, grad)
    fitting = (axis for axis in axes if size <= most * logits.shape[axis])
    axis = next(fitting, max(axes, key=logits.size))
    cut = partial(
        torch.split, split_size_or_sections=max(1, most * logits.shape[axis] // size), dim=axis
    )
    parts = list(map(of_slice, cut(logits), cut(grad)))

    def root(vector: Tensor) -> Tensor:
        for part, own in zip(parts, cut(vector), strict=True):
            own.copy_(part.root(own))
        return vector

    masks = [part.ignored for part in parts if part.ignored is not None]
    ignored = torch.cat(masks, axes.index(axis)) if masks else None
    return Hessian(
        logits, root, sum(x.divisor for x in parts), sum(x.terms for x in parts), ignored
    )


class Loss(ABC):
    """A torch loss module with a known Hessian.

    With `literal`, the user's loss is taken to be that module and no more. Without it, the user may
    also have masked or weighted it by hand.
    """

    is_exact: ClassVar[bool] = True
    """Whether `hessian`, which has no target, is the Hessian itself and not a bound on it."""

    def __init__(self, module: Any, class_dim: int | None, literal: bool) -> None:
        self.module, self.class_dim, self.literal = module, class_dim, literal
        self._axes: dict[object, int | None] = {}

    def hessian(self, logits: Tensor, grad: Tensor, source: object = None) -> Hessian:
        """The Hessian where the loss has gradient `grad`. `source` is what made the logits."""
        return self._hessian(logits, grad.to(logits.device), source)

    @abstractmethod
    def _hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian: ...

    @abstractmethod
    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Multiplies by R, with the reduction included, for a caller that has the target."""

    def settle_axis(self, logits: Tensor, target: Tensor | None) -> None:  # noqa: B027
        """Choose `class_dim` for `root`, if the loss has classes and it was not given."""

    def ignored(self, target: Tensor | None) -> Tensor | None:
        """Which positions the loss leaves out, if the target says."""
        return None

    def _rise(self, low: Tensor, high: Tensor, target: Tensor) -> Tensor:
        """How the gradient, which is `w · prediction − constant`, changes between two logits.

        Where the prediction goes from 0 to 1 this is w: torch's own account of the reduction,
        weights, smoothing and ignored positions.
        """
        module = copy.deepcopy(self.module).to(low.dtype)
        target = target.to(low.dtype) if target.is_floating_point() else target
        with torch.enable_grad():
            ends = [x.clone().requires_grad_() for x in (low, high)]
            below, above = (torch.autograd.grad(module(x, target).sum(), x)[0] for x in ends)
        return (above - below).nan_to_num_(nan=0).clamp_min_(0)

    def _needs_target(self, option: str, target: Tensor | None) -> None:
        if target is None and getattr(self.module, option) is not None:
            raise ValueError(
                f"With the loss's {option}=, its Hessian depends on the labels. Pass target=."
            )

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
            return Hessian(
                logits, Tensor.zero_, 0, 0, logits.new_ones(len(logits), dtype=torch.bool)
            )
        if not -logits.dim() <= axis < logits.dim():
            raise ValueError(
                f"class_dim={axis} is no axis of logits of shape {list(logits.shape)}."
            )
        axis %= logits.dim()
        # Labels are checked on the whole, as a slice may hold nothing but rounding error.
        is_checked = self.literal and self.module.weight is not None
        others = [] if is_checked else [other for other in range(logits.dim()) if other != axis]
        return _in_slices(partial(self._of_slice, axis), logits, grad, others)

    def _of_slice(self, axis: int, logits: Tensor, grad: Tensor) -> Hessian:
        p = logits.softmax(axis, dtype=working_dtype(logits))
        # A position that is right beyond the reach of rounding has no gradient either, but counts.
        counted = grad.any(axis, keepdim=True) | (p.sign().sum(axis, keepdim=True) == 1)
        weight = label_weight = counted.to(p.dtype)
        if (classes := self._weights("weight", p)) is not None:
            last = (tensor.movedim(axis, -1) for tensor in (p, grad, weight))
            weights = self._label_weights(classes, *last)
            weight, label_weight = (w.movedim(-1, axis) for w in weights)
        divisor = label_weight.sum()
        root = _softmax_root(logits, weight, axis)
        return Hessian(logits, root, divisor, divisor, ~counted.squeeze(axis))

    def settle_axis(self, logits: Tensor, target: Tensor | None) -> None:
        def fits(axis: int) -> bool:
            if logits.shape[axis] < 2:
                return False
            return target is None or target.shape in (logits.shape, logits.select(axis, 0).shape)

        if self.class_dim is None:
            axes = list(filter(fits, (1, -1))) if logits.dim() > 2 else []
            if len(axes) > 1:
                warnings.warn(
                    f"In logits of shape {list(logits.shape)}, the classes could lie on axis 1 or "
                    "on the last. Axis 1 is taken, as in torch. Pass class_dim=, which is -1 for a "
                    "language model.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            self.class_dim = next(iter(axes), 1)

    def ignored(self, target: Tensor | None) -> Tensor | None:
        is_soft = target is None or target.is_floating_point()
        return None if is_soft else target == self.module.ignore_index

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        self._needs_target("weight", target)
        axis, logits = self.class_dim, logits.to(working_dtype(logits))
        if axis is None or not -logits.dim() < axis < logits.dim() or axis == 0:
            raise ValueError(
                f"class_dim={axis} is no axis of classes in logits of shape {list(logits.shape)}."
            )
        low = torch.zeros_like(logits.movedim(axis, 1))
        if target is None:
            label = int(self.module.ignore_index == 0)
            target = torch.full_like(low[:, 0], label, dtype=torch.long)
        elif target.is_floating_point():
            target = target.movedim(axis, 1)
        elif target.shape != low[:, 0].shape:
            raise ValueError(
                f"Labels of shape {list(target.shape)} do not fit logits of shape "
                f"{list(logits.shape)} with the classes on axis {axis}. Pass class_dim=, which is "
                "-1 for a language model."
            )
        low[:, 0] = -_SATURATED
        weight = self._rise(low, -low, target)[:, :1].movedim(1, axis)
        return _softmax_root(logits, weight, axis)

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
        g = g - p * g.sum(-1, keepdim=True)  # which changes it only if the logits are log p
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


class NegativeLogLikelihood(CrossEntropy):
    """Log-probabilities are logits, on which it equals cross-entropy.

    R's columns sum to zero, so they go back through `log_softmax` unchanged.
    """

    def __init__(self, module: Any, class_dim: int | None, literal: bool) -> None:
        options = {"ignore_index": module.ignore_index, "reduction": module.reduction}
        super().__init__(nn.CrossEntropyLoss(module.weight, **options), class_dim, literal)

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        root = super().root(logits, target)
        if not _are_log_probabilities(logits, self.class_dim or 1):
            raise ValueError("NLLLoss needs log-probabilities. End the model in log_softmax.")
        return root


def _softmax_root(logits: Tensor, weight: Tensor, axis: int) -> Callable[[Tensor], Tensor]:
    """It works in place and keeps no probabilities, as logits can be a model's largest tensor."""

    def root(vector: Tensor) -> Tensor:
        sqrt_p = logits.softmax(axis, dtype=working_dtype(logits)).sqrt_()
        vector = vector.to(sqrt_p.dtype)
        total = vector.mul_(sqrt_p).sum(axis, keepdim=True)
        return vector.addcmul_(sqrt_p.square_(), total, value=-1).mul_(weight.sqrt())

    return root


class _Elementwise(Loss):
    """A sum over single outputs, so H is diagonal. Positions run along all axes but the last."""

    @abstractmethod
    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor: ...

    def _hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        has_weights = any(True for _ in self.module.buffers())  # which would have to be cut too
        return _in_slices(
            self._of_slice, logits, grad, range(0 if has_weights else logits.dim() - 1)
        )

    def _of_slice(self, logits: Tensor, grad: Tensor) -> Hessian:
        def counted() -> Tensor:
            """An output with no gradient was masked, unless it is a zero that met a zero target."""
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
    """`H = 2`."""

    def _diagonal(self, logits: Tensor, grad: Tensor) -> Tensor:
        return logits.new_full((), 2.0)

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        zero = torch.zeros_like(logits, dtype=working_dtype(logits))
        return self._rise(zero, zero + 1, zero).sqrt().mul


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

    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        self._needs_target("pos_weight", target)
        logits = logits.to(working_dtype(logits))
        high = torch.full_like(logits, _SATURATED)
        weight = self._rise(
            -high, high, torch.zeros_like(high) if target is None else target.to(high)
        )
        return (weight * logits.sigmoid() * (-logits).sigmoid()).sqrt().mul


class Huber(SquaredError):
    """Quadratic near the target, and linear beyond. Without the target, all are taken as near."""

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
    """The `Loss` for a name, a module, or a function and its `partial`. None if it is not known."""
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


def _class_axis(logits: Tensor, grad: Tensor) -> int | None:
    """The axis along which cross-entropy's gradient sums to zero; None if it cannot show yet."""
    wide = working_dtype(logits)
    tolerance = 0.01 if grad.dtype == wide else 0.1
    # Each reduction comes first, so that nothing of the gradient's size is made.
    sums = torch.linalg.vector_norm(grad, 1, dim=-1), grad.sum(-1), grad.sum(1)
    size, last, second = torch.stack([x.to(wide).abs().sum() for x in sums]).tolist()
    if not 0 < size < math.inf:
        return None
    residues = {-1: last / size, 1: second / size}
    axis = -1 if residues[-1] <= max(residues[1], 1e-5) else 1
    if residues[axis] <= tolerance:
        return axis
    for axis in (axis for axis in residues if logits.shape[axis] > 1):
        # Where every prediction is certain, the gradient is mostly rounding error.
        if _are_log_probabilities(logits, axis) or _is_certain(
            logits.to(wide), axis, tolerance / 10
        ):
            return axis
    cause = f"the gradient at an output of shape {list(logits.shape)} is not cross-entropy's"
    raise MismatchError(
        f'loss="cross_entropy" does not fit the model\'s output of shape {list(logits.shape)}: the '
        "loss's gradient sums to zero along neither the last axis nor axis 1. The output must be "
        "logits or log-probabilities. Pass class_dim= if the classes lie on another axis, or "
        "leave out loss= if the loss is something else. Where a model's parts are called one by "
        "one, each part that feeds the loss is taken to give logits.",
        cause,
    )


def _are_log_probabilities(x: Tensor, axis: int) -> bool:
    totals = x.detach().logsumexp(axis).abs()
    return not totals.numel() or bool(totals.amax() < torch.finfo(x.dtype).eps ** 0.5)


def _is_certain(logits: Tensor, axis: int, doubt: float) -> bool:
    return bool(logits.softmax(axis).amax(axis).amin() > 1 - doubt)
