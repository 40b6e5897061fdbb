"""Each example's gradient, from a function that only ever sees one example.

The forward runs under `torch.vmap`, which keeps the examples apart. One ordinary backward pass then
gives A and B for the common products, and for any other use of a parameter, its gradient in a copy
that each example has to itself.
"""

import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt import internals
from kfacopt.engine.tap import Tap
from kfacopt.isolation import host_random_states
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call
from kfacopt.layers.convolution import Convolution, Geometry
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.linear import Linear, TransposedLinear

_VIEWS = "T", "mT", "H", "mH", "real"
"""The attributes of a tensor that its gradient passes through."""
_QUERIES = "size", "dim", "numel", "__len__"
_GRADIENT_COPIES = 3
"""How many tensors of a parameter's size an example holds, for each use that no rule knows."""
_DRAWS = re.compile("rand|bernoulli|multinomial|uniform_|normal_?$|exponential_|poisson$")


class DivergedError(Exception):
    """The examples take different branches. `args[0]`, `[N]`, says which each takes."""


class TooLargeError(Exception):
    """The examples are too many to run at once. Each has made `args[0]` numbers so far."""


def mapped_gradients(
    loss_of: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    parameters: Collection[Tensor],
    layers: Mapping[Tensor, Layer],
    receive: Callable[[Call], None],
    limit: int,
) -> tuple[Tensor, dict[Tensor, Tensor], int]:
    """Run the function on every example, and send its losses backward.

    It raises whatever `vmap` does, if it cannot run the function.

    Args:
        loss_of: Gives a scalar from one row of each of the `tensors`.
        layers: The known layers, by weight. A known layer's bias is a column of its matrix.
        receive: Is given each call as the backward pass reaches it. Row n is example n.
        limit: The most numbers that several examples may make together.

    Returns:
        The `[N]` losses, the part of each parameter's `[N, *shape]` gradients that no call has,
        and about how many numbers each example made.
    """
    if any(map(internals.has_gradient_hooks, parameters)):
        raise RuntimeError("A parameter has a hook on its gradient.")
    count, host_states = len(tensors[0]), host_random_states()
    copies = {p: p.detach().expand(count, *p.shape).requires_grad_() for p in parameters}
    anchor = torch.zeros((), requires_grad=True)

    meter = _Meter(limit // count if count > 1 else math.inf)

    def example_loss(example_copies: Sequence[Tensor], place: Tensor, *row: Tensor) -> Tensor:
        by_parameter = dict(zip(copies, example_copies, strict=True))
        with _PerExample(by_parameter, place, layers, anchor, receive, meter):
            return loss_of(*row)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        mapped = torch.vmap(example_loss, randomness="different")
        losses = mapped(list(copies.values()), torch.arange(count), *tensors)
    if host_random_states() != host_states:
        raise RuntimeError("Python's or NumPy's random numbers would be the same for all examples.")
    if not losses.requires_grad:
        return losses, {}, meter.elements
    wanted = [*copies.values(), *copies, anchor]
    grads = torch.autograd.grad(losses, wanted, torch.ones_like(losses), allow_unused=True)
    if any(grad is not None for grad in grads[len(copies) : -1]):
        raise RuntimeError("A parameter was used in a way that no torch function shows.")
    others = {p: x for p, x in zip(copies, grads, strict=False) if x is not None}
    return losses.detach(), others, meter.elements


@dataclass
class _Meter:
    """A meter counts the numbers that one example makes, and stops the run at a limit."""

    limit: float
    elements: int = 1

    def add(self, elements: int) -> None:
        self.elements += elements
        if self.elements > self.limit:
            raise TooLargeError(self.elements)


class _Stacked(torch.autograd.Function):
    """This runs a function on all examples' tensors, `[N, ...]`, as if there were no `vmap`."""

    @staticmethod
    def forward(function: Callable[..., Tensor], place: Tensor, *tensors: Tensor) -> Tensor:
        raise RuntimeError("This runs only under vmap.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing, as autograd records the function's operations and not this call."""

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], *args: Any) -> tuple[Tensor, int]:
        function, _, *tensors = args
        if axes[1] is None:
            raise RuntimeError("This vmap is not the one over the examples.")
        pairs = zip(tensors, axes[2:], strict=True)
        count = info.batch_size
        stacked = (x.expand(count, *x.shape) if a is None else x.movedim(a, 0) for x, a in pairs)
        return function(*stacked), 0


class _PerExample(TorchFunctionMode):
    """This mode taps or replaces each use of a parameter. A rule declines by returning None."""

    def __init__(
        self,
        copies: Mapping[Tensor, Tensor],
        place: Tensor,
        layers: Mapping[Tensor, Layer],
        anchor: Tensor,
        receive: Callable[[Call], None],
        meter: _Meter,
    ) -> None:
        super().__init__()
        self._has_drawn, self._meter = False, meter
        self._copies = {id(parameter): copy for parameter, copy in copies.items()}
        self._place, self._layers, self._anchor, self._receive = place, layers, anchor, receive

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name == "__get__" else None  # type: ignore[attr-defined]
        if attribute == "requires_grad":  # vmap says False, and code may then leave out a hook
            return internals.unmapped(args[0]).requires_grad
        if name in _QUERIES or (attribute is not None and attribute not in _VIEWS):
            return func(*args, **kwargs)
        self._has_drawn |= bool(_DRAWS.match(name))
        self._meter.add(_attention_elements(func, args))
        rule = None if attribute else _RULES.get(func)
        if rule is None or (result := rule(self, *args, **kwargs)) is None:
            if torch.is_grad_enabled():
                args = self._with_copies(args)
                kwargs = {key: self._with_copies(x) for key, x in kwargs.items()}
            result = func(*args, **kwargs)
        for x in result if isinstance(result, tuple) else [result]:
            self._meter.add(x.numel() if is_mapped(x) else 0)
        return result

    def _with_copies(self, x: Any) -> Any:
        """Put the example's own copy in place of each trainable parameter."""
        if type(x) in (list, tuple):
            return type(x)(map(self._with_copies, x))
        if id(x) in self._copies:
            self._meter.add(_GRADIENT_COPIES * x.numel())
        return self._copies.get(id(x), x)

    def _stacked(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return _Stacked.apply(function, self._place, *map(self._with_copies, tensors))

    def _layer(self, kind: type[Layer], weight: Any, bias: Any = None) -> Any:
        """Return a layer for one use of a trained weight, with the bias if that is a column."""
        if id(weight) not in self._copies or not torch.is_grad_enabled():
            return None
        known = self._layers.get(weight)
        is_column = known is not None and known.bias is bias and known.transposed == kind.transposed
        return kind("", None, weight, bias if is_column else None)

    def _product(self, layer: Layer, function: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Return `function(x, weight, bias)`, tapped. x may have any number of leading axes."""

        def run(x: Tensor) -> Tensor:
            y = function(x, *(p.detach() for p in layer.parameters))
            return Tap.apply(y, self._anchor, report, False, *layer.to_save([x], y))

        def report(tap: Any, grad: Tensor) -> None:
            (x,), grad = tap.saved_tensors, grad.detach()
            has_images = layer.sliding and x.dim() > layer.parameters[0].dim()
            pairs = zip(x.unbind(1), grad.unbind(1), strict=True) if has_images else [(x, grad)]
            for inputs, b in pairs:
                self._receive(Call(layer, [inputs], b))

        return self._stacked(run, x)

    def _add_bias(self, y: Tensor, layer: Layer, bias: Tensor | None, axes: int = 0) -> Tensor:
        if bias is None or layer.bias is not None:
            return y
        return y + self._with_copies(bias)[(..., *[None] * axes)].to(y.dtype)

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.dim() != 2 or (layer := self._layer(Linear, weight, bias)) is None:
            return None
        return self._add_bias(self._product(layer, F.linear, input), layer, bias)

    def _addmm(self, *args: Tensor, **others: Any) -> Tensor | None:
        if others or len(args) != 3:
            return None
        bias, x, weight = args
        if (layer := self._layer(TransposedLinear, weight, bias)) is None:
            return None
        y = self._product(layer, lambda x, w, b=None: F.linear(x, w.T, b), x)
        return self._add_bias(y, layer, bias)

    def _convolution(self, *args: Any, function: Callable[..., Tensor], **kwargs: Any) -> Any:
        names = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
        options = dict(zip(names, args, strict=False)) | kwargs
        x, weight, bias = (options.pop(name, None) for name in names[:3])
        if (layer := self._layer(Convolution, weight, bias)) is None:
            return None
        layer.geometry, axes = Geometry.of(weight.shape[2:], **options), weight.dim() - 2
        if layer.geometry.padding == "same":  # which may pad a copy, of one batch axis alone
            return None

        def convolve(x: Tensor, *parameters: Tensor) -> Tensor:
            y = function(x.flatten(0, -axes - 2), *parameters, **options)
            return y.unflatten(0, x.shape[: -axes - 1])

        return self._add_bias(self._product(layer, convolve, x), layer, bias, axes)

    def _embedding(self, ids: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
        if options["scale_grad_by_freq"]:
            raise RuntimeError("vmap would count ids over all the examples.")
        padding = options["padding_idx"]
        if (layer := self._layer(Embedding, weight)) is None:
            # For a table of each example's own, vmap knows only the first one's padding_idx.
            y = F.embedding(
                ids, weight, max_norm=options["max_norm"], norm_type=options["norm_type"]
            )
            if padding is None:
                return y
            return y.where((ids != padding % len(weight))[..., None], y.detach())
        layer.padding_idx = None if padding is None else padding % len(weight)
        return self._product(layer, partial(F.embedding, **options), ids)

    def _embedding_bag(self, *args: Any, **options: Any) -> None:
        if options["scale_grad_by_freq"] or options["padding_idx"] is not None:
            raise RuntimeError("vmap would not keep each example's ids apart.")

    def _attention(self, *args: Any, **options: Any) -> Tensor | None:
        """Run attention on the stacked examples, as its fused kernels have no `vmap` rule."""
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        options |= dict(zip(names, args, strict=False))
        q, k, v, mask = (options.pop(name, None) for name in names[:4])
        if any(x.dim() != 4 or len(x) != len(q) for x in (q, k, v)):
            return None
        masks = (
            [] if mask is None else [mask[(None,) * (4 - mask.dim())].expand(len(q), -1, -1, -1)]
        )

        def attend(*tensors: Tensor) -> Tensor:
            joined: list[Any] = [x.flatten(0, 1) for x in tensors]
            y = F.scaled_dot_product_attention(*joined, **options)
            return y.unflatten(0, tensors[0].shape[:2])

        return self._stacked(attend, q, k, v, *masks)

    def _branch(self, condition: Tensor) -> bool:
        """Return the branch that all examples take, since `vmap` allows no branch on a value."""
        if self._has_drawn and is_mapped(condition):
            raise RuntimeError("To draw again for examples that diverge would change the odds.")
        taken = []

        def read(conditions: Tensor) -> Tensor:
            taken.append(conditions.reshape(len(conditions)).bool().cpu())
            return taken[0]

        self._stacked(read, condition)
        if taken[0].any() != taken[0].all():
            raise DivergedError(taken[0])
        return bool(taken[0].all())


def _attention_elements(func: Any, args: Sequence[Any]) -> int:
    """Return about how many numbers attention makes that its result does not show."""
    if func is F.scaled_dot_product_attention and len(args) > 1:
        return int(4 * args[0].shape[:-1].numel() * args[1].shape[-2])
    if func is F.multi_head_attention_forward:
        query, key, _, _, heads = args[:5]
        return int(4 * heads * query.shape[:-1].numel() * len(key) + 8 * query.numel())
    return 0


_RULES: dict[Any, Callable[..., Any]] = {
    F.linear: _PerExample._linear,
    torch.addmm: _PerExample._addmm,
    **{f: partial(_PerExample._convolution, function=f) for f in (F.conv1d, F.conv2d, F.conv3d)},
    F.embedding: _PerExample._embedding,
    F.embedding_bag: _PerExample._embedding_bag,
    F.scaled_dot_product_attention: _PerExample._attention,
    Tensor.__bool__: _PerExample._branch,
}


def is_mapped(value: object) -> bool:
    """Return whether the value is a tensor from within `torch.vmap`."""
    return isinstance(value, Tensor) and internals.unmapped(value) is not value
