"""The rules for matrix products, convolutions and look-ups. Each runs its function unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kfacopt.engine.operators.taps import Products, Taps
from kfacopt.layers.convolution import Convolution, Geometry, TransposedConvolution
from kfacopt.layers.embedding import Bag, Embedding

Function = Callable[..., Any]


def linear(
    taps: Products, function: Function, /, input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    return taps.product(input, function(input, weight, bias), weight, bias)


def matmul(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """For each function that multiplies its last two arguments, and perhaps adds a first."""
    y: Tensor = function(*args, **kwargs)
    if len(args) < 2 or not all(map(torch.is_tensor, (*args, y))):
        return y
    left, right = args[-2:]
    if taps.is_weight(left) == taps.is_weight(right):  # of two, neither has a batch for its rows
        return y
    if taps.is_weight(right):
        return _times(taps, left, y, right.mT)
    return (
        _times(taps, right.mT, y.mT, left).mT if right.dim() > 1 else _times(taps, right, y, left)
    )


def _times(taps: Taps, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
    """`product`, as matmul broadcasts: a stack lines up with the third axis from the end."""
    if matrix.dim() == 2:
        return taps.product(x, y, matrix)
    if matrix.dim() > 3 or x.dim() == 1:
        return y
    x = x.expand(*y.shape[:-1], x.shape[-1])
    return taps.product(x.movedim(-3, 0), y.movedim(-3, 0), matrix).movedim(0, -3)


def einsum(taps: Taps, function: Function, /, *args: Any) -> Tensor:
    """Of two operands, one of them a matrix or a stack, with one axis summed over."""
    y: Tensor = function(*args)
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not (isinstance(equation, str) and "->" in equation and equation.count(",") == 1):
        return y
    if sum(map(taps.is_weight, operands)) != 1:
        return y
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    first, second, result = map(_axes, terms, (*operands, y))
    (own, matrix), (other, x) = sorted(
        zip((first, second), operands, strict=True), key=lambda pair: not taps.is_weight(pair[1])
    )
    summed = [a for a in own if a in other and a not in result]
    made = [a for a in own if a in result and a not in other]
    stacked = [a for a in own if a in other and a in result]
    rest = [a for a in result if a not in own]
    is_plain = len(summed) == len(made) == 1 and len(own) == len(set(own)) == 2 + len(stacked)
    if not (is_plain and sorted(other) == sorted(stacked + rest + summed)):
        return y
    order = [result.index(a) for a in stacked + rest + made]
    x = x.permute([other.index(a) for a in stacked + rest + summed])
    matrix = matrix.permute([own.index(a) for a in stacked + made + summed])
    return taps.product(x, y.permute(order), matrix).movedim(list(range(len(order))), order)


def _axes(term: str, tensor: Tensor) -> list[str]:
    """A name for each axis. Those of an ellipsis are numbered from the right."""
    before, dots, after = term.partition("...")
    count = tensor.dim() - len(before + after) if dots else 0
    return [*before, *map(str, range(-count, 0)), *after]


def grouped_mm(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Rows sorted by expert, with the offset at which each expert's end."""
    y: Tensor = function(*args, **kwargs)
    if len(args) < 2 or args[1].dim() != 3:
        return y
    x, stack, ends = args[0], args[1].mT, args[2] if len(args) > 2 else kwargs.get("offs")
    if ends is None:
        return taps.product(x, y, stack)
    experts = torch.bucketize(torch.arange(len(x), device=x.device), ends.long(), right=True)
    return taps.routed_product(x, y, stack, experts) if x.dim() == 2 else y


def convolution(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    names = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
    return _slide(taps, Convolution, function(*args, **kwargs), _named(names, args, kwargs))


def transposed_convolution(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    names = "input", "weight", "bias", "stride", "padding", "output_padding", "groups", "dilation"
    y = function(*args, **kwargs)
    return _slide(taps, TransposedConvolution, y, _named(names, args, kwargs))


def _slide(taps: Taps, kind: Any, y: Tensor, given: dict[str, Any]) -> Tensor:
    x, weight = given.pop("input"), given.pop("weight")
    use: Any = taps.layer_of(weight, kind)
    if use is None or use.groups != given.get("groups", 1):
        return y
    given.pop("bias", None)
    use.geometry = Geometry.of(weight.shape[2:], **given)
    return taps.tap(use, x, y, weight)


def embedding(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    y, given = function(*args, **kwargs), _named(("input", "weight", "padding_idx"), args, kwargs)
    use: Any = taps.layer_of(weight := given["weight"], Embedding)
    if use is None:
        return y
    padding = given.get("padding_idx")
    use.padding_idx = None if padding is None else padding % len(weight)
    return taps.tap(use, given["input"], y, weight)


def index(taps: Taps, function: Function, /, weight: Tensor, ids: Any) -> Tensor:
    """`weight[ids]` is a look-up in an embedding, or picks a matrix of a stack for each row."""
    y: Tensor = function(weight, ids)
    if not (isinstance(ids, Tensor) and ids.dtype in (torch.long, torch.int) and ids.dim()):
        return y
    if weight.dim() == 3 and ids.dim() == 1:
        taps.note_gathered(y, weight, ids)
    use: Any = taps.layer_of(weight, Embedding)
    if use is None:
        return y
    use.padding_idx = None
    return taps.tap(use, ids.to(y.device) % len(weight), y, weight)


def embedding_bag(taps: Taps, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """torch's function hands all but its first two arguments on by name."""
    y, given = function(*args, **kwargs), _named(("input", "weight"), args, kwargs)
    ids, weight = given["input"], given["weight"]
    if ids.is_nested or (table := taps.layer_of(weight, Embedding)) is None:
        return y
    return taps.tap(Bag(table, weight, y, **{"ids": ids, **kwargs}), ids.flatten(), y, weight)


def _named(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs
