"""Defines the hooks and the wrappers of `forward` that are put on a user's model.

Neither keeps its owner alive, and neither does anything in a copy or a pickle of the model.
"""

import inspect
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from kfacopt import internals

Finish = Callable[[Any, Any, Any], Any]
"""A function from a call's args, kwargs and output to the output that replaces it."""


class Hook:
    """A hook calls a bound method, eagerly, for as long as that method's object lives.

    Models that were saved whole name this class, so it must stay importable from here.
    """

    def __init__(self, method: Callable[..., Any] | None = None, *bound: Any) -> None:
        self._method = None if method is None else weakref.WeakMethod(method)
        self._bound = bound

    def __call__(self, *args: Any) -> Any:
        if self._method is None or torch.compiler.is_dynamo_compiling():
            return None
        return self._call(self._method, args)

    @torch.compiler.disable
    def _call(self, reference: Callable[[], Any], args: Sequence[Any]) -> Any:
        method = reference()
        return None if method is None else method(*self._bound, *args)

    def __reduce__(self) -> tuple[type["Hook"], tuple[()]]:
        return Hook, ()


class Watcher(NamedTuple):
    """A watcher is one engine's part in the calls of one module."""

    enter: Hook
    """This hook is called before the module runs eagerly, and returns a `Finish` or None."""
    traced: Finish
    """This is the `Finish` that `torch.compile` traces."""


@contextmanager
def watching(module: nn.Module, watcher: Watcher) -> Iterator[None]:
    """Wrap the module's `forward` for this watcher. Several watchers share one wrapper.

    Hooks would not do. `torch.compile` does not notice that a module has gained one, but it does
    notice a `forward` of the instance's own. And torch skips a hook after an interrupt.
    """
    wrapper = _wrapper_of(vars(module).get("forward"))
    wrapper = wrapper if wrapper and wrapper.module() is module else _Wrapper(module)
    wrapper.watchers += (watcher,)
    try:
        yield
    finally:
        wrapper.watchers = tuple(other for other in wrapper.watchers if other is not watcher)
        if not wrapper.watchers:
            _unwrap(vars(module))


class _Wrapper:
    def __init__(self, module: nn.Module) -> None:
        self.watchers: tuple[Watcher, ...] = ()
        self.module, self.replaced = weakref.ref(module), vars(module).get("forward")
        inner: Any = module.forward
        # It is a bound method, because accelerate and `deepcopy` bind its function to a module.
        if inspect.ismethod(inner):
            self.owner, function, name = inner.__self__, inner.__func__, inner.__name__
        else:
            self.owner, function, name = inner, partial(_call_object, inner), "__call__"
        forward: Any = _wrapped(self, function)
        forward.__name__ = name  # pickle stores a method by its name
        forward.__wrapped__ = function if self.owner is module else type(module).forward
        internals.never_compile_alone(forward, like=inspect.unwrap(function))
        for helper in _run, Hook.__call__, internals.replica_or:
            internals.never_compile_alone(helper)
        self.function, forward.wrapper = weakref.ref(forward), self
        vars(module)["forward"] = MethodType(forward, self.owner)
        vars(module)["__getstate__"] = MethodType(_state_to_copy, module)


def _wrapped(wrapper: _Wrapper, function: Callable[..., Any]) -> Callable[..., Any]:
    def forward(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and isinstance(owner, nn.Module):
            owner = internals.replica_or(owner)  # which shares this method with the original
        watchers = wrapper.watchers if owner is wrapper.owner else ()
        return _run(watchers, function, owner, args, kwargs)

    return forward


def _run(watchers: Sequence[Watcher], function: Any, owner: object, args: Any, kwargs: Any) -> Any:
    if not watchers:
        return function(owner, *args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return watchers[0].traced(args, kwargs, _run(watchers[1:], function, owner, args, kwargs))
    finish, output = watchers[0].enter(), None
    try:
        output = _run(watchers[1:], function, owner, args, kwargs)
    finally:
        output = output if finish is None else finish(args, kwargs, output)
    return output


def _unwrap(attributes: dict[str, Any]) -> dict[str, Any]:
    """Put `forward` back. A wrapper that another library has wrapped stays, and does nothing."""
    attributes.pop("__getstate__", None)
    if wrapper := _wrapper_of(attributes.get("forward")):
        del attributes["forward"]
        if wrapper.replaced is not None:
            attributes["forward"] = wrapper.replaced
    return attributes


def _state_to_copy(module: nn.Module) -> dict[str, Any]:
    return _unwrap(dict(type(module).__getstate__(module)))


def _wrapper_of(method: Any) -> _Wrapper | None:
    """Return the method's wrapper, if any. `functools.wraps` copies the mark, so it is checked."""
    wrapper: _Wrapper | None = getattr(method, "wrapper", None)
    is_ours = isinstance(wrapper, _Wrapper) and wrapper.function() is getattr(method, "__func__", 0)
    return wrapper if is_ours else None


def _call_object(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `forward` that is no method, or the copy of it that `deepcopy` has made."""
    return (original if isinstance(owner, nn.Module) else owner)(*args, **kwargs)
