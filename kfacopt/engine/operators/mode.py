"""Runs a module's forward within a `TorchFunctionMode` that applies the rules."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt.engine import internals
from kfacopt.engine.hook import Hook
from kfacopt.engine.operators import products, recurrent
from kfacopt.engine.operators.attention import attention
from kfacopt.engine.operators.weights import Source, Weights
from kfacopt.layers.base import Layer
from kfacopt.layers.linear import Linear

_CELLS = {
    "lstm": recurrent.lstm,
    "gru": recurrent.gru,
    "rnn_tanh": recurrent.tanh,
    "rnn_relu": recurrent.relu,
}
_PRODUCTS = "matmul", "linalg_matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"

RULES: dict[str, Callable[..., Any]] = {
    "linear": products.linear,
    **dict.fromkeys(_PRODUCTS, products.matmul),
    "einsum": products.einsum,
    **dict.fromkeys(["grouped_mm", "_grouped_mm"], products.grouped_mm),
    **{f"conv{n}d": products.convolution for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": products.transposed_convolution for n in (1, 2, 3)},
    "embedding": products.embedding,
    "__getitem__": products.index,
    "embedding_bag": products.embedding_bag,
    **{name: partial(recurrent.sequence, cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": partial(recurrent.one_step, cell) for name, cell in _CELLS.items()},
    "multi_head_attention_forward": attention,
}
"""By the function's name, which a tensor's method shares."""

_NAMESAKES = torch.embedding, torch.embedding_bag
"""These take their arguments in another order than those of `torch.nn.functional`."""

_COPIES = {
    *("to", "type", "type_as", "float", "half", "bfloat16", "double", "contiguous", "clone"),
    *("mul", "__mul__", "__rmul__", "div", "__truediv__", "_weight_norm"),
}
"""These give a weight in another precision, or at another scale. It keeps its A and B."""

Attach = Callable[[Layer, Sequence[Tensor], Tensor, Tensor], Tensor]


class _Scope(NamedTuple):
    """One running call of a module."""

    weights: Weights
    saver: object


class Operators(TorchFunctionMode):
    """The `Taps` of one engine, for the outermost running module that has any weight to find.

    A checkpoint runs its function again outside this mode, and that run must save the same tensors.
    So a tap saves its input, and a rule rewrites its function, only where a module within the
    checkpoint would bring the mode back. Elsewhere the tap holds on to its input itself.
    """

    def __init__(self, attach: Attach) -> None:
        super().__init__()
        self.attach = attach
        self._scopes: list[_Scope] = []

    @staticmethod
    @contextmanager
    def around(attach: Attach, weights: Weights) -> Iterator[None]:
        """Look for these weights too, until the module's call ends."""
        running = (mode for mode in internals.function_modes() if isinstance(mode, Operators))
        outer = next((mode for mode in running if mode.attach == attach), None)
        mode = outer or Operators(attach)
        mode._scopes.append(_Scope(weights, internals.saved_tensors_hook()))
        try:
            with nullcontext() if outer else mode:
                yield
        finally:
            mode._scopes.pop()

    @torch.compiler.disable
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_known = name in RULES or name in _COPIES
        if "out" in kwargs or not (
            is_known and torch.is_grad_enabled() and internals.is_torchs_own(func)
        ):
            return func(*args, **kwargs)
        if name in RULES and func not in _NAMESAKES and not internals.is_transformed():
            return RULES[name](self, func, *args, **kwargs)
        result = func(*args, **kwargs)
        for operand in args[: 2 if "mul" in name else 1]:
            source, _ = self._find(operand)
            if source and result is not operand and getattr(result, "shape", None) == operand.shape:
                self._scopes[-1].weights.add(result, source)
        return result

    def note_gathered(self, result: Tensor, stack: Tensor, experts: Tensor) -> None:
        source, _ = self._find(stack)
        if source is not None and source.experts is None:
            self._scopes[-1].weights.add(result, source._replace(experts=experts))

    def _find(self, tensor: object) -> tuple[Source | None, bool]:
        """Its source, and whether a checkpoint's second run would find that as well."""
        for scope in reversed(self._scopes) if isinstance(tensor, Tensor) else ():
            if (source := scope.weights.source_of(tensor)) is not None:  # type: ignore[arg-type]
                repeats = scope.saver is internals.saved_tensors_hook()
                return source if source.layers else None, repeats
        return None, False

    def is_weight(self, tensor: Tensor) -> bool:
        return self._find(tensor)[0] is not None and tensor.dim() > 1

    def may_rewrite(self, *weights: Tensor | None) -> bool:
        return any(source and repeats for source, repeats in map(self._find, weights))

    def product(self, x: Tensor, y: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = (
            bias if bias is not None and bias.dim() == 1 and not self.is_weight(matrix) else matrix
        )
        use, source = self._linear(weight)
        if use is None or source is None or x.shape[:-1] != y.shape[:-1]:
            return y
        if use.is_stack:
            experts = source.experts
            experts = torch.arange(use.groups, device=x.device) if experts is None else experts
            experts = torch.as_tensor(experts, device=x.device).flatten() % use.groups
            if matrix.dim() == 3 and len(x) != len(experts):
                return y
            use.experts = experts.repeat_interleave(x.shape[:-1].numel() // max(len(experts), 1))
        return self.tap(use, x, y, weight)

    def routed_product(self, x: Tensor, y: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
        use, source = self._linear(stack)
        if use is None or source is None or source.experts is not None:
            return y
        use.experts = experts
        return self.tap(use, x, y, stack)

    def later_product(self, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
        if (use := self._linear(matrix)[0]) is None or use.is_stack:
            return y
        use.held = (x,)
        return self.tap(use, x, y, matrix)

    def _linear(self, matrix: Tensor) -> tuple[Any, Source | None]:
        if (source := self._find(matrix)[0]) is None:
            return None, None
        fitting = (x for x in source.layers if x.transposed == source.flipped)
        return copy.copy(next((x for x in fitting if isinstance(x, Linear)), None)), source

    def layer_of(self, weight: Tensor, kind: type[Layer]) -> Layer | None:
        source, _ = self._find(weight)
        if source is None or source.flipped or source.experts is not None:
            return None
        return copy.copy(next((x for x in source.layers if isinstance(x, kind)), None))

    def tap(self, use: Layer, x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        source, repeats = self._find(weight)
        if source is None or x.layout != torch.strided or x.is_nested:
            return y
        if not (repeats or use.held or use.weight is None):
            use.held = use.capture(x.detach(), y)
        return self.attach(use, [x], y, source.live)


class TracedOperators(TorchFunctionMode):
    """As much of `Operators` as `torch.compile` can trace: it knows a weight only by identity."""

    def __init__(self, product: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._product = product

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return attention(self, func, *args, **kwargs)
        if func is F.linear:  # from the mode of another optimizer on the same module
            return products.linear(self, func, *args, **kwargs)
        return func(*args, **kwargs)

    def may_rewrite(self, *weights: Tensor | None) -> bool:
        return True

    def product(self, x: Tensor, y: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._product(x, y, matrix, bias)


class Within:
    """Runs a module within the context that the hook gives, if it gives one.

    A pair of hooks could not do this, as torch skips the second after an interrupt.
    """

    def __init__(self, context: Hook) -> None:
        self._context = context

    @internals.never_compiled_alone
    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        context = self._context() if torch.is_grad_enabled() else None
        if context is None:
            return forward(*args, **kwargs)
        with context:
            return forward(*args, **kwargs)
