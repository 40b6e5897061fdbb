"""Table look-ups: a matrix product with one-hot rows."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.layers.base import Layer
from kfacopt.layers.rows import OneHot, features_last
from kfacopt.layers.stand_in import forward_with
from kfacopt.precision import working_dtype


class Embedding(Layer):
    """A stays as ids. A row at `padding_idx` is zero, as that entry's gradient is."""

    transposed = True

    @classmethod
    def objection(cls, module: Any) -> str | None:
        if module.sparse:
            return "its gradient is sparse"
        return "scale_grad_by_freq alters its gradient" if module.scale_grad_by_freq else None

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return (x,)

    def activations(self, x: Tensor) -> OneHot:
        ids = features_last(x.unsqueeze(-1)).squeeze(-1).long()
        padding = self.module.padding_idx
        counted = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        return OneHot(ids, counted, self.shape[2])

    def backprops(self, grad: Tensor) -> Tensor:
        return features_last(grad)


class ScaledEmbedding(Embedding):
    """A look-up times the module's `embed_scale`, as in Gemma and BART."""

    def activations(self, x: Tensor) -> OneHot:
        rows, weight, scale = super().activations(x), self.parameters[0], self.module.embed_scale
        scale = scale.to(weight.dtype) if isinstance(scale, Tensor) else scale
        return OneHot(rows.ids, rows.values.to(working_dtype(weight)) * scale, rows.size)


def behaves_as_scaled_embedding(module: nn.Module) -> bool:
    """Tried on a stand-in, which has a small weight and a scale of its own."""
    arguments = inspect.signature(type(module).forward).parameters
    if not (hasattr(module, "embed_scale") and len(arguments) == 2):
        return False
    ids = torch.tensor([[2, 0, 1, 0]], device="cpu")
    weight, scale = torch.arange(12.0, device="cpu").view(3, 4), torch.tensor(3.0, device="cpu")
    own = {"weight": weight, "embed_scale": scale, "padding_idx": None, "max_norm": None}
    try:
        return torch.equal(forward_with(module, ids, **own), 3 * weight[ids])
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False
