"""The engine's hooks, as `torch.compile` traces them into the model's graph.

A graph holds no Python objects, so it reaches the engine through handles. Layers report from an
operation in the backward graph that the compiler cannot look into, and the end of a whole forward
is told once the forward graph has run. Which engine and layer a handle means is in its value, so
one graph serves every step that collects, and every block of a model that is compiled in regions.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt.engine import broadcast, internals
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Picked
from kfacopt.engine.nesting import Nesting, is_more_than_a_loss
from kfacopt.engine.operators.mode import TracedOperators
from kfacopt.engine.outputs import (
    edge_before_casts,
    logits_in,
    masked_positions,
    nodes_behind,
    tensors_in,
)
from kfacopt.layers.base import Layer

ENCLOSED = -1
"""The ordinal of calls whose whole forward began outside their graph."""

_numbers = itertools.count()
_hooks: weakref.WeakValueDictionary[int, Hook] = weakref.WeakValueDictionary()
_nestings: weakref.WeakValueDictionary[int, Nesting] = weakref.WeakValueDictionary()
_may_break: dict[int, bool] = {}
"""For each key that has been traced, whether its graphs may break."""


class Handle:
    """`tensor` stands for the hook in a graph. It is on the CPU, so a read never waits."""

    @torch.inference_mode(False)
    def __init__(self, hook: Hook) -> None:
        number = next(_numbers)
        self._hook = _hooks[number] = hook
        self.tensor = torch.full([1], number, dtype=torch.float64, device="cpu", requires_grad=True)


class TracedLayer(NamedTuple):
    layer: Layer
    path: Sequence[str]
    """From the module to the layer's first parameter."""
    handle: Tensor


class Tracer:
    """What one engine's traced hooks share.

    Args:
        key: The same for all engines that are to share graphs, and for no others that are open.
    """

    def __init__(self, key: int, nesting: Nesting, sends: bool) -> None:
        self.key, self.nesting, self.sends = key, nesting, sends
        _nestings[key] = nesting

    @property
    def may_break(self) -> bool:
        return _may_break.get(self.key, True)

    @property
    def has_traced(self) -> bool:
        return self.key in _may_break

    def claim(self, forward: Forward, ordinal: int, outputs: object, inputs: object) -> None:
        """Note on the compiled nodes between the inputs and outputs whose forward they are."""
        if not self.has_traced:
            return
        starts, ends = ([x.grad_fn for x in tensors_in(side)] for side in (outputs, inputs))

        def is_end(node: Node) -> bool:
            return node in ends or (_reports(node) and ordinal in self._claims(node))

        for node in filter(_reports, nodes_behind(starts, is_end)):
            forward.compiled = True
            self._claims(node).setdefault(ordinal, forward)

    def running_forward(self, ordinal: int) -> Forward | None:
        """That of the call which is reporting."""
        claims = self._claims(internals.running_node())
        return claims.get(ordinal) or claims.get(ENCLOSED)

    def _claims(self, node: Any) -> dict[int, Forward]:
        claims: dict[int, Forward] = node.metadata.setdefault(self, {})
        return claims


@dataclass(eq=False)
class TracedModule:
    """One module's hooks. Each has the signature that torch calls it with."""

    tracer: Tracer
    ending: Tensor
    """Called with the ordinal and a `Picked` when a whole forward ends."""
    pick: Callable[[object], Tensor | None]
    layers: list[TracedLayer] = field(default_factory=list)

    def enter(self, module: nn.Module, args: Any) -> None:
        if _enter(self.tracer.key, self.tracer.sends):
            self.tracer.nesting.last_output = None

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nesting = self.tracer.nesting
        ordinal = _leave(self.tracer.key)
        if _may_assign() and torch.is_grad_enabled() and is_more_than_a_loss(output):
            nesting.last_output = output
            if ordinal == ENCLOSED and _is_outermost(self.tracer.key):
                # Whether these are the logits is known only once the graph has run.
                nesting.shown = (logits := logits_in(output)), self._show(logits)
        if ordinal != ENCLOSED:
            result = output if nesting.last_output is None else nesting.last_output
            nesting.last_output = None
            if torch.is_grad_enabled() and output is not None:
                logits, masked = self.pick(result), masked_positions((args, kwargs))
                number = self._show(logits)
                _after_graph(self.ending, ordinal, number, masked, logits, *tensors_in(output))

    def _show(self, logits: Tensor | None) -> int:
        """Have the graph report their gradient, under the number returned."""
        number = _next_number(self.tracer.key)
        if logits is not None and logits.requires_grad:
            _show_gradient(logits, _ordinal(self.tracer.key), number)
        return number

    def after_layer(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        for own in self.layers:
            if not own.layer.by_operator:
                output = self._tap(own, module, next(tensors_in((args, kwargs))), output)
        return output

    def operators(self) -> TracedOperators:
        return TracedOperators(self._tap_product)

    def _tap_product(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for own in self.layers:
            live = _in_use(own.layer.module, own.path)
            if own.layer.by_operator and (live is weight or live is bias):
                return self._tap(own, own.layer.module, x, y)
        return y

    def _tap(self, own: TracedLayer, module: nn.Module, x: Tensor, y: Any) -> Any:
        layer, live = own.layer, _in_use(module, own.path)
        if not (isinstance(live, nn.Parameter) and live.requires_grad and _has_gradient(y)):
            return y
        captured = () if layer.weight is None else layer.capture(x.detach(), y)
        is_shared = broadcast.may_be_broadcast(layer, x)
        key = self.tracer.key
        return _tap(y, own.handle, _ordinal(key), _next_number(key), is_shared, *captured)


def is_compiled(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def compiled_source(node: Node) -> Node | None:
    """The compiled node from which operations of one argument each lead to this one."""
    while not is_compiled(node) and len(node.next_functions) == 1:
        if (source := node.next_functions[0][0]) is None or is_compiled(source):
            return source
        node = source
    return None


def _reports(node: Node) -> bool:
    """A backend that does not compile the backward pass leaves the taps as they are."""
    return is_compiled(node) or _is_tap(node)


def _is_tap(node: Node) -> bool:
    return node.name() == "TracedTapBackward"


def _has_gradient(y: object) -> bool:
    return isinstance(y, Tensor) and y.requires_grad and torch.is_grad_enabled()


def _in_use(holder: Any, path: Sequence[str]) -> Any:
    for name in path:
        holder = getattr(holder, name)
    return holder


# These run once, while a graph is traced. So they can follow the modules' calls without a change of
# state in the graph, which a checkpoint would not allow.


@dataclass
class _Progress:
    is_enclosed: bool
    depth: int = 0
    numbers: int = 0
    ordinal: int = ENCLOSED
    """Of the whole forward that is being traced, among those of this graph."""


def _progress(key: int) -> _Progress:
    notes = internals.trace_notes()
    if key not in notes:
        notes[key] = _Progress(is_enclosed=bool(_nestings[key].stack))
        _may_break[key] = _may_break.get(key, True) and internals.trace_may_break()
    progress: _Progress = notes[key]
    return progress


@torch.compiler.assume_constant_result
def _enter(key: int, sends: bool) -> bool:
    """Whether a whole forward begins."""
    progress = _progress(key)
    progress.depth += 1
    if sends:
        internals.let_backward_repeat()
    begins = progress.depth == 1 and not progress.is_enclosed
    progress.ordinal += begins
    return begins and internals.is_tracing_main_graph()


@torch.compiler.assume_constant_result
def _leave(key: int) -> int:
    """The ordinal of the whole forward that ends, if one does."""
    progress = _progress(key)
    progress.depth -= 1
    internals.keep_calls_after_graph()
    ends = progress.depth == 0 and internals.is_tracing_main_graph()
    return progress.ordinal if ends else ENCLOSED


@torch.compiler.assume_constant_result
def _ordinal(key: int) -> int:
    return _progress(key).ordinal


@torch.compiler.assume_constant_result
def _next_number(key: int) -> int:
    progress = _progress(key)
    progress.numbers += 1
    return progress.numbers


@torch.compiler.assume_constant_result
def _is_outermost(key: int) -> bool:
    return _progress(key).depth <= 0


@torch.compiler.assume_constant_result
def _may_assign() -> bool:
    return internals.is_tracing_main_graph()


# These run with the graph.


def _call(handle: Tensor, *args: Any) -> None:
    if (hook := _hooks.get(int(handle.detach()))) is not None:
        hook(*args)


_call_eagerly = torch.compiler.disable(_call)


@internals.called_after_graph
@internals.never_compiled_alone
def _after_graph(
    handle: Tensor,
    ordinal: int,
    shown: int,
    masked: Tensor | None,
    logits: Tensor | None,
    *tensors: Tensor,
) -> None:
    _call_eagerly(handle, ordinal, Picked(shown, masked, logits, tensors))


@torch.library.custom_op(
    "kfacopt::report",
    mutates_args=(),
    # torch 2.6 cannot infer this from `list[Tensor]`.
    schema="(Tensor handle, SymInt ordinal, SymInt number, SymInt shown, Tensor? at_logits, "
    "Tensor grad, Tensor[] captured) -> Tensor",
)
def _report(
    handle: Tensor,
    ordinal: int,
    number: int,
    shown: int,
    at_logits: Tensor | None,
    grad: Tensor,
    captured: list[Tensor],
) -> Tensor:
    """Its result is the handle's gradient, without which the compiler would drop it.

    `number` keeps the compiler from merging the reports of two calls that are alike.
    """
    with internals.autograd_restored():
        _call(handle, ordinal, shown, at_logits, grad, captured)
    return torch.zeros_like(handle)


_report.register_fake(lambda handle, *_: torch.empty_like(handle))


class TracedTap(torch.autograd.Function):
    """`Tap`, for a graph. Its backward runs when that is traced, on autograd's usual nodes."""

    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        handle: Tensor,
        ordinal: int,
        number: int,
        is_shared: bool,
        *captured: Tensor,
    ) -> Tensor:
        ctx.ordinal, ctx.is_shared, ctx.unreduced, ctx.is_searched = ordinal, is_shared, None, False
        ctx.number, ctx.shown, ctx.at_logits = number, 0, None
        ctx.save_for_backward(handle, *captured)
        return y.clone()  # which the compiler leaves out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.is_searched:  # nothing tells the graph's end, but its last tap is reached first
            taps: list[Any] = [n for n in nodes_behind([ctx]) if _is_tap(n)]
            broadcast.keep_unreduced([t for t in taps if t.is_shared and not t.is_searched], [ctx])
            for tap in taps:
                tap.is_searched = True
        handle, *captured = ctx.saved_tensors
        call, at_logits = broadcast.by_sample(ctx, grad, captured), ctx.at_logits
        ctx.at_logits = None
        reported = _report(handle, ctx.ordinal, ctx.number, ctx.shown, at_logits, *call)
        return grad, reported, None, None, None, *[None] * len(captured)


@torch.compiler.allow_in_graph
def _tap(y: Tensor, *arguments: Any) -> Tensor:
    tapped: Tensor = TracedTap.apply(y, *arguments)
    return tapped


@torch.compiler.allow_in_graph
def _show_gradient(logits: Tensor, ordinal: int, number: int) -> None:
    """Have the last layer before the logits report their gradient along with its own."""
    if logits.grad_fn is None:
        return
    edge = edge_before_casts(logits)
    behind: Iterator[Any] = nodes_behind([edge.node])
    taps = (n for n in behind if _is_tap(n) and n.ordinal == ordinal)
    if (tap := next(taps, None)) is not None:
        own: Any = weakref.proxy(tap)  # weakly, as the node may be the tap
        tap.shown, place = number, edge.output_nr

        def hand_over(grads: Sequence[Tensor | None]) -> None:
            if own.shown == number:
                own.at_logits = grads[place]

        edge.node.register_prehook(hand_over)
