"""What the optimizer knows of the loss: its kind, its reduction, and which output it reads."""

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from kfacopt import internals
from kfacopt.containers import logits_in, tensors_in
from kfacopt.estimation.cross_entropy import CrossEntropy
from kfacopt.estimation.losses import KNOWN_LOSSES, BinaryCrossEntropy, SquaredError, describe
from kfacopt.optim.options import caller_named

OneLoss = str | Callable[..., Any] | None
Losses = OneLoss | Sequence[OneLoss] | Mapping[str, OneLoss]
"""This is one loss, or one for each head, arranged as the model's output is."""

# For the empirical Fisher at true scale, these count positions, and any other loss samples.
_COUNTED = CrossEntropy, SquaredError, BinaryCrossEntropy


def by_head(loss: Losses) -> dict[Any, OneLoss]:
    """Return each head's loss, under its key in the output. One loss alone has no heads."""
    if isinstance(loss, Mapping):
        return dict(loss)
    return dict(enumerate(loss)) if isinstance(loss, list | tuple) else {}


def curvature_for(loss: Losses, curvature: str | None, update: str | None) -> str:
    """Return the curvature that was asked for, or the empirical Fisher if it cannot be sampled."""
    if loss is None or curvature not in (None, "sampled") or update == "natural":
        return curvature or ("empirical" if loss is None else "sampled")
    given = by_head(loss).values() or [loss]
    if any(describe(one) or not (one is None or callable(one)) for one in given):
        return "sampled"
    warnings.warn(
        f"No Hessian is known for loss={loss!r}, so the curvature is the empirical Fisher. Leave "
        f"out loss= to accept this. The known ones are {KNOWN_LOSSES}.",
        RuntimeWarning,
        stacklevel=3,
    )
    return "empirical"


class Objective:
    """The objective finds the logits in a model's output, and knows their loss."""

    def __init__(
        self,
        curvature: str,
        true_scale: bool,
        loss: Losses,
        class_dim: int | None,
        output: Callable[[Any], Any] | None,
        grad_scaler: GradScaler | None,
    ) -> None:
        if class_dim is not None and not isinstance(class_dim, int):
            raise ValueError(f"class_dim must be an axis of the logits or None, not {class_dim!r}.")
        if output is not None and not callable(output):
            raise TypeError(f"output must be a function of the model's output, not {output!r}.")
        if grad_scaler is not None and not hasattr(grad_scaler, "get_scale"):
            raise TypeError(f"grad_scaler must be a torch.amp.GradScaler, not {grad_scaler!r}.")
        self._empirical, self._true_scale = curvature == "empirical", true_scale
        self._output, self._grad_scaler = output, grad_scaler
        several = by_head(loss)
        for one in several.values() or [loss]:
            if not (one is None or callable(one) or describe(one)):
                raise ValueError(f"loss must be one of {KNOWN_LOSSES}, not {one!r}.")
        known = {key: describe(one, class_dim, literal=False) for key, one in several.items()}
        self.heads = {key: one for key, one in known.items() if one and not self._empirical}
        """If there are several, the loss of each head that has a known one."""
        self.loss = next(iter(self.heads.values()), describe(loss, class_dim, literal=true_scale))
        given = loss.keywords.get("reduction", "mean") if isinstance(loss, partial) else "mean"
        self._reduction = getattr(self.loss.module if self.loss else loss, "reduction", given)
        if self._empirical and not (isinstance(loss, str) or type(self.loss) in _COUNTED):
            self.loss = None
        if self.loss is None and not self._empirical:
            raise ValueError(
                f'curvature="{curvature}" needs a loss with a known Hessian, but loss '
                f"is {loss!r}. Pass loss= as one of {KNOWN_LOSSES}, or use "
                'curvature="empirical", which works with any loss.'
            )
        is_inexact = bool(several) or not (self.loss is None or self.loss.is_exact)
        if is_inexact and not self._empirical and (true_scale or curvature == "exact"):
            what = "the weight of each head" if several else "the targets"
            raise ValueError(
                f'curvature="exact" and update="natural" need the exact Hessian, which for '
                f"loss={loss!r} depends on {what}, unknown to the optimizer. Use the defaults of "
                'both, or curvature="empirical".'
            )
        if true_scale and self._reduction not in ("mean", "batchmean", "sum"):
            raise ValueError(
                f'update="natural" needs the loss\'s reduction to be "mean" or "sum", not '
                f"{self._reduction!r}."
            )
        if self._empirical and not true_scale:
            self.loss = None  # nothing about it could change the step
        self.name = f"{type(self.loss).__name__} ({self._reduction})"

    def __getstate__(self) -> tuple[dict[str, Any]]:
        return (vars(self),)

    def __setstate__(self, state: tuple[dict[str, Any]] | dict[str, Any]) -> None:
        """Refuse an earlier release's bare dict. An optimizer's pickle restores this first."""
        if isinstance(state, dict):
            raise pickle.UnpicklingError(
                "This optimizer was pickled whole by an earlier kfacopt. Open the file with "
                "kfacopt.load_old_pickle, and load the optimizer's state_dict() into a new one."
            )
        vars(self).update(*state)

    def logits(self, output: object, is_whole: bool, required: bool) -> dict[Any, Tensor]:
        """Return the tensor that each head's loss reads. A part that runs alone may have none."""
        picked: Any = self._picked(output, is_whole)
        if self.heads:
            return self._head_logits(picked, is_whole)
        if (logits := logits_in(picked)) is not None:
            return {None: logits}
        if is_whole and required and self.loss and any(x.requires_grad for x in tensors_in(picked)):
            kind = "a scalar" if isinstance(picked, Tensor) else f"a {type(picked).__name__}"
            raise ValueError(
                f"loss= needs the model's logits, but its output is {kind}. Return them as a "
                'tensor, a .logits field or a "logits" key; or pass a function that picks them, '
                "such as output=lambda result: result[0]; or leave out loss=."
            )
        return {}

    def _head_logits(self, output: Any, is_whole: bool) -> dict[Any, Tensor]:
        if isinstance(output, list | tuple) and all(isinstance(key, int) for key in self.heads):
            output = dict(enumerate(output))
        elif not isinstance(output, Mapping):
            output = {key: getattr(output, str(key), None) for key in self.heads}
        logits = {key: x for key in self.heads if (x := logits_in(output.get(key))) is not None}
        if is_whole and (missing := [key for key in self.heads if key not in logits]):
            raise ValueError(
                f"loss= has a head {missing[0]!r}, but the model's output has no such tensor. "
                "Arrange the losses as the output is, or pass output= to rearrange that."
            )
        return logits

    def _picked(self, output: object, is_whole: bool) -> object:
        if self._output is not None and is_whole:
            return self._output(output)
        if self._output is not None and not isinstance(output, Tensor):
            with suppress(LookupError, TypeError, AttributeError):  # written for the whole model
                return self._output(output)
        return output

    def scale(self, count: float, ranks: int) -> float:
        """Return what turns `Σ b bᵀ` into the curvature of the loss whose gradient is in `.grad`.

        That loss is `c Σ ℓ`, where c is 1 / count for a mean, and 1 / ranks for a sum, which DDP
        averages. Sent vectors are those of `Σ ℓ`, so they need c. The user's own B is
        `c · ranks · ∇ℓ`, times any loss scale, and the empirical Fisher is `c Σ ∇ℓ ∇ℓᵀ`.
        """
        if not self._true_scale:
            return 1.0
        inverse = ranks if self._reduction == "sum" else count or 1
        if not self._empirical:
            return 1 / inverse
        scaler = self._grad_scaler or caller_named(internals.SCALER_STEP)
        loss_scale = 1.0 if scaler is None else scaler.get_scale()
        return inverse / (ranks * loss_scale) ** 2
