"""Keeps our backward passes from harming a graph whose custom Functions reuse memory.

Fused kernels write their result over a saved tensor, as they expect one backward pass. That does
not move the tensor's version counter, so autograd cannot tell.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt.engine import internals
from kfacopt.engine.outputs import nodes_behind


@contextmanager
def on_copies(
    starts: Iterable[Node | None], applies: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Within this, each custom backward behind `starts` works on copies, while `applies()`.

    Only one Function's copies exist at a time.
    """

    def run(backward: Callable[..., Any], node: Node, *grads: Any) -> Any:
        if not applies():
            return backward(node, *grads)
        with ExitStack() as undo:
            return backward(_Context(node, undo), *_copied(grads, undo))

    with ExitStack() as stack:
        for node in filter(internals.is_custom_function, nodes_behind(starts)):
            stack.enter_context(internals.backward_wrapped(node, run))
        yield


class _Context:
    """Stands in for a Function's `ctx`. Nothing that is done to it reaches the real one."""

    def __init__(self, node: Node, undo: ExitStack) -> None:
        self.__node, self.__undo = node, undo

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = _copied(getattr(self.__node, name), self.__undo)
        return value

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name, None)


def _copied(value: object, undo: ExitStack, enters_objects: bool = True) -> Any:
    """With copies of the tensors that are in containers, or are attributes of a plain object."""

    def copied(x: Any) -> Any:
        if isinstance(x, nn.Parameter):
            # It stays itself. Some kernels add to its `grad`, or to Megatron's `main_grad`.
            for name in "grad", *(k for k, own in vars(x).items() if type(own) is Tensor):
                undo.callback(setattr, x, name, held := getattr(x, name))
                setattr(x, name, copied(held))
        elif isinstance(x, Tensor):
            clone = x.clone()
            vars(clone).update(vars(x) | vars(clone))
            return clone
        elif enters_objects and _is_record(x):
            x = copy.copy(x)
            vars(x).update(_copied(vars(x), undo, enters_objects=False))
        return x

    leaves, layout = internals.flatten(value)
    return internals.unflatten(map(copied, leaves), layout)


def _is_record(x: object) -> bool:
    """Whether it is data that holds a tensor, and no module or function."""
    held, _ = internals.flatten({} if callable(x) else getattr(x, "__dict__", {}))
    return any(map(torch.is_tensor, held))
