"""Joins single examples into a batch, and takes a batch apart again, with nothing shared."""

import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils import rnn

from kfacopt.containers import leaves_of, map_leaves, parts_of, with_leaves, with_parts


@dataclass(frozen=True)
class Stack:
    """A stack holds batches of one example that differ only in their tensors' values."""

    layout: Any
    """One of those batches, for its containers and constants."""
    tensors: Sequence[Tensor]
    """Their tensors, stacked along a new first axis."""
    indices: Tensor
    """Where each example is in the whole batch."""

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Tensor | slice) -> "Stack":
        return Stack(self.layout, [x[rows] for x in self.tensors], self.indices[rows])

    def example(self, *row: Tensor) -> Any:
        """Return the layout with copies of these tensors, as `loss_of` may change them in place."""
        remaining = iter(row)
        return map_leaves(
            lambda x: next(remaining).clone() if isinstance(x, Tensor) else x, self.layout
        )

    def to(self, *args: Any, **kwargs: Any) -> "Stack":
        def move_packed(x: Any) -> Any:
            return x.to(*args, **kwargs) if isinstance(x, rnn.PackedSequence) else x

        tensors = [x.to(*args, **kwargs) for x in self.tensors]
        return Stack(map_leaves(move_packed, self.layout), tensors, self.indices)


class Examples:
    """This holds a batch, or a part of one, whose examples are not joined into one tensor."""

    def __init__(self, singles: Iterable[Any]) -> None:
        """Group `singles`, which are batches of one example each, into stacks."""
        by_structure: dict[Hashable, dict[int, Any]] = {}
        for index, single in enumerate(singles):
            by_structure.setdefault(_structure(single), {})[index] = single
        self.stacks: list[Stack] = []
        for members in by_structure.values():
            rows = ([x for x in leaves_of(y) if isinstance(x, Tensor)] for y in members.values())
            tensors = [torch.stack(column) for column in zip(*rows, strict=True)]
            indices = torch.tensor(list(members), device="cpu")
            self.stacks.append(Stack(members[min(members)], tensors, indices))

    def __len__(self) -> int:
        return sum(map(len, self.stacks))

    def __iter__(self) -> Iterator[Any]:
        by_index = {
            index: stack.example(*(x[row] for x in stack.tensors))
            for stack in self.stacks
            for row, index in enumerate(stack.indices.tolist())
        }
        return (by_index[index] for index in range(len(by_index)))

    def __contains__(self, key: object) -> bool:
        """Return False. Trainer looks for labels to count, and no loss may use that count."""
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"These examples are kept apart, since padding one by another would leak, so they have "
            f"no {name!r}. Pass them to backward as they are, and do the rest within loss_of."
        )

    def to(self, *args: Any, **kwargs: Any) -> "Examples":
        """Move or cast the tensors, as `Tensor.to` does."""
        moved = Examples([])
        moved.stacks = [stack.to(*args, **kwargs) for stack in self.stacks]
        return moved


def join_examples(singles: Sequence[Any], template: Any) -> Any:
    """Return one batch in the containers of `template`, which is a single example as well.

    A part is an ordinary tensor or list if it has the template's structure in every example, and
    `Examples` otherwise. Either way `stacks_of` gives back exactly what went in.
    """
    if (parts := _safe_parts(template)) is not None:
        others = [_safe_parts(x) or {} if type(x) is type(template) else {} for x in singles]
        if all(list(other) == list(parts) for other in others):
            columns = {key: join_examples([x[key] for x in others], parts[key]) for key in parts}
            return with_parts(template, columns)
    elif _is_list_of_one(template) and all(map(_is_list_of_one, singles)):
        return type(template)(item for (item,) in singles)
    elif _is_array_of_one(template) and all(_is_array_of_one(x, template) for x in singles):
        return sys.modules["numpy"].concatenate([template[:0], *singles])
    elif {_structure(template), *map(_structure, singles)} == {_structure(template)}:
        if isinstance(template, Tensor) and template.shape[:1] == (1,):
            return torch.cat([template[:0], *singles])
        if _is_constant(template):
            return template
    return Examples(singles)


def stacks_of(batch: Any) -> list[Stack]:
    """Return a batch's examples. Raise if any part of it could carry one to another."""
    if isinstance(batch, Examples):
        return batch.stacks
    leaves = list(leaves_of(batch))
    lengths = {_row_count(x) for x in leaves if not _is_constant(x)}
    if None in lengths or len(lengths) > 1:
        shapes = [list(x.shape) if hasattr(x, "shape") else type(x).__name__ for x in leaves]
        raise ValueError(
            f"Each part of the batch must have one row for each example, but they are {shapes}. "
            "Leave what all examples share to loss_of, and take ragged ones from the loader."
        )
    if not (count := next(iter(lengths), 0)):
        return []
    if all(isinstance(x, Tensor) or _is_constant(x) for x in leaves):
        tensors = [x.detach().unsqueeze(1) for x in leaves if isinstance(x, Tensor)]
        return [Stack(batch, tensors, torch.arange(count, device="cpu"))]
    columns = [_split_rows(x, count) for x in leaves]
    return Examples(with_leaves(batch, row) for row in zip(*columns, strict=True)).stacks


def _is_constant(leaf: Any) -> bool:
    return isinstance(leaf, bool | str | None)


def _is_list_of_one(value: Any) -> bool:
    return type(value) in (list, tuple) and parts_of(value) is None and len(value) == 1


def _is_array_of_one(value: Any, like: Any = None) -> bool:
    """Return whether it is a NumPy array of one row, with the shape and dtype of `like`."""
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    like = value if like is None else like
    return bool(value.shape[:1] == (1,) and (value.shape, value.dtype) == (like.shape, like.dtype))


def _safe_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return `parts_of(value)`, unless a copy would also take along attributes of that example."""
    if (parts := parts_of(value)) is None:
        return None
    is_rebuilt = isinstance(value, Mapping) and not isinstance(value, dict)
    return parts if is_rebuilt or set(getattr(value, "__dict__", ())) <= set(parts) else None


def _structure(value: Any) -> Hashable:
    """Return a key that two examples share only if nothing but their tensors' values differs."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.shape, value.dtype, value.device
    if (parts := _safe_parts(value)) is not None:
        return type(value), *((key, _structure(part)) for key, part in parts.items())
    return repr(value) if isinstance(value, int | float | str | None) else object()


def _row_count(leaf: Any) -> int | None:
    if isinstance(leaf, rnn.PackedSequence):
        return int(leaf.batch_sizes[0])
    has_rows = isinstance(leaf, list | tuple | Examples) or getattr(leaf, "ndim", 0) > 0
    return len(leaf) if has_rows else None


def _split_rows(leaf: Any, count: int) -> list[Any]:
    if isinstance(leaf, Examples):
        return list(leaf)
    if isinstance(leaf, rnn.PackedSequence):
        return [rnn.pack_sequence([sequence]) for sequence in rnn.unpack_sequence(leaf)]
    return [leaf if _is_constant(leaf) else leaf[n : n + 1] for n in range(count)]
