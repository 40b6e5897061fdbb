"""Table look-ups: a matrix product with one-hot rows."""

import inspect
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.layers.base import CallPart, Layer, forward_with
from kfacopt.layers.rows import OneHot, features_last


class Embedding(Layer):
    """An embedding keeps A as ids. A row at `padding_idx` is zero, as that entry's gradient is."""

    transposed = True

    @classmethod
    def objection(cls, module: Any) -> str | None:
        if module.sparse:
            return "its gradient is sparse"
        return "scale_grad_by_freq alters its gradient" if module.scale_grad_by_freq else None

    @cached_property
    def padding_idx(self) -> int | None:
        return self.module.padding_idx

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        return (x,)

    def activations(self, x: Tensor) -> OneHot:
        ids = features_last(x.unsqueeze(-1)).squeeze(-1).long()
        padding = self.padding_idx
        counted = torch.ones_like(ids, dtype=torch.bool) if padding is None else ids != padding
        return OneHot(ids, counted, self.shape[2])

    def backprops(self, grad: Tensor) -> Tensor:
        return features_last(grad)


class ScaledEmbedding(Embedding):
    """This embedding multiplies its output by `embed_scale`, as in Gemma and BART."""

    def activations(self, x: Tensor) -> OneHot:
        rows, weight, scale = super().activations(x), self.parameters[0], self.module.embed_scale
        scale = scale.to(weight.dtype) if isinstance(scale, Tensor) else scale
        return OneHot(rows.ids, rows.values.to(working_dtype(weight)) * scale, rows.size)


class Bag(Embedding):
    """A bag is one call of `F.embedding_bag`. Each id is a row, whose B is a share of its bag's."""

    def __init__(self, table: Layer, weight: Tensor, y: Tensor, ids: Tensor, **given: Any) -> None:
        super().__init__(table.name, table.module, table.weight, None)
        places, padding = torch.arange(ids.numel(), device=ids.device), given["padding_idx"]
        if ids.dim() == 2:
            bags = places // ids.shape[1]
        else:
            bags = torch.bucketize(places, given["offsets"].long(), right=True) - 1
        self.padding_idx, ids = None if padding is None else padding % len(weight), ids.flatten()
        counted = bags < len(y) if padding is None else (bags < len(y)) & (ids != self.padding_idx)
        self._bags, shares = bags.clamp(0, len(y) - 1), counted.to(working_dtype(y)).unsqueeze(1)
        if given["mode"] == "mean":
            sizes = shares.new_zeros(len(y), 1).index_add_(0, self._bags, shares)
            shares = shares / sizes[self._bags].clamp_min(1)
        elif given["mode"] == "max":
            shares = shares * (weight.detach()[ids] == y.detach()[self._bags])
        elif given["per_sample_weights"] is not None:
            shares = shares * given["per_sample_weights"].detach().reshape(-1, 1)
        self._shares = shares

    def parts(self, captured: Sequence[Tensor], grad: Tensor) -> Iterator[CallPart]:
        yield captured, grad[self._bags] * self._shares, None


def behaves_as_scaled_embedding(module: nn.Module) -> bool:
    """Return whether `forward` is a look-up times `embed_scale`, by trying it on a small table."""
    arguments = inspect.signature(type(module).forward).parameters
    if not (hasattr(module, "embed_scale") and len(arguments) == 2):
        return False
    ids = torch.tensor([[2, 0, 1, 0]], device="cpu")
    weight, scale = torch.arange(12.0, device="cpu").view(3, 4), torch.tensor(3.0, device="cpu")
    attributes = {"weight": weight, "embed_scale": scale, "padding_idx": None, "max_norm": None}
    try:
        return torch.equal(forward_with(module, ids, **attributes), 3 * weight[ids])
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
        return False
