"""Takes a batch apart and calls a model on it, whatever containers it comes in."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def call_model(model: nn.Module, inputs: Any) -> Any:
    """A mapping gives the keyword arguments, if `forward` can take it so. All else is one input."""
    if not isinstance(inputs, Mapping):
        return model(inputs)
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return model(inputs)
    return model(**inputs)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the containers, with `function(leaf)` for each leaf.

    A container is a mapping, a tuple, a list, a dataclass, or a plain object that holds a tensor.
    A `PackedSequence` is a leaf, and so is a list or tuple of numbers or strings.
    """
    if (parts := parts_of(value)) is None:
        return function(value)
    return with_parts(value, {key: map_leaves(function, part) for key, part in parts.items()})


def with_parts(value: Any, new: dict[Any, Any]) -> Any:
    """A copy of one container, holding these in place of its `parts_of`."""
    if isinstance(value, list | tuple):
        return (
            type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
        )
    if isinstance(value, Mapping) and not isinstance(value, dict):
        try:  # rather than copied, as a tokenizer's result also holds its text in an attribute
            return type(value)(new)  # type: ignore[call-arg]
        except TypeError:
            return new
    result = copy.copy(value)
    for key, part in new.items():
        if isinstance(result, dict):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # it may be frozen
    return result


def leaves_of(value: Any) -> Iterator[Any]:
    """In the order in which `map_leaves` meets them."""
    if (parts := parts_of(value)) is None:
        yield value
    for part in (parts or {}).values():
        yield from leaves_of(part)


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """A copy of the containers, holding these leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), value)


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or attribute. None for a leaf."""
    if isinstance(value, Tensor | PackedSequence) or callable(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        is_plain = all(isinstance(item, int | float | str | bytes) for item in value)
        return (
            None if is_plain and value and not hasattr(value, "_fields") else dict(enumerate(value))
        )
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    held = getattr(value, "__dict__", {})
    return held if any(isinstance(part, Tensor) for part in held.values()) else None
