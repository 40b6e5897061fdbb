"""Table look-ups: a matrix product with one-hot rows."""

from typing import Any

import torch
from torch import Tensor

from kfacopt.layers.base import Layer
from kfacopt.layers.rows import OneHot, features_last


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
