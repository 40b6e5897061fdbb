"""What the optimizer knows of the loss: its kind, its reduction, and which output it reads."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler

from kfacopt.curvature.losses import KNOWN_LOSSES, describe
from kfacopt.engine.outputs import logits_in, tensors_in


class Objective:
    def __init__(
        self,
        curvature: str,
        true_scale: bool,
        loss: str | nn.Module | None,
        class_dim: int | None,
        output: Callable[[Any], Tensor] | None,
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
        self._given = loss, class_dim
        self._reduction = getattr(loss, "reduction", "mean")
        self.loss = describe(loss, class_dim, literal=true_scale)
        if self.loss is None:
            if loss is not None and not callable(loss):
                raise ValueError(f"loss must be one of {KNOWN_LOSSES}, not {loss!r}.")
            if not self._empirical:
                raise ValueError(
                    f'curvature="{curvature}" needs a loss with a known Hessian, but loss '
                    f"is {loss!r}. Pass loss= as one of {KNOWN_LOSSES}, or use "
                    'curvature="empirical", which works with any loss.'
                )
        if true_scale and self._reduction not in ("mean", "batchmean", "sum"):
            raise ValueError(
                f'update="natural" needs the loss\'s reduction to be "mean" or "sum", not '
                f"{self._reduction!r}."
            )
        if self._empirical and not true_scale:
            self.loss = None  # nothing about it could change the step
        self.name = f"{type(self.loss).__name__} ({self._reduction})"

    def under(self, curvature: str, true_scale: bool) -> "Objective":
        """The same loss, for another update."""
        if true_scale == self._true_scale:
            return self
        return Objective(curvature, true_scale, *self._given, self._output, self._grad_scaler)

    def logits(self, output: object, required: bool) -> Tensor | None:
        """The tensor that the loss reads. Parts of a model that run on their own may have none."""
        if self._output is not None and required:
            output = self._output(output)
        elif self._output is not None and not isinstance(output, Tensor):
            with suppress(LookupError, TypeError, AttributeError):  # written for the whole model
                output = self._output(output)
        logits = logits_in(output)
        trains = any(tensor.requires_grad for tensor in tensors_in(output))
        if logits is None and required and self.loss and trains:
            kind = "a scalar" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            raise ValueError(
                f"loss= needs the model's logits, but its output is {kind}. Return them as a "
                'tensor, a .logits field or a "logits" key; or pass a function that picks them, '
                "such as output=lambda result: result[0]; or leave out loss=."
            )
        return logits

    def scale(self, count: Tensor, ranks: int) -> Tensor | float:
        """What turns the sum of `b bᵀ` into the curvature of the loss whose gradient is in `.grad`.

        That loss is `c Σ ℓ`, where c is 1 / count for a mean, and 1 / ranks for a sum, which DDP
        averages. Sent vectors are those of `Σ ℓ`, so they need c. The user's own B is
        `c · ranks · ∇ℓ`, times any loss scale, and the empirical Fisher is `c Σ ∇ℓ ∇ℓᵀ`.
        """
        if not self._true_scale:
            return 1.0
        inverse = ranks if self._reduction == "sum" else count.where(count > 0, 1)
        if not self._empirical:
            return 1 / inverse
        # Unlike get_scale(), this does not wait for the device.
        loss_scale = (
            1.0 if self._grad_scaler is None else self._grad_scaler.scale(count.new_ones(()))
        )
        return inverse / (ranks * loss_scale) ** 2
