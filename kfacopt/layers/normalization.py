"""The scale and shift that follow a normalization: a 1 × 2 matrix for each channel."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.layers.base import Layer, forward_with
from kfacopt.layers.rows import channels_first, features_last


class Normalization(Layer):
    """A norm has one group for each channel. A is the normalized input, recomputed in backward."""

    @property
    def groups(self) -> int:
        return self.parameters[0].numel()

    @property
    def units(self) -> int:
        return 1

    def _stored_rows(self, weight: Tensor) -> int:
        return 1

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        # The kernels may save a contiguous or float32 copy in place of x.
        usable = x.is_contiguous() and x.dtype == working_dtype(x)
        return (x if usable else x.clone(),)


class LayerNorm(Normalization):
    def _normalize(self, x: Tensor) -> Tensor:
        shape = self.parameters[0].shape
        return F.layer_norm(x.to(working_dtype(x)), shape, eps=self.module.eps)

    def activations(self, x: Tensor) -> Tensor:
        return self.backprops(self._normalize(x))

    def backprops(self, grad: Tensor) -> Tensor:
        return features_last(grad, self.parameters[0].dim(), self.sample_axis).transpose(1, 3)


class RMSNorm(LayerNorm):
    def _normalize(self, x: Tensor) -> Tensor:
        shape = self.parameters[0].shape
        return F.rms_norm(x.to(working_dtype(x)), shape, eps=_epsilon(self.module))


class GroupNorm(Normalization):
    sliding = True

    def activations(self, x: Tensor) -> Tensor:
        x = x.to(working_dtype(x))
        # Unlike its namesake in torch.nn.functional, this takes any batch that the forward took.
        return self.backprops(torch.group_norm(x, self.module.num_groups, eps=self.module.eps))

    def backprops(self, grad: Tensor) -> Tensor:
        return channels_first(grad, self.groups)


class BatchNorm(GroupNorm):
    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        norm = self.module
        if norm.training or norm.running_mean is None:
            return (x,)
        return x, torch.stack([norm.running_mean, norm.running_var])

    def activations(self, x: Tensor, running: Tensor | None = None) -> Tensor:
        x = x.to(working_dtype(x))
        mean, variance = (None, None) if running is None else running.to(x.dtype)
        normalized = F.batch_norm(x, mean, variance, training=running is None, eps=self.module.eps)
        return self.backprops(normalized)


class SyncBatchNorm(GroupNorm):
    """This norm uses all ranks' statistics, so its normalized input is read off the output."""

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        dtype, along = working_dtype(x), (-1, *[1] * (x.dim() - 2))
        scale, shift = self.module.weight.detach().view(along), self.module.bias
        unshifted = y.detach().to(dtype) - (0 if shift is None else shift.detach().view(along))
        # Some networks start with a scale of zero, so this rank's statistics are the fallback.
        axes = [0, *range(2, x.dim())]
        centred = x.to(dtype) - x.to(dtype).mean(axes, keepdim=True)
        local = centred / (centred.square().mean(axes, keepdim=True) + self.module.eps).sqrt()
        return (torch.where(scale.abs() > 1e-3, unshifted / scale, local),)

    def activations(self, x: Tensor) -> Tensor:
        return self.backprops(x)


def _epsilon(module: Any) -> float | None:
    return getattr(module, "variance_epsilon", getattr(module, "eps", None))


def behaves_as_rms_norm(module: nn.Module) -> bool:
    """Return whether a custom module, such as Llama's norm, has the weight gradient of RMSNorm.

    The name only selects what is worth trying. A stand-in with a weight of its own then runs on a
    small fixed input, at a size where the epsilon matters.
    """
    parameters, epsilon = dict(module.named_parameters()), _epsilon(module)
    if not (
        type(module).__name__.endswith(("RMSNorm", "T5LayerNorm"))
        and list(parameters) == ["weight"]
        and parameters["weight"].dim() == 1
        and isinstance(epsilon, float)
        and len(inspect.signature(type(module).forward).parameters) == 2
    ):
        return False
    size = len(parameters["weight"])
    wave = torch.arange(6 * size, dtype=torch.float32, device="cpu").view(2, 3, size)
    x, grad = (wave.sin() + 0.5) * epsilon**0.5, wave.cos()
    weight = (x.new_ones(size) / 2).requires_grad_()
    try:
        with torch.enable_grad():
            (actual,) = torch.autograd.grad(forward_with(module, x, weight=weight), weight, grad)
    except (RuntimeError, ValueError, AssertionError):
        return False
    expected = (F.rms_norm(x, [size], eps=epsilon) * grad).sum((0, 1))
    return torch.allclose(actual, expected, atol=1e-4)
