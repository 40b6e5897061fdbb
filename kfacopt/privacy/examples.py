"""A batch as its single examples, and their gradients under a function that sees one at a time."""

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import rnn

from kfacopt.engine.mapped import DivergedError, mapped_gradients
from kfacopt.inputs import leaves_of, map_leaves, parts_of, with_leaves
from kfacopt.samples.alone import Gradients, explicit, stacked
from kfacopt.samples.batch import Batch, Gathering
from kfacopt.samples.recorder import Recorder

LossOf = Callable[[Any], Tensor]
Part = tuple[Batch, Tensor]
"""Some examples' gradients, and their losses."""

EXPLICIT_ELEMENTS = 2**24
"""About the most numbers of whole per-example gradients to hold at once, for each use."""

_MAPPED_ELEMENTS = 2**28
_log = logging.getLogger("kfacopt")


@dataclass(frozen=True)
class Stack:
    """Batches of one example that differ only in their tensors' values."""

    layout: Any
    """Any one of them."""
    tensors: Sequence[Tensor]
    """Their tensors, stacked along a new first axis."""
    places: Tensor
    """Where each example is in the whole batch."""

    def __getitem__(self, rows: Tensor | slice) -> "Stack":
        return Stack(self.layout, [x[rows] for x in self.tensors], self.places[rows])

    def example(self, *row: Tensor) -> Any:
        """With copies, as the function may change them in place and then be run again."""
        own = iter(row)
        return map_leaves(lambda x: next(own).clone() if isinstance(x, Tensor) else x, self.layout)


class Examples:
    """What `loader(..., alone=True)` gives: batches of one example each, for `backward`."""

    def __init__(self, singles: Iterable[Any]) -> None:
        alike: dict[Hashable, list[tuple[int, Any]]] = {}
        for place, single in enumerate(singles):
            alike.setdefault(_kind(single, place), []).append((place, single))
        self.stacks = [_stack(*zip(*own, strict=True)) for own in alike.values()]

    def __len__(self) -> int:
        return sum(len(stack.places) for stack in self.stacks)

    def __iter__(self) -> Iterator[Any]:
        """In no particular order."""
        for stack in self.stacks:
            for n in range(len(stack.places)):
                yield stack.example(*(x[n] for x in stack.tensors))

    def __contains__(self, key: object) -> bool:
        """Trainer asks whether it has labels to count, and no example's loss may use that count."""
        return False

    def to(self, *args: Any, **kwargs: Any) -> "Examples":
        """As `Tensor.to`."""

        def moved(x: Any) -> Any:
            return x.to(*args, **kwargs) if isinstance(x, Tensor | rnn.PackedSequence) else x

        result = Examples([])
        for stack in self.stacks:
            layout, tensors = map_leaves(moved, stack.layout), list(map(moved, stack.tensors))
            result.stacks.append(replace(stack, layout=layout, tensors=tensors))
        return result


def _kind(value: Any, place: int) -> Hashable:
    """Equal only where nothing but the tensors' values differs."""
    if (parts := parts_of(value)) is not None:
        return type(value), *((key, _kind(part, place)) for key, part in parts.items())
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.shape, value.dtype, value.device
    return repr(value) if isinstance(value, int | float | str | None) else place


def _stack(places: Sequence[int], singles: Sequence[Any]) -> Stack:
    rows = ([x for x in leaves_of(single) if isinstance(x, Tensor)] for single in singles)
    tensors = [torch.stack(column) for column in zip(*rows, strict=True)]
    return Stack(singles[0], tensors, torch.tensor(places, device="cpu"))


def stacks_of(batch: Any) -> list[Stack]:
    """Raises if any part of the batch could carry something from one example to another."""
    if isinstance(batch, Examples):
        return batch.stacks
    leaves = list(leaves_of(batch))
    lengths = [_length(x) for x in leaves if not isinstance(x, bool | str | None)]
    if None in lengths or len(set(lengths)) != 1:
        found = [list(x.shape) if hasattr(x, "shape") else type(x).__name__ for x in leaves]
        raise ValueError(
            f"Each part of the batch must have one row for each example, but they are {found}. "
            "Leave what all examples share to the function, and take ragged examples from "
            "loader(..., alone=True)."
        )
    count = lengths[0] or 0
    if all(isinstance(x, Tensor | bool | str | None) for x in leaves):
        tensors = [x.detach().unsqueeze(1) for x in leaves if isinstance(x, Tensor)]
        return [Stack(batch, tensors, torch.arange(count, device="cpu"))] if count else []
    columns = [_singles(x, count) for x in leaves]
    return Examples(with_leaves(batch, row) for row in zip(*columns, strict=True)).stacks


def _length(x: Any) -> int | None:
    if isinstance(x, rnn.PackedSequence):
        return int(x.batch_sizes[0])
    has_rows = isinstance(x, list | tuple) or getattr(x, "ndim", 0) > 0
    return len(x) if has_rows else None


def _singles(x: Any, count: int) -> list[Any]:
    if isinstance(x, rnn.PackedSequence):
        return [rnn.pack_sequence([own]) for own in rnn.unpack_sequence(x)]
    return [x if isinstance(x, bool | str | None) else x[n : n + 1] for n in range(count)]


class Separator:
    """Runs the function under `vmap` where that works, and otherwise in a loop.

    Both ways give each example's own gradient, so the choice between them tells nothing.
    """

    def __init__(self, recorder: Recorder, most: int | None) -> None:
        self._recorder, self._most = recorder, most
        self._unmappable: set[object] = set()

    def parts(
        self, loss_of: LossOf, stack: Stack, whole: Any, attempt: Callable[[], Any]
    ) -> Iterator[tuple[Part, Tensor]]:
        """Each with its examples' places.

        Args:
            whole: The matrices whose calls are to be kept as calls.
            attempt: Gives the context for a run that may be given up.
        """
        key, recorder = getattr(loss_of, "__code__", type(loss_of)), self._recorder
        copied = sum(p.numel() for p in recorder.replayed)
        most = min(self._most or len(stack.places), max(1, _MAPPED_ELEMENTS // (copied + 1)))
        pending = [stack[n : n + most] for n in range(0, len(stack.places), most)]
        while pending:
            own = pending.pop()
            if key in self._unmappable or not own.tensors:
                yield from self._in_a_loop(loss_of, own)
                continue
            try:
                with attempt():
                    part = self._mapped(loss_of, own, whole)
            except DivergedError as diverged:
                pending += [own[diverged.args[0]], own[~diverged.args[0]]]
            except Exception as error:  # if it is the function's own, the loop raises it again
                _log.info("The examples run in a loop, as vmap cannot run the function: %s", error)
                yield from self._in_a_loop(loss_of, own)
                self._unmappable.add(key)
            else:
                yield part, own.places

    def _mapped(self, loss_of: LossOf, stack: Stack, whole: Any) -> Part:
        recorder, gathering = self._recorder, Gathering(whole)
        layers: dict[Tensor, Any] = {
            block.layer.parameters[0]: block.layer for block in recorder.blocks
        }
        losses, others = mapped_gradients(
            lambda *row: _checked(loss_of(stack.example(*row))),
            stack.tensors,
            recorder.names,
            layers,
            gathering.add,
        )
        gathering.formed += explicit(others)
        return gathering.batch(len(losses)), losses

    def _in_a_loop(self, loss_of: LossOf, stack: Stack) -> Iterator[tuple[Part, Tensor]]:
        parameters = list(self._recorder.names)

        def one(n: int) -> tuple[Tensor, Gradients]:
            loss = _checked(loss_of(stack.example(*(x[n] for x in stack.tensors))))
            if not loss.requires_grad:
                return loss, [None] * len(parameters)
            return loss.detach(), torch.autograd.grad(loss, parameters, allow_unused=True)

        for rows, part in in_groups(one, len(stack.places), parameters):
            yield part, stack.places[rows]


def in_groups(
    one: Callable[[int], tuple[Tensor, Gradients]], count: int, parameters: Sequence[Tensor]
) -> Iterator[tuple[slice, Part]]:
    """`one(n)` gives example n's loss and gradients. They are clipped as many at a time as fit."""
    size = max(1, EXPLICIT_ELEMENTS // sum(p.numel() for p in parameters))
    for start in range(0, count, size):
        losses, rows = zip(*map(one, range(start, min(start + size, count))), strict=True)
        batch = Batch([], len(rows), formed=explicit(stacked(rows, parameters)))
        yield slice(start, start + size), (batch, torch.stack([x.to(losses[0]) for x in losses]))


def _checked(loss: object) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        given = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
        raise ValueError(f"The function must return its one example's loss, a tensor, not {given}.")
    return loss.reshape(())
