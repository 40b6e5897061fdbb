"""Keeps our backward passes from harming a graph whose custom Functions reuse memory.

Fused kernels write their result over a saved tensor, as they expect one backward pass. That does
not move the tensor's version counter, so autograd cannot tell.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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


def _copied(value: object, undo: ExitStack) -> Any:
    """A parameter stays itself, but its `.grad`, which some kernels add to, is set aside."""

    def copy(x: Any) -> Any:
        if isinstance(x, nn.Parameter):
            undo.callback(setattr, x, "grad", x.grad)
            x.grad = copy(x.grad)
        elif isinstance(x, Tensor):
            return x.clone()
        return x

    leaves, layout = internals.flatten(value)
    return internals.unflatten(map(copy, leaves), layout)
