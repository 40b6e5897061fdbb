"""The two things that are put on a user's model: hooks, and wrappers of `forward`.

Neither keeps its owner alive, and in a copy or a pickle of the model neither does anything.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType
from typing import Any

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


class Wrapper:
    """A wrapper replaces one module's `forward` until `remove`.

    Hooks would not do. `torch.compile` does not notice that a module has gained one, but it does
    notice a `forward` of the instance's own. And torch skips a hook after an interrupt.

    Args:
        enter: Called before the module runs eagerly. It returns a `Finish`, or None.
        traced: The `Finish` that `torch.compile` traces.
    """

    def __init__(self, module: nn.Module, enter: Hook, traced: Finish) -> None:
        self.enter = enter
        self.traced: Finish | None = traced
        self.replaced = vars(module).get("forward")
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
        internals.never_compile_alone(Hook.__call__)
        vars(module)["forward"] = MethodType(forward, self.owner)
        self.function, forward.wrapper = weakref.ref(forward), self

    def remove(self, module: nn.Module) -> None:
        """Put `forward` back. A wrapper beneath another does nothing until that has gone too."""
        self.enter, self.traced, self.owner = Hook(), None, None
        attributes = vars(module)
        while (top := _wrapper_of(attributes.get("forward"))) and top.traced is None:
            del attributes["forward"]
            if top.replaced is not None:
                attributes["forward"] = top.replaced


def _wrapped(wrapper: Wrapper, function: Callable[..., Any]) -> Callable[..., Any]:
    def forward(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.traced is None or owner is not wrapper.owner:  # removed, or in a copy
            return function(owner, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return wrapper.traced(args, kwargs, function(owner, *args, **kwargs))
        finish, output = wrapper.enter(), None
        try:
            output = function(owner, *args, **kwargs)
        finally:
            output = output if finish is None else finish(args, kwargs, output)
        return output

    return forward


def _wrapper_of(method: Any) -> Wrapper | None:
    """Return the method's wrapper, if any. `functools.wraps` copies the mark, so it is checked."""
    wrapper: Wrapper | None = getattr(method, "wrapper", None)
    is_ours = isinstance(wrapper, Wrapper) and wrapper.function() is getattr(method, "__func__", 0)
    return wrapper if is_ours else None


def _call_object(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a `forward` that is no method, or the copy of it that `deepcopy` has made."""
    return (original if isinstance(owner, nn.Module) else owner)(*args, **kwargs)
