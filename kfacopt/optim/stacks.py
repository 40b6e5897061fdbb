"""Blocks and parameters that are alike take their step together, in one set of operations."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from kfacopt.distributed.sharding import split_like, whole
from kfacopt.preconditioners.base import Preconditioner

Source = Callable[[list[Tensor]], Sequence[Tensor]]
"""Gives a tensor in the shape of each of some parameters that are alike."""


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack` of the whole tensors, which does not copy a single one."""
    parts = [whole(tensor) for tensor in tensors]
    return parts[0].unsqueeze(0) if len(parts) == 1 else torch.stack(parts)


class Stack:
    """K blocks of one layout, whose matrices make one tensor `[K, G, O, I]`."""

    def __init__(self, members: Sequence[Preconditioner]) -> None:
        self.preconditioner, self.layer = members[0].joined(members[1:]), members[0].block.layer
        matrices = (member.block.layer.parameters for member in members)
        self.columns = [list(column) for column in zip(*matrices, strict=True)]
        """The weights, then the biases."""

    def pack(self, source: Source) -> Tensor:
        return self.layer.pack([stacked(source(column)) for column in self.columns])

    def solve(self, matrices: Tensor, damping: float) -> Tensor:
        return self.preconditioner.solve(matrices.flatten(0, 1), damping).view(matrices.shape)

    def unpack(self, matrices: Tensor) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Each column that has gradients, with its parameters' parts of the matrices."""
        for column, parts in zip(self.columns, self.layer.unpack(matrices), strict=True):
            if column[0].grad is not None:
                # A GPU takes a list in one kernel only if it is laid out as the parameters are.
                rows = (parts.contiguous() if len(column) > 1 else parts).unbind()
                yield column, [split_like(row, p) for row, p in zip(rows, column, strict=True)]
