"""The engine's hooks, as `torch.compile` traces them into the model's graph.

A graph holds no Python objects, so it reaches the engine through handles. Layers report from an
operation in the backward graph that the compiler cannot look into, and the end of a whole forward
is told once the forward graph has run. Which engine and layer a handle means is in its value, so
one graph serves every step that collects, and every block of a model that is compiled in regions.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt.engine import broadcast, internals
from kfacopt.engine.attention import ExposedProjections
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Picked
from kfacopt.engine.nesting import Nesting, is_more_than_a_loss
from kfacopt.engine.outputs import nodes_behind, tensors_in
from kfacopt.layers.attention import AttentionProjection
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding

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
    """Called with the ordinal, the logits and the output's tensors when a whole forward ends."""
    pick: Callable[[object], Tensor | None]
    spare: Tensor | None
    """Reports the gradient at the output of a matrix that is no layer, which may be the logits."""
    layers: list[TracedLayer] = field(default_factory=list)

    def enter(self, module: nn.Module, args: Any) -> None:
        if _enter(self.tracer.key, self.tracer.sends):
            self.tracer.nesting.last_output = None

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        nesting = self.tracer.nesting
        if self.spare is not None and not self.layers and _has_gradient(output):
            output = _tap(output, self.spare, _ordinal(self.tracer.key), False)
        ordinal = _leave(self.tracer.key)
        if _may_assign() and torch.is_grad_enabled() and is_more_than_a_loss(output):
            nesting.last_output = output
        if ordinal != ENCLOSED:
            result = output if nesting.last_output is None else nesting.last_output
            nesting.last_output = None
            if torch.is_grad_enabled() and output is not None:
                _after_graph(self.ending, ordinal, self.pick(result), *tensors_in(output))
        return output

    def after_layer(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        for own in self.layers:
            if not isinstance(own.layer, AttentionProjection):
                output = self._tap(own, module, next(tensors_in((args, kwargs))), output)
        return output

    def projections(self) -> ExposedProjections:
        return ExposedProjections(self._tap_projection)

    def _tap_projection(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for own in self.layers:
            live = _in_use(own.layer.module, own.path)
            if isinstance(own.layer, AttentionProjection) and (live is weight or live is bias):
                return self._tap(own, own.layer.module, x, y)
        return y

    def _tap(self, own: TracedLayer, module: nn.Module, x: Tensor, y: Any) -> Any:
        layer, live = own.layer, _in_use(module, own.path)
        if not (isinstance(live, nn.Parameter) and live.requires_grad and _has_gradient(y)):
            return y
        captured = () if layer.weight is None else layer.capture(x.detach(), y)
        is_shared = isinstance(layer, Embedding) and broadcast.may_be_broadcast(x)
        return _tap(y, own.handle, _ordinal(self.tracer.key), is_shared, *captured)


def is_compiled(node: Node) -> bool:
    return node.name() == "CompiledFunctionBackward"


def _reports(node: Node) -> bool:
    """A backend that does not compile the backward pass leaves the taps as they are."""
    return is_compiled(node) or node.name() == "TracedTapBackward"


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
def _may_assign() -> bool:
    return internals.is_tracing_main_graph()


# These run with the graph.


def _call(handle: Tensor, *args: Any) -> None:
    if (hook := _hooks.get(int(handle.detach()))) is not None:
        hook(*args)


_call_eagerly = torch.compiler.disable(_call)


@internals.called_after_graph
@internals.never_compiled_alone
def _after_graph(handle: Tensor, ordinal: int, logits: Tensor | None, *tensors: Tensor) -> None:
    _call_eagerly(handle, ordinal, Picked(logits, tensors))


@torch.library.custom_op("kfacopt::report", mutates_args=())
def _report(handle: Tensor, ordinal: int, grad: Tensor, captured: list[Tensor]) -> Tensor:
    """Its result is the handle's gradient, without which the compiler would drop it."""
    with internals.autograd_restored():
        _call(handle, ordinal, grad, captured)
    return torch.zeros_like(handle)


_report.register_fake(lambda handle, *_: torch.empty_like(handle))


class TracedTap(torch.autograd.Function):
    """`Tap`, for a graph. Its backward runs when that is traced, on autograd's usual nodes."""

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, handle: Tensor, ordinal: int, is_shared: bool, *captured: Tensor
    ) -> Tensor:
        ctx.ordinal, ctx.is_shared, ctx.unreduced, ctx.is_searched = ordinal, is_shared, None, False
        ctx.save_for_backward(handle, *captured)
        return y.clone()  # which the compiler leaves out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.is_searched:  # nothing tells the graph's end, but its last tap is reached first
            taps: list[Any] = [n for n in nodes_behind([ctx]) if isinstance(n, type(ctx))]
            broadcast.keep_unreduced([t for t in taps if t.is_shared and not t.is_searched], [ctx])
            for tap in taps:
                tap.is_searched = True
        handle, *captured = ctx.saved_tensors
        reported = _report(handle, ctx.ordinal, *broadcast.by_sample(ctx, grad, captured))
        return grad, reported, None, None, *[None] * len(captured)


@torch.compiler.allow_in_graph
def _tap(y: Tensor, handle: Tensor, ordinal: int, is_shared: bool, *captured: Tensor) -> Tensor:
    tapped: Tensor = TracedTap.apply(y, handle, ordinal, is_shared, *captured)
    return tapped
