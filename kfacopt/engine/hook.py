"""A hook that is safe to leave on a user's model."""

import weakref
from collections.abc import Callable
from typing import Any


class Hook:
    """Calls a bound method for as long as its object lives, without keeping the object alive.

    A copy or an unpickled hook does nothing, so a copy of the model never reports to the
    original's optimizer. Models saved whole name this class: it must stay importable from here.
    """

    def __init__(self, method: Callable[..., Any] | None = None, *bound: Any) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)
        self._bound = bound

    def __call__(self, *args: Any) -> Any:
        method = None if self._method is None else self._method()
        return None if method is None else method(*self._bound, *args)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()
