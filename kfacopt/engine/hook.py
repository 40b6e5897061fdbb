"""A hook that is safe to leave on a user's model."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from kfacopt.engine import internals


class Hook:
    """Calls a bound method for as long as its object lives, without keeping the object alive.

    A copy or an unpickled hook does nothing, so a copy of the model never reports to the
    original's optimizer. Models saved whole name this class: it must stay importable from here.

    Args:
        traced: What `torch.compile` traces in its place. Without one, the graph breaks here.
    """

    def __init__(
        self,
        method: Callable[..., Any] | None = None,
        *bound: Any,
        traced: Callable[..., Any] | None = None,
    ) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)
        self._bound, self._traced = bound, ignore if method is None else traced

    @internals.never_compiled_alone
    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and self._traced is not None:
            return None if internals.is_traced_for_others() else self._traced(*args)
        return self._call(*args)

    @torch.compiler.disable
    def _call(self, *args: Any) -> Any:
        method = None if self._method is None else self._method()
        return None if method is None else method(*self._bound, *args)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()


def ignore(*args: Any) -> None:
    """For a hook that has nothing to do in compiled code."""
