"""Things of one kind are worked on together, in batches of bounded size."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

BATCH_ELEMENTS = 2**24
"""The most entries in a batch of several items, which bounds its temporary memory."""


def alike(
    items: Iterable[_Item], kind: Callable[[_Item], Hashable], size: Callable[[_Item], int]
) -> Iterator[list[_Item]]:
    """The items in lists of one kind, in an order that is the same on every rank."""
    by_kind: dict[Hashable, list[_Item]] = {}
    for item in items:
        by_kind.setdefault(kind(item), []).append(item)
    for first, *others in by_kind.values():
        batch, total = [first], size(first)
        for item in others:
            total += size(item)
            if total > BATCH_ELEMENTS:
                yield batch
                batch, total = [], size(item)
            batch.append(item)
        yield batch
