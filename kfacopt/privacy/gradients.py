"""Computes each example's gradient, from a function that is given one example at a time."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt.containers import leaves_of, map_leaves
from kfacopt.devices import full_precision, traits
from kfacopt.engine.graph import nodes_behind
from kfacopt.layers.call import Call
from kfacopt.privacy.examples import Stack
from kfacopt.privacy.traces import undoing_assignments
from kfacopt.privacy.wrapped import Trainable
from kfacopt.samples.batch import Batch, Gradients, explicit, stacked, terms_of
from kfacopt.samples.factored import Factored
from kfacopt.samples.mapped import DivergedError, TooLargeError, mapped_gradients

LossOf = Callable[[Any], Tensor]

_FIX = "Compute the loss from the argument of loss_of alone, which is a batch of one example."

_log = logging.getLogger("kfacopt")


class Part(NamedTuple):
    """A part holds the gradients and losses of some of a batch's examples."""

    gradients: Batch
    losses: Tensor
    indices: Tensor
    """Where each example is in the whole batch."""


class ExampleGradients:
    """This runs `loss_of` under `vmap` where that works, and otherwise in a loop.

    Both give each example's own gradient, so neither the choice between them nor the size of the
    parts changes the sum.
    """

    def __init__(self, trainable: Trainable, physical_batch_size: int | None) -> None:
        self._trainable, self._physical_batch_size = trainable, physical_batch_size
        self._unmappable: set[object] = set()
        self._elements: dict[object, int] = {}
        """How many numbers one example makes, for each function and shape of example."""

    def parts(
        self, loss_of: LossOf, batch: Any, stacks: Sequence[Stack], whitened: Collection[Tensor]
    ) -> Iterator[Part]:
        """Yield the batch's `stacks` in parts that fit the device's budget.

        Args:
            whitened: The matrices whose A and B are to be kept as they are.
        """
        function, run = function_key(loss_of), _with_read_checks(loss_of, batch)
        pending = [stack.to(self._trainable.device) for stack in stacks]
        while pending:
            key = self._vmap_key(function, pending[-1])
            stack = self._pop_part(pending, key)
            if key is None:
                yield self._in_a_loop(run, stack)
                run = loss_of  # the read checks are slow, so later parts skip them
                continue
            try:
                part, self._elements[key] = self._with_vmap(run, stack, whitened)
            except DivergedError as error:  # each branch can still run under vmap
                pending += [stack[error.args[0]], stack[~error.args[0]]]
            except TooLargeError as error:
                self._elements[key] = error.args[0]
                pending.append(stack)
            except Exception as error:  # if loss_of is at fault, the loop raises it again
                _log.info("The examples run in a loop, as vmap cannot run the function: %s", error)
                yield self._in_a_loop(run, stack[:1])
                self._unmappable.add(function)
                pending += [stack[1:]] if len(stack) > 1 else []
            else:
                yield part
                del part  # to free its memory before the next is made
                run = loss_of

    def _vmap_key(self, function: object, stack: Stack) -> object:
        """Return the stack's key in `_elements`, or None if it must run in a loop."""
        shapes = tuple(x.shape[1:] for x in stack.tensors)
        return (function, shapes) if shapes and function not in self._unmappable else None

    def _pop_part(self, pending: list[Stack], key: object) -> Stack:
        """Remove and return as many examples of the last stack as fit the device's budget."""
        stack, budget = pending.pop(), traits(self._trainable.device).example_elements
        if key is not None:  # under vmap, one example goes first, to be measured
            elements = self._elements.get(key, budget)
        else:  # a loop forms whole gradients
            elements = 4 * sum(parameter.numel() for parameter in self._trainable.names)
        size = max(1, min(self._physical_batch_size or budget, budget // elements))
        if len(stack) <= size:
            return stack
        pending.append(stack[size:])
        return stack[:size]

    def _with_vmap(
        self, loss_of: LossOf, stack: Stack, whitened: Collection[Tensor]
    ) -> tuple[Part, int]:
        trainable, calls = self._trainable, list[Call]()
        formed: list[tuple[Tensor, Factored]] = []

        def receive(call: Call) -> None:
            if call.layer.parameters[0] in whitened:
                calls.append(call)
            else:  # so that its A and B can be freed at once
                with full_precision([call.grad.device]):
                    formed.extend((p, term.compact()) for p, term in terms_of(call))

        with undoing_assignments(trainable.model):
            losses, others, elements = mapped_gradients(
                lambda *row: _scalar(loss_of(stack.example(*row))),
                stack.tensors,
                trainable.names,
                trainable.layers,
                receive,
                2 * traits(trainable.device).example_elements,
            )
        gradients = Batch(calls, len(stack), formed=formed + explicit(others))
        return Part(gradients, losses, stack.indices), elements

    def _in_a_loop(self, loss_of: LossOf, stack: Stack) -> Part:
        parameters = list(self._trainable.names)
        losses, rows = [], list[Gradients]()
        for n in range(len(stack)):
            with undoing_assignments(self._trainable.model):
                loss = _scalar(loss_of(stack.example(*(x[n] for x in stack.tensors))))
                rows.append(_gradients(loss, parameters))
            losses.append(loss.detach())
        gradients = Batch([], len(stack), formed=explicit(stacked(rows, parameters)))
        return Part(gradients, torch.stack([x.to(losses[0]) for x in losses]), stack.indices)


def function_key(loss_of: LossOf) -> object:
    """Return a key for `loss_of` that stays the same if a loop makes a new lambda at each step."""
    return getattr(loss_of, "__code__", type(loss_of))


def _gradients(loss: Tensor, parameters: Sequence[Tensor]) -> Gradients:
    if not loss.requires_grad:
        return [None] * len(parameters)
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes_behind([loss.grad_fn])):
        raise RuntimeError(
            "Reentrant checkpointing hides its parameters' gradients. Pass use_reentrant=False."
        )
    return torch.autograd.grad(loss, parameters, allow_unused=True)


def _scalar(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"loss_of must return its one example's loss, a tensor, not {given}.")
    return loss.reshape(())


def _with_read_checks(loss_of: LossOf, batch: Any) -> LossOf:
    """Return `loss_of`, made to raise if it reads the whole batch or ignores its example."""

    def checked(example: Any) -> Tensor:
        with _ReadTracker(example, batch) as reads:
            loss = loss_of(example)
        if reads.reads_batch:
            raise ValueError(f"loss_of reads the whole batch, so no bound would hold. {_FIX}")
        is_suspect = not reads.reads_example and getattr(loss, "requires_grad", False)
        if is_suspect and _runs_without(loss_of, example):
            raise ValueError(f"loss_of ignores its example, so no bound would hold. {_FIX}")
        return loss

    return checked


class _ReadTracker(TorchFunctionMode):
    """This mode notes whether a torch function is given the example's or the batch's tensors."""

    def __init__(self, example: Any, batch: Any) -> None:
        super().__init__()
        self._example, self._batch = (
            {id(x): x for x in leaves_of(value) if isinstance(x, Tensor)}
            for value in (example, batch)
        )
        self.reads_example = self.reads_batch = False

    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        for argument in (*args, *kwargs.values()):
            for x in argument if type(argument) in (list, tuple) else [argument]:
                self.reads_example |= id(x) in self._example
                self.reads_batch |= id(x) in self._batch and attribute not in ("device", "dtype")
        return func(*args, **kwargs)


class _Unreadable:
    """This replaces an example's value, and raises on any use."""

    __bool__ = __eq__ = __repr__ = None  # type: ignore[assignment]


def _runs_without(loss_of: LossOf, example: Any) -> bool:
    """Return whether `loss_of` runs on unreadable values. torch cannot see it read a string."""
    try:
        with torch.no_grad():
            loss_of(map_leaves(lambda _: _Unreadable(), example))
    except Exception:
        return False
    return True
