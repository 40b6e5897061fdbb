"""Finds a weight by the operation that uses it, where its module's class does not tell."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kfacopt import internals
from kfacopt.layers.base import Layer
from kfacopt.layers.linear import Linear

_OTHER_ARGUMENT_ORDER = torch.embedding, torch.embedding_bag
"""These take their arguments in another order than those of `torch.nn.functional`."""

_COPIES = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone"),
    *("mul", "__mul__", "__rmul__", "div", "__truediv__", "_weight_norm"),
}
"""These functions only cast or rescale a weight, so their result is tapped as the weight is."""


class Origin(NamedTuple):
    """An origin says which parameter a tensor is a view or a copy of."""

    layers: Sequence[Layer]
    """The layers that may describe a use. Empty where the module's output is tapped instead."""
    live: Tensor
    """What the module holds as the layers' first parameter."""
    flipped: bool = False
    """Whether the tensor has that parameter's last two axes swapped."""
    experts: Tensor | int | None = None
    """The indices of the experts that the tensor holds, or None for the whole stack."""
    first_expert: int = 0
    """Under expert parallelism, the index of the first expert that this rank holds."""


class Weights:
    """These are the weights to look for while one module runs. A view is known by its strides.

    Args:
        sought: Each layer, with the parameter that stands for its first one now, if any does.
        called: Parameters that are tapped at the module's output instead.
    """

    def __init__(
        self,
        module: nn.Module,
        sought: Iterable[tuple[Layer, Tensor | None]],
        called: Iterable[Tensor],
    ) -> None:
        self._known: dict[int, tuple[Tensor, Origin]] = {}
        # torch's older weight norm and spectral norm, and pruning, have computed it by now.
        computed: Any = vars(module).get("weight")
        for layer, live in sought:
            if live is not None:
                known = self.origin_of(live)
                self.add(live, origin := Origin([*(known.layers if known else ()), layer], live))
                if layer.module is module and getattr(computed, "shape", None) == live.shape:
                    self.add(computed, origin)
                if layer.is_stack and hasattr(live, "to_local"):
                    self._add_local_experts(live, origin)
        for live in called:  # a stack's module may be tapped as well, to be replayed
            if not any(layer.is_stack for layer in getattr(self.origin_of(live), "layers", ())):
                self.add(live, Origin([], live))

    def add(self, tensor: Tensor, origin: Origin) -> None:
        self._known[id(tensor)] = tensor, origin

    @torch.no_grad()
    def _add_local_experts(self, stack: Any, origin: Origin) -> None:
        offsets, sizes = internals.local_extent(stack)
        if sizes[1:] == stack.shape[1:]:
            base = internals.view_base(local := stack.to_local())
            key = id(local if base is None else base)  # what the model's own `to_local()` views
            self._known[key] = local, origin._replace(first_expert=offsets[0])

    def origin_of(self, tensor: Tensor) -> Origin | None:
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        base, origin = self._known.get(id(internals.view_base(tensor)), (None, None))
        if base is None or origin is None or tensor.dim() < 2:
            return None
        offset, experts = int(tensor.storage_offset() - base.storage_offset()), origin.experts
        layout, whole = _layout(tensor), _layout(base)
        if (tensor.dim(), base.dim()) == (2, 3) and experts is None and base.stride(0):
            (experts, offset), whole = divmod(offset, base.stride(0)), whole[1:]
        if offset or layout not in (whole, [*whole[:-2], *whole[:-3:-1]]):
            return None
        return origin._replace(flipped=origin.flipped != (layout != whole), experts=experts)


def _layout(x: Tensor) -> list[tuple[int, int]]:
    """Return each axis's length and stride. The stride of an axis of length 1 is ignored."""
    return [(n, stride * (n > 1)) for n, stride in zip(x.shape, x.stride(), strict=True)]


class _Scope(NamedTuple):
    """A scope is one running call of a module."""

    weights: Weights
    checkpoint: object


class ProductMode(TorchFunctionMode):
    """This mode taps the products with the weights that the running modules look for.

    A checkpoint runs its function again outside this mode, and that run must save the same tensors.
    So a tap saves its input, and a rule rewrites its function, only where a module within the
    checkpoint would bring the mode back. Elsewhere the tap holds on to its input itself.
    """

    def __init__(
        self, rules: Mapping[str, Callable[..., Any]], attach: Callable[..., Tensor]
    ) -> None:
        super().__init__()
        self._rules, self._attach = rules, attach
        self._scopes: list[_Scope] = []

    @contextmanager
    def seeking(self, weights: Weights) -> Iterator[None]:
        """Look for these weights too, until the module's call ends."""
        self._scopes.append(_Scope(weights, internals.running_checkpoint()))
        try:
            yield
        finally:
            self._scopes.pop()

    @torch.compiler.disable
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_known = (name in self._rules or name in _COPIES) and _is_torch_function(func)
        if "out" in kwargs or not (is_known and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        has_rule = name in self._rules and func not in _OTHER_ARGUMENT_ORDER
        if has_rule and not internals.is_within_torch_func():
            return self._rules[name](self, func, *args, **kwargs)
        result = func(*args, **kwargs)
        for operand in args[: 2 if "mul" in name else 1]:
            origin, _ = self._find(operand)
            if origin and result is not operand and getattr(result, "shape", None) == operand.shape:
                self._scopes[-1].weights.add(result, origin)
        return result

    def note_gathered(self, result: Tensor, stack: Tensor, experts: Tensor) -> None:
        """Note that the result is `stack[experts]`, and may yet be multiplied."""
        origin, _ = self._find(stack)
        if origin is not None and origin.experts is None:
            self._scopes[-1].weights.add(result, origin._replace(experts=experts))

    def _find(self, tensor: object) -> tuple[Origin | None, bool]:
        """Return the tensor's origin, and whether a checkpoint's second run would find it too."""
        for scope in reversed(self._scopes) if isinstance(tensor, Tensor) else ():
            if (origin := scope.weights.origin_of(tensor)) is not None:  # type: ignore[arg-type]
                repeats = scope.checkpoint is internals.running_checkpoint()
                return origin if origin.layers else None, repeats
        return None, False

    def is_weight(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a matrix or a stack that is looked for, or made of one."""
        return self._find(tensor)[0] is not None and tensor.dim() > 1

    def may_rewrite(self, *weights: Tensor | None) -> bool:
        """Return whether a function of these weights may be split up to expose its products."""
        return any(origin and repeats for origin, repeats in map(self._find, weights))

    def product(self, x: Tensor, y: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return what to use in place of `y = x matrixᵀ + bias`, which is y for any other matrix.

        x is `[..., I]` and y `[..., O]`. A matrix of `[S, O, I]` goes with a first axis of S.
        """
        weight = matrix
        if bias is not None and bias.dim() == 1 and not self.is_weight(matrix):
            weight = bias
        use, origin = self._linear(weight)
        if use is None or origin is None or x.shape[:-1] != y.shape[:-1]:
            return y
        if use.is_stack:
            experts = origin.experts
            experts = torch.arange(len(matrix), device=x.device) if experts is None else experts
            experts = torch.as_tensor(experts, device=x.device).flatten() + origin.first_expert
            experts = experts % use.groups
            if matrix.dim() == 3 and len(x) != len(experts):
                return y
            use.experts = experts.repeat_interleave(x.shape[:-1].numel() // max(len(experts), 1))
        return self.tap(use, x, y, weight)

    def routed_product(self, x: Tensor, y: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
        """Tap y like `product`, where row r of x, `[R, I]`, met matrix `experts[r]`."""
        use, origin = self._linear(stack)
        if use is None or origin is None or origin.experts is not None:
            return y
        use.experts = (experts + origin.first_expert).where(experts < len(stack), use.groups)
        return self.tap(use, x, y, stack)

    def later_product(self, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
        """Tap y like `product`, for an x that is yet to be filled in."""
        if (use := self._linear(matrix)[0]) is None or use.is_stack:
            return y
        use.held = (x,)
        return self.tap(use, x, y, matrix)

    def _linear(self, matrix: Tensor) -> tuple[Any, Origin | None]:
        if (origin := self._find(matrix)[0]) is None:
            return None, None
        fitting = (x for x in origin.layers if x.transposed == origin.flipped)
        return copy.copy(next((x for x in fitting if isinstance(x, Linear)), None)), origin

    def layer_of(self, weight: Tensor, kind: type[Layer]) -> Layer | None:
        """Return a copy of the weight's layer of this kind, if `weight` is all of its matrix."""
        origin, _ = self._find(weight)
        if origin is None or origin.flipped or origin.experts is not None:
            return None
        return copy.copy(next((x for x in origin.layers if isinstance(x, kind)), None))

    def tap(self, use: Layer, x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """Return what to use in place of y, for a layer from `layer_of`."""
        origin, repeats = self._find(weight)
        if origin is None or x.layout != torch.strided or x.is_nested:
            return y
        if not (repeats or use.held or use.weight is None):
            use.held = use.capture(x.detach(), y)
        return self._attach(origin.live, use, [x], y)


def _is_torch_function(function: object) -> bool:
    """Return whether it is a function or a method of torch's, and no operator from `torch.ops`."""
    module = getattr(function, "__module__", None) or "torch"
    return module.startswith("torch") and not isinstance(function, type(torch.ops.aten.mm))
