"""Follows the two kinds of backward pass: the user's, and those that we send."""

import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import starmap
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt import internals
from kfacopt.containers import map_leaves, parts_of
from kfacopt.devices import traits
from kfacopt.engine.graph import nodes_behind

_retained: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
_noting: list[None] = []


@contextmanager
def noting_retained_gradients() -> Iterator[None]:
    """Note each tensor that calls `retain_grad()`, as our passes would add to its `.grad` too.

    A graph does not show which they are, so the method is replaced meanwhile.
    """

    def retain_grad(tensor: Tensor) -> None:
        _retained[id(tensor)] = tensor
        super(Tensor, tensor).retain_grad()

    _noting.append(None)
    Tensor.retain_grad = retain_grad  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        _noting.pop()
        if not _noting:
            del Tensor.retain_grad


class SentPasses:
    """This class tells our backward passes from the user's, and undoes their side effects."""

    def __init__(self) -> None:
        self.senders: list[int | None] = []
        """The ids of the passes that are waiting for a pass that they sent."""
        self._buffers: dict[Tensor, Tensor] = {}

    @property
    def running_id(self) -> int | None:
        """The id of the running backward pass if it was sent, or else None.

        Each device has an autograd thread, so the user's pass can go on while a sent one runs.
        """
        running = internals.backward_id()
        return running if self.senders and running not in self.senders else None

    def keep_buffers(self, module: nn.Module) -> None:
        """Save the buffers, so that a checkpoint's rerun for our pass leaves no statistics."""
        for buffer in set(module.buffers(recurse=False)) - self._buffers.keys():
            self._buffers[buffer] = buffer.clone()

    @contextmanager
    def sending(self, starts: Iterable[Node | None]) -> Iterator[None]:
        with ExitStack() as stack:
            for reference in _retained.valuerefs():
                if (x := reference()) is not None and x.retains_grad:
                    stack.callback(setattr, x, "grad", x.grad)
            stack.callback(self._restore_buffers)
            self.senders.append(sender := internals.backward_id())
            stack.callback(self.senders.remove, sender)
            stack.enter_context(on_copies(starts, lambda: self.running_id is not None))
            yield

    def _restore_buffers(self) -> None:
        while self._buffers and not self.senders:
            buffer, value = self._buffers.popitem()
            buffer.data.copy_(value)


class UserPasses:
    """This class notices when the gradients no longer hold the user's earlier passes."""

    def __init__(self) -> None:
        self._running_id: int | None = None
        self._accumulated: dict[Tensor, object] = {}
        self._unfinished: set[weakref.ref[Any]] = set()

    def note_accumulated(self, parameter: Tensor) -> None:
        self._accumulated[parameter] = _stamp(parameter)

    def starts_afresh(self) -> bool:
        """Return True once in a pass that follows a failed pass or a clearing of the gradients.

        Loops clear them in many ways, mostly without telling the optimizer, so this reads `.grad`.
        """
        if self._running_id == internals.backward_id():
            return False
        self._running_id, accumulated = internals.backward_id(), self._accumulated
        # A pass that fails drops its callbacks uncalled.
        has_failed = any(callback() is None for callback in self._unfinished)
        is_cleared = bool(accumulated) and not any(starmap(_holds_gradient, accumulated.items()))
        if has_failed or is_cleared:
            self._accumulated, self._unfinished = {}, set()

        def finish() -> None:
            self._unfinished.discard(reference)

        self._unfinished.add(reference := weakref.ref(finish))
        internals.after_backward(finish)
        return has_failed or is_cleared


def _stamp(parameter: Tensor) -> object:
    grad = parameter.grad
    return None if grad is None else (id(grad), internals.version(grad))


def _holds_gradient(parameter: Tensor, stamp: object) -> bool:
    """Return whether `.grad` is nonzero. It waits for a device only if `stamp` is out of date."""
    grad: Any = parameter.grad
    if grad is None:
        return False
    if grad.is_sparse or (traits(grad.device).is_asynchronous and stamp == _stamp(parameter)):
        return True
    # Of a sharded gradient only this rank's part is read, as the other ranks may not be here.
    return bool((grad.to_local() if hasattr(grad, "to_local") else grad).any())


@contextmanager
def on_copies(
    starts: Iterable[Node | None], applies: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Make each custom backward behind `starts` work on copies, while `applies()` is true.

    Fused kernels write their result over a saved tensor, as they expect one backward pass. That
    does not move the tensor's version counter, so autograd cannot tell.
    Only one Function's copies exist at a time.
    """

    def run(backward: Callable[..., Any], node: Node, *grads: Any) -> Any:
        if not applies():
            return backward(node, *grads)
        with ExitStack() as undo:
            return backward(_Context(node, undo), *_copied(grads, undo))

    with ExitStack() as stack:
        for node in filter(internals.is_custom_function, nodes_behind(starts)):
            # Autograd looks these methods up on the node.
            for name in {"apply", "apply_boxed"} - vars(node).keys():
                if (backward := getattr(type(node), name, None)) is not None:
                    vars(node)[name] = partial(run, backward, node)
                    stack.callback(vars(node).pop, name)
        yield


class _Context:
    """This stands in for a Function's `ctx`. Nothing that is done to it reaches the real one."""

    def __init__(self, node: Node, undo: ExitStack) -> None:
        self.__node, self.__undo = node, undo

    def __getattr__(self, name: str) -> Any:
        vars(self)[name] = value = _copied(getattr(self.__node, name), self.__undo)
        return value

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name, None)


def _copied(value: object, undo: ExitStack) -> Any:
    """Return the value with copies of the tensors that are in its containers and plain objects."""

    def copied(x: Any) -> Any:
        if isinstance(x, nn.Parameter):
            # Its gradients are copied, as some kernels add to `grad` or Megatron's `main_grad`.
            for name in "grad", *(key for key, held in vars(x).items() if type(held) is Tensor):
                undo.callback(setattr, x, name, held := getattr(x, name))
                setattr(x, name, copied(held))
        elif isinstance(x, Tensor):
            clone = x.clone()
            vars(clone).update(vars(x) | vars(clone))
            return clone
        return x

    def parts(x: Any) -> Mapping[Any, Any] | None:
        """Return the contents, even of a callable, as an FP8 quantizer is one that has state."""
        is_code = isinstance(x, nn.Module | type | Node) or inspect.isroutine(x)
        is_object = callable(x) and not is_code and hasattr(x, "__dict__")
        return parts_of(SimpleNamespace(**vars(x)) if is_object else x)

    return map_leaves(copied, value, parts)
