"""Tries a module's `forward` on values of our own, to learn what it computes."""

from typing import Any

from torch import Tensor, nn


def forward_with(module: nn.Module, x: Tensor, **attributes: Any) -> Tensor:
    """Its class's `forward`, with these attributes replaced. No hook runs, and nothing changes."""
    stand_in = object.__new__(type(module))  # `copy.copy` fails on a module that FSDP2 has wrapped
    vars(stand_in).update(vars(module), **attributes)
    output: Tensor = type(module).forward(stand_in, x)
    return output
