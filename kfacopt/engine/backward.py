"""Tells a listener what each backward pass brings to each tapped layer."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from kfacopt.engine import broadcast, internals, traced
from kfacopt.engine.eager import Eagerly
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Head, Listener
from kfacopt.engine.passes import SentPasses, UserPasses
from kfacopt.engine.traced import Handle, TracedModule, Tracer
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call

_UNCLAIMED = (
    "its compiled forward lies within a checkpoint, or does not return all that it computes"
)
_ONE_PASS = "a compiled part of it that holds no layer allows only one backward pass"
_NO_LOGITS = "its compiled graph takes a loss of logits whose gradient it does not show"


class _FoundError(Exception):
    """Ends a pass that has reached the gradient it was looking for."""


class Backward:
    """The half of `Engine` that runs in backward passes.

    Two kinds of pass are reported: the user's, if it adds to a watched parameter's `.grad`, and
    those that the listener sends itself. Any other leaves no trace.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.obstacle: Eagerly | None = None
        """Set if compiled code could not report all that it should have."""
        self.is_paused = False
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        self._attributes: dict[Layer, str] = {}
        # These two are keyed by a layer's first parameter.
        self._anchors: dict[Tensor, Tensor] = {}
        self._live: dict[Tensor, Tensor] = {}
        self._may_overwrite = False
        self._heads: weakref.WeakSet[Head] = weakref.WeakSet()

        self._tracer: Tracer | None = None
        self._traced: dict[nn.Module, TracedModule] = {}
        self._handles: dict[object, Handle] = {}
        self._awaited_logits: tuple[Node, int | None] | None = None

        self._sent, self._users = SentPasses(), UserPasses()
        self._open: dict[tuple[Tensor, int | None], dict[Forward, list[Call]]] = {}

    def close(self) -> None:
        self._finalizer()
        # A graph that the user still holds would otherwise keep its logits.
        for head in self._heads:
            head.logits = None

    def on_accumulate(self, parameter: Tensor, method: Callable[[Tensor], None]) -> None:
        """Call `method(parameter)` whenever autograd adds to its `.grad`."""
        self.keep(parameter.register_post_accumulate_grad_hook(Hook(method)))

    def keep(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        """Remove this hook along with the engine's own."""
        self._cleanup.callback(handle.remove)

    @contextmanager
    def sending(self, starts: Iterable[Node | None]) -> Iterator[list[Tensor]]:
        """Within this, a gradient with respect to the tensors yielded is a sent pass.

        It reaches every layer behind `starts` that the listener sends to, computes no weight's
        gradient, and leaves the graph as it was.
        """
        try:
            with self._sent.sending(starts):
                anchors = [*self._anchors.items(), *self._layer_handles()]
                yield [x for key, x in anchors if self._listener.sends_to(key)]
        except RuntimeError as error:
            self._open.clear()
            if "use_reentrant=True" in str(error):
                raise self._refusal("reentrant checkpointing") from error
            if "donated buffers" not in str(error) or self._tracer is None:
                raise
            self.obstacle = Eagerly(_ONE_PASS)

    @property
    def is_sending(self) -> bool:
        """Whether the running backward pass was sent."""
        return self._sent.running_id is not None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No forward or backward pass within this is reported."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def _refusal(self, cause: str) -> RuntimeError:
        return RuntimeError(self._listener.refusal.format(cause))

    def _layer_handles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each with its layer's first parameter, if any code may be using them."""
        if self._tracer is not None and self._tracer.has_traced:
            for own in self._traced.values():
                yield from ((x.layer.parameters[0], x.handle) for x in own.layers)

    def _in_use(self, layer: Layer) -> Tensor:
        """What the module holds now in place of the layer's first parameter."""
        tensor: Tensor = attrgetter(self._attributes[layer])(layer.module)
        return tensor

    def _hook_accumulation(self, key: Tensor, live: Tensor) -> None:
        """Each of these hooks runs once every call that uses the matrix has reported."""
        if key not in self._live:
            # Under FSDP, only once the gradient has been reduced into the shard.
            self.on_accumulate(key, self._users.note_accumulated)
        if self._live.get(key) is not live:
            self._live[key] = live
            self.keep(live.register_post_accumulate_grad_hook(Hook(self._after_accumulate, key)))

    def _begin_backward(self) -> None:
        if self._users.starts_afresh():
            self._open.clear()
            for head in self._heads:
                head.handled = False
            self._listener.restart()

    def _at_logits(self, head: Head, output_nr: int, grads: tuple[Tensor | None, ...]) -> None:
        if self._sent.running_id is not None:
            # Either the pass's own start, or an output that only feeds the one the loss reads.
            head.handled |= grads[output_nr] is not None
            return None
        grad, node = grads[output_nr], internals.running_node()
        is_read = grad is not None or traced.is_compiled(node)
        if not (is_read and self._accumulates(head)):
            return None
        self._begin_backward()
        if head.handled or head.logits is None:
            return None
        head.handled = True
        if grad is None and (grad := self._grad_at_logits(head, node, grads)) is None:
            return self._give_up(_NO_LOGITS)
        edge, dtype, device = GradientEdge(node, output_nr), grad.dtype, grad.device

        def send(vector: Tensor) -> None:
            with self.sending([node]) as anchors:
                if anchors:
                    vectors = [vector.to(device, dtype)]
                    torch.autograd.grad([edge], anchors, vectors, True, allow_unused=True)
            # A compiled graph's calls, as nothing marks the last use of a matrix there.
            for key, sent_id in () if self._sent.senders else list(self._open):
                if sent_id is not None:
                    self._flush(key, sent_id)

        self._listener.logits_reached(head, head.logits, grad.detach(), send)
        if self._listener.sends and any(key is not live for key, live in self._live.items()):
            # FSDP gathers a head in a hook on the logits, which has run, and our pass has since
            # freed the head again. A pass that ends where it starts runs just those hooks.
            with self._sent.sending([]):
                torch.autograd.grad([edge], [edge], [grad], retain_graph=True)
        return None

    def _behind_logits(self, head: Head, grads: object) -> None:
        """A view of a graph's output is made again outside it, where a loss within cannot reach."""
        if self._sent.running_id is None and not head.handled and self._accumulates(head):
            self._give_up(_NO_LOGITS)

    def _accumulates(self, head: Head) -> bool:
        """Whether the running pass adds to the gradient of any watched layer."""
        leaves = chain(self._live.values(), *self._layer_handles() if head.forward.compiled else ())
        return any(map(internals.will_accumulate, leaves))

    def _grad_at_logits(
        self, head: Head, node: Node, grads: Sequence[Tensor | None]
    ) -> Tensor | None:
        """The gradient at logits whose loss lies in the same compiled graph.

        The graph's backward is run as far as the first layer behind them, which reports it.
        """
        edges = [GradientEdge(node, nr) for nr, grad in enumerate(grads) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        handles = [handle.tensor for handle in self._handles.values()]
        self._awaited_logits = node, head.shown
        try:
            with self.sending([node]):
                if edges and handles:
                    torch.autograd.grad(edges, handles, given, True, allow_unused=True)
        except _FoundError as found:
            grad: Tensor = found.args[0]
            found.args = ()  # or the traceback's cycle would keep it
            return grad
        finally:
            self._awaited_logits = None
        return None

    @property
    def may_break(self) -> bool | None:
        """Whether the model's graph may break, or None if it has not been compiled."""
        tracer = self._tracer
        return tracer.may_break if tracer is not None and tracer.has_traced else None

    def _give_up(self, reason: str) -> None:
        self.obstacle = self.obstacle or Eagerly(reason, whole_process=self.may_break is False)

    def _is_wanted(self, key: Tensor) -> bool:
        """Whether the listener is to hear of what the running pass brings to this matrix."""
        if self._sent.running_id is not None:
            return self._awaited_logits is None and self._listener.sends_to(key)
        if is_users := internals.will_accumulate(self._live[key]):
            self._begin_backward()
        return is_users

    def _report(
        self, layer: Layer, forward: Forward, recomputed: bool, tap: Any, grad: Tensor
    ) -> None:
        if self.is_paused or not self._is_wanted(layer.parameters[0]):
            return
        if recomputed and self._listener.sends and layer.compiles:
            raise self._refusal(f"the reentrant checkpoint of {layer.name!r}")
        grad, captured = broadcast.by_sample(tap, grad, layer.held or tap.saved_tensors)
        if self._may_overwrite and self._sent.running_id is None:
            grad, *captured = (x.clone() for x in (grad, *captured))
        for part in layer.parts(captured, grad.detach()):
            self._queue_call(forward, Call(layer, *part))

    def _report_traced(
        self,
        layer: Layer,
        ordinal: int,
        shown: int,
        at_logits: Tensor | None,
        grad: Tensor,
        captured: Sequence[Tensor],
    ) -> None:
        assert self._tracer is not None
        is_sought = self._awaited_logits == (internals.running_node(), shown)
        if is_sought and at_logits is not None and self._sent.running_id is not None:
            raise _FoundError(at_logits)
        self._hook_accumulation(key := layer.parameters[0], self._in_use(layer))
        if not self._is_wanted(key):
            return None
        if (forward := self._tracer.running_forward(ordinal)) is None:
            return self._give_up(_UNCLAIMED)
        if self._listener.holds_calls:
            # The graph goes on to use their memory for other things.
            grad, *captured = (x.clone() for x in (grad, *captured))
        return self._queue_call(forward, Call(layer, [x.detach() for x in captured], grad.detach()))

    def _queue_call(self, forward: Forward, call: Call) -> None:
        key, sent_id = call.layer.parameters[0], self._sent.running_id
        self._open.setdefault((key, sent_id), {}).setdefault(forward, []).append(call)
        if not self._listener.joins_calls:
            self._flush(key, sent_id)

    def _guard(self, parameter: Tensor) -> None:
        if self._sent.running_id is not None:
            raise self._refusal("an autograd Function that calls backward() itself")

    def _after_anchor(self, key: Tensor, grad: Tensor | None) -> None:
        if (sent_id := self._sent.running_id) is not None:
            self._flush(key, sent_id)

    def _after_accumulate(self, key: Tensor, live: Tensor) -> None:
        self._flush(key, self._sent.running_id)

    def _flush(self, key: Tensor, sent_id: int | None) -> None:
        for forward, calls in self._open.pop((key, sent_id), {}).items():
            self._listener.calls_reached(forward, calls, sent=sent_id is not None)
