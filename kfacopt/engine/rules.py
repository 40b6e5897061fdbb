"""The rules that show a weight's product in each torch function.

A rule stands in for one function. It is called as `rule(mode, function, *args, **kwargs)`, and
returns what the function would have, after showing the mode each product with a weight.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.engine import recurrent
from kfacopt.engine.mode import ProductMode
from kfacopt.layers.base import Layer
from kfacopt.layers.convolution import Convolution, Geometry, TransposedConvolution
from kfacopt.layers.embedding import Bag, Embedding

Function = Callable[..., Any]

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def linear(
    mode: ProductMode,
    function: Function,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
) -> Tensor:
    return mode.product(input, function(input, weight, bias), weight, bias)


def matmul(mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Tap a function that multiplies its last two arguments, and perhaps adds a first."""
    y: Tensor = function(*args, **kwargs)
    if len(args) < 2 or not all(map(torch.is_tensor, (*args, y))):
        return y
    left, right = args[-2:]
    if mode.is_weight(left) == mode.is_weight(right):  # a product of two weights has no samples
        return y
    if mode.is_weight(right):
        return _broadcast_product(mode, left, y, right.mT)
    if right.dim() > 1:
        return _broadcast_product(mode, right.mT, y.mT, left).mT
    return _broadcast_product(mode, right, y, left)


def _broadcast_product(mode: ProductMode, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
    """Tap a product as matmul broadcasts it: a stack lines up with the third axis from the end."""
    if matrix.dim() == 2:
        return mode.product(x, y, matrix)
    if matrix.dim() > 3 or x.dim() == 1:
        return y
    x = x.expand(*y.shape[:-1], x.shape[-1])
    return mode.product(x.movedim(-3, 0), y.movedim(-3, 0), matrix).movedim(0, -3)


def einsum(mode: ProductMode, function: Function, /, *args: Any) -> Tensor:
    """Tap an einsum of two operands, one of them a matrix or a stack, that sums over one axis."""
    y: Tensor = function(*args)
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not (isinstance(equation, str) and "->" in equation and equation.count(",") == 1):
        return y
    if sum(map(mode.is_weight, operands)) != 1:
        return y
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    first, second, result = map(_axes, terms, (*operands, y))
    (weight_axes, matrix), (input_axes, x) = sorted(
        zip((first, second), operands, strict=True), key=lambda pair: not mode.is_weight(pair[1])
    )
    summed = [a for a in weight_axes if a in input_axes and a not in result]
    made = [a for a in weight_axes if a in result and a not in input_axes]
    stacked = [a for a in weight_axes if a in input_axes and a in result]
    rest = [a for a in result if a not in weight_axes]
    has_no_other_axes = len(weight_axes) == len(set(weight_axes)) == 2 + len(stacked)
    is_plain = len(summed) == len(made) == 1 and has_no_other_axes
    if not (is_plain and sorted(input_axes) == sorted(stacked + rest + summed)):
        return y
    order = [result.index(a) for a in stacked + rest + made]
    x = x.permute([input_axes.index(a) for a in stacked + rest + summed])
    matrix = matrix.permute([weight_axes.index(a) for a in stacked + made + summed])
    return mode.product(x, y.permute(order), matrix).movedim(list(range(len(order))), order)


def _axes(term: str, tensor: Tensor) -> list[str]:
    """Return a name for each axis. Those of an ellipsis are numbered from the right."""
    before, dots, after = term.partition("...")
    count = tensor.dim() - len(before + after) if dots else 0
    return [*before, *map(str, range(-count, 0)), *after]


def grouped_mm(mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Tap a grouped product. Its rows are sorted by expert, and `offs` says where each ends."""
    y: Tensor = function(*args, **kwargs)
    if len(args) < 2 or args[1].dim() != 3:
        return y
    x, stack, ends = args[0], args[1].mT, args[2] if len(args) > 2 else kwargs.get("offs")
    if ends is None:
        return mode.product(x, y, stack)
    experts = torch.bucketize(torch.arange(len(x), device=x.device), ends.long(), right=True)
    return mode.routed_product(x, y, stack, experts) if x.dim() == 2 else y


def convolution(
    kind: type[Layer], mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any
) -> Tensor:
    last = ("output_padding", "groups", "dilation") if kind.transposed else ("dilation", "groups")
    names = "input", "weight", "bias", "stride", "padding", *last
    y, given = function(*args, **kwargs), _named(names, args, kwargs)
    x, weight = given.pop("input"), given.pop("weight")
    use: Any = mode.layer_of(weight, kind)
    if use is None or use.groups != given.get("groups", 1):
        return y
    given.pop("bias", None)
    use.geometry = Geometry.of(weight.shape[2:], **given)
    return mode.tap(use, x, y, weight)


def embedding(mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    y, given = function(*args, **kwargs), _named(("input", "weight", "padding_idx"), args, kwargs)
    use: Any = mode.layer_of(weight := given["weight"], Embedding)
    if use is None:
        return y
    padding = given.get("padding_idx")
    use.padding_idx = None if padding is None else padding % len(weight)
    return mode.tap(use, given["input"], y, weight)


def index(mode: ProductMode, function: Function, /, weight: Tensor, ids: Any) -> Tensor:
    """Tap `weight[ids]`, which looks up embeddings or picks a matrix of a stack for each row."""
    y: Tensor = function(weight, ids)
    if not (isinstance(ids, Tensor) and ids.dtype in (torch.long, torch.int) and ids.dim()):
        return y
    if weight.dim() == 3 and ids.dim() == 1:
        mode.note_gathered(y, weight, ids)
    use: Any = mode.layer_of(weight, Embedding)
    if use is None:
        return y
    use.padding_idx = None
    return mode.tap(use, ids.to(y.device) % len(weight), y, weight)


def embedding_bag(mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    """Tap `F.embedding_bag`, which passes on all but its first two arguments by name."""
    y, given = function(*args, **kwargs), _named(("input", "weight"), args, kwargs)
    ids, weight = given["input"], given["weight"]
    if ids.is_nested or (table := mode.layer_of(weight, Embedding)) is None:
        return y
    return mode.tap(Bag(table, weight, y, **{"ids": ids, **kwargs}), ids.flatten(), y, weight)


def _named(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


def attention(mode: ProductMode, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Tap the projections outside the function, and give it identity matrices in their place.

    That costs more products, but leaves masks, dropout and the choice of kernel to torch.
    """
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    if not mode.may_rewrite(*[given[key] for key in given if "_proj_" in key]):
        return function(*args, **kwargs)

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return mode.product(x, F.linear(x, weight, bias), weight, bias)

    inputs, bias = [given[key] for key in ("query", "key", "value")], given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{x}_proj_weight"] for x in "qkv"]
        q, k, v = map(project, inputs, weights, [None] * 3 if bias is None else bias.chunk(3))
    else:
        # Each distinct input meets the whole matrix; the thirds it does not use get B = 0.
        whole: list[Tensor] = []
        for x in inputs:
            same = [y for other, y in zip(inputs, whole, strict=False) if other is x]
            whole.append(same[0] if same else project(x, given["in_proj_weight"], bias))
        q, k, v = (y.chunk(3, dim=-1)[third] for third, y in enumerate(whole))
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    bare: dict[str, Any] = {f"{x}_proj_weight": identity for x in ("q", "k", "v", "out")}
    bare |= {
        "query": q,
        "key": k,
        "value": v,
        "in_proj_weight": None,
        "in_proj_bias": None,
        "out_proj_bias": None,
        "use_separate_proj_weight": True,
    }
    attended, scores = function(**(given | bare))
    return project(attended, given["out_proj_weight"], given["out_proj_bias"]), scores


_CELLS = {
    "lstm": recurrent.lstm,
    "gru": recurrent.gru,
    "rnn_tanh": recurrent.tanh,
    "rnn_relu": recurrent.relu,
}
_PRODUCTS = "matmul", "linalg_matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"

RULES: dict[str, Function] = {
    "linear": linear,
    **dict.fromkeys(_PRODUCTS, matmul),
    "einsum": einsum,
    **dict.fromkeys(["grouped_mm", "_grouped_mm"], grouped_mm),
    **{f"conv{n}d": partial(convolution, Convolution) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": partial(convolution, TransposedConvolution) for n in (1, 2, 3)},
    "embedding": embedding,
    "__getitem__": index,
    "embedding_bag": embedding_bag,
    **{name: partial(recurrent.sequence, cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": partial(recurrent.one_step, cell) for name, cell in _CELLS.items()},
    "multi_head_attention_forward": attention,
}
"""The rule for each function, by its name, which the tensor method shares."""
