"""Keeps torch.compile out of the way, where hooks cannot be compiled along with the model."""

from contextlib import ExitStack
from typing import NamedTuple

import torch


class Eagerly(NamedTuple):
    """Why an engine's hooks are not compiled."""

    reason: str
    whole_process: bool = True
    """Whether all compiled code runs eagerly meanwhile, and not only the model's.

    Nothing less reaches a model that is not known yet, or one whose graph may not break.
    """


_holders: set[object] = set()
_stance = ExitStack()


def hold(holder: object) -> None:
    """Make all compiled code run eagerly until the last holder has let go."""
    if not _holders:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _holders.add(holder)


def release(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()
