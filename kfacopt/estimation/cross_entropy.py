"""The Hessian of cross-entropy, `diag(p) − p pᵀ`, and the axis that its classes lie along."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.estimation.hessian import SATURATED, Hessian, Loss, MismatchError, in_slices

IGNORE_INDEX = -100


def next_token_labels(labels: Tensor, ignore_index: int = IGNORE_INDEX) -> Tensor:
    """Shift `[N, T]` labels as a causal language model does, so that position t has label t + 1."""
    return F.pad(labels[:, 1:], (0, 1), value=ignore_index)


class CrossEntropy(Loss):
    """Cross-entropy has `H = w (diag p − p pᵀ)` at a position whose target has total weight w."""

    def hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        if logits.dim() == 1:
            logits, grad = logits.unsqueeze(0), grad.unsqueeze(0)
        if (axis := self._axes.get(source, self.class_dim)) is None:
            axis = self._axes[source] = _class_axis(logits, grad)
        if axis is None:
            all_ignored = logits.new_ones(len(logits), dtype=torch.bool)
            return Hessian(logits, Tensor.zero_, 0, 0, all_ignored)
        if not -logits.dim() <= axis < logits.dim():
            raise ValueError(
                f"class_dim={axis} is no axis of logits of shape {list(logits.shape)}."
            )
        axis %= logits.dim()
        # Labels are checked on the whole, as a slice may hold nothing but rounding error.
        is_checked = self.literal and self.module.weight is not None
        others = [] if is_checked else [other for other in range(logits.dim()) if other != axis]
        return in_slices(partial(self._of_slice, axis), logits, grad, others)

    def _of_slice(self, axis: int, logits: Tensor, grad: Tensor) -> Hessian:
        p = logits.softmax(axis, dtype=working_dtype(logits))
        # A prediction that rounds to one-hot may have no gradient, though it is not ignored.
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
                raise ValueError(
                    f"In logits of shape {list(logits.shape)}, the classes could lie on axis 1 or "
                    "on the last. Pass class_dim=, which is -1 for a language model."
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
        low[:, 0] = -SATURATED
        weight = self._gradient_change(low, -low, target)[:, :1].movedim(1, axis)
        return _softmax_root(logits, weight, axis)

    def _label_weights(
        self, classes: Tensor, p: Tensor, grad: Tensor, counted: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each position's w and its label's class weight. Classes are on the last axis.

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
    """This loss equals cross-entropy, with the log-probabilities taken as logits.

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
    """Return a function that multiplies by R in place. It keeps no p, as logits can be huge."""

    def root(vector: Tensor) -> Tensor:
        sqrt_p = logits.softmax(axis, dtype=working_dtype(logits)).sqrt_()
        vector = vector.to(sqrt_p.dtype)
        total = vector.mul_(sqrt_p).sum(axis, keepdim=True)
        return vector.addcmul_(sqrt_p.square_(), total, value=-1).mul_(weight.sqrt())

    return root


def _class_axis(logits: Tensor, grad: Tensor) -> int | None:
    """Return the axis along which the gradient sums to zero, or None if it is 0 or not finite."""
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
        if _are_log_probabilities(logits, axis):
            return axis
        # Where every prediction is certain, the gradient is mostly rounding error.
        if logits.to(wide).softmax(axis).amax(axis).amin() > 1 - tolerance / 10:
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
