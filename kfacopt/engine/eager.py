"""Keeps torch.compile out of the way while hooks are on.

Compiled code ignores hooks added after it was traced, and breaks its graph at those it finds. So
steps that collect run eagerly, and the others run compiled code that has never seen a hook. The
switch is process-wide, hence the count of holders.
"""

from contextlib import ExitStack

import torch

_holders: set[object] = set()
_stance = ExitStack()


def hold(holder: object) -> None:
    if not _holders:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _holders.add(holder)


def release(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _stance.close()
