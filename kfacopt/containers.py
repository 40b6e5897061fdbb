"""Finds and replaces the tensors in whatever a model takes or returns."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Parts = Callable[[Any], Mapping[Any, Any] | None]
"""A function that returns a container's contents, or None for a leaf."""


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call the model on `inputs`. A mapping gives keyword arguments if `forward` takes them."""
    if not isinstance(inputs, Mapping):
        return model(inputs)
    try:
        inspect.signature(model.forward).bind(**inputs)
    except TypeError:
        return model(inputs)
    return model(**inputs)


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """Return a container's contents by key, index or attribute, or None for a leaf."""
    if isinstance(value, Tensor | PackedSequence) or callable(value):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        is_plain = all(isinstance(item, int | float | str | bytes) for item in value)
        is_leaf = is_plain and value and not hasattr(value, "_fields")
        return None if is_leaf else dict(enumerate(value))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    held = getattr(value, "__dict__", {})
    return held if any(isinstance(part, Tensor) for part in held.values()) else None


def nested_parts(value: Any) -> Mapping[Any, Any] | None:
    """Return the contents of a dict, list or tuple. Any other object is a leaf, and gives None."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else None


def map_leaves(function: Callable[[Any], Any], value: Any, parts_of: Parts = parts_of) -> Any:
    """Return a copy of the containers, with `function(leaf)` in place of each leaf.

    A container is a mapping, a tuple, a list, a dataclass, or a plain object that holds a tensor.
    A `PackedSequence` is a leaf, and so is a list or tuple of numbers or strings.
    """
    if (parts := parts_of(value)) is None:
        return function(value)
    mapped = {key: map_leaves(function, part, parts_of) for key, part in parts.items()}
    return with_parts(value, mapped)


def with_parts(value: Any, new: dict[Any, Any]) -> Any:
    """Return a copy of one container that holds `new` in place of its contents."""
    if isinstance(value, list | tuple):
        is_named = hasattr(value, "_fields")
        return type(value)(*new.values()) if is_named else type(value)(new.values())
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


def leaves_of(value: Any, parts_of: Parts = parts_of) -> Iterator[Any]:
    """Yield the leaves in the order in which `map_leaves` visits them."""
    if (parts := parts_of(value)) is None:
        yield value
    for part in (parts or {}).values():
        yield from leaves_of(part, parts_of)


def with_leaves(value: Any, leaves: Iterable[Any]) -> Any:
    """Return a copy of the containers that holds these leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), value)


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(logits := getattr(value, "logits", None), Tensor):
        yield logits


def logits_in(output: object) -> Tensor | None:
    """Return the output's `logits`, or the output itself. A scalar is a loss, and gives None."""
    if isinstance(output, Mapping):  # diffusers calls them the sample
        output = output.get("logits", output.get("sample"))
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, Tensor) and logits.dim() else None


def masked_positions(inputs: object) -> Tensor | None:
    """Return where Hugging Face's `attention_mask` is zero, `[N, T]`, if the inputs have one."""
    if isinstance(inputs, Mapping):
        mask = inputs.get("attention_mask")
        return mask == 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None
    for item in inputs if isinstance(inputs, tuple) else ():
        if (mask := masked_positions(item)) is not None:
            return mask
    return None


def is_more_than_a_loss(output: object) -> bool:
    """Return whether a non-scalar output needs a gradient. Lightning's step gives only a loss."""
    return any(tensor.dim() > 0 and tensor.requires_grad for tensor in tensors_in(output))
