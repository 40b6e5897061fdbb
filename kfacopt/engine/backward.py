"""Tells a listener what each backward pass brings to each tap."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from kfacopt import internals
from kfacopt.engine.graph import edge_before_casts
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Head, Listener
from kfacopt.engine.passes import SentPasses, UserPasses
from kfacopt.engine.tap import by_sample
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call


class Backward:
    """`Backward` is the half of the engine that runs in backward passes.

    It reports two kinds: the user's, if that adds to a watched parameter's `.grad`, and those that
    the listener sends itself. Any other leaves no trace.

    Args:
        cleanup: Takes the callbacks that remove the hooks.
    """

    def __init__(self, listener: Listener, cleanup: ExitStack) -> None:
        self._listener, self._cleanup = listener, cleanup
        self.sent, self._user = SentPasses(), UserPasses()
        self.is_paused = False
        self.met_compiled_code = False
        self.may_overwrite = False
        """Whether the graph has a custom Function, which may reuse the memory of an A or a B."""
        # The key of a matrix is its first parameter.
        self._anchors: dict[Tensor, Tensor] = {}
        self._live: dict[Tensor, Tensor] = {}
        self._pending_calls: dict[tuple[Tensor, int | None], dict[Forward, list[Call]]] = {}
        self._heads: weakref.WeakSet[Head] = weakref.WeakSet()
        cleanup.callback(_drop_logits, self._heads)

    @property
    def is_sending(self) -> bool:
        """Whether the running backward pass is the listener's, and not the user's."""
        return self.sent.running_id is not None

    @contextmanager
    def sending(self, starts: Iterable[Node | None]) -> Iterator[list[Tensor]]:
        """Yield the anchors. Inside this context, a gradient with respect to them is a sent pass.

        It reaches every layer behind `starts` that the listener sends to, computes no weight's
        gradient, and leaves the graph as it was.
        """
        try:
            with self.sent.sending(starts):
                yield [x for key, x in self._anchors.items() if self._listener.sends_to(key)]
        except RuntimeError as error:
            self._pending_calls.clear()
            if "use_reentrant=True" in str(error):
                raise self.refusal("reentrant checkpointing") from error
            raise

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Report no forward or backward pass inside this context."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def refusal(self, cause: str) -> RuntimeError:
        return RuntimeError(self._listener.refusal.format(cause))

    def anchor(self, key: Tensor, device: torch.device) -> Tensor:
        """Return the leaf that all taps of one matrix have an edge to."""
        if key not in self._anchors:
            self._anchors[key] = anchor = torch.zeros((), device=device, requires_grad=True)
            self._cleanup.enter_context(anchor.register_hook(Hook(self._after_anchor, key)))
        return self._anchors[key]

    def watch_gradient(self, key: Tensor, live: Tensor) -> None:
        """Hook a matrix's gradient accumulation. `live` is the tensor that its module runs on."""
        if key not in self._live:
            # Under FSDP, this comes only once the gradient has been reduced into the shard.
            self._on_accumulate(key, Hook(self._user.note_accumulated))
        if self._live.get(key) is not live:
            self._live[key] = live
            self._on_accumulate(live, Hook(self._after_accumulate, key))

    def forbid_sent_gradient(self, parameter: Tensor) -> None:
        """Make any pass of the listener's raise if it adds to this parameter's `.grad`."""
        self._on_accumulate(parameter, Hook(self._refuse_if_sent))

    def hook_logits(self, forward: Forward, key: object, logits: Tensor) -> None:
        self._heads.add(head := Head(forward, key, logits.detach()))
        edge = edge_before_casts(logits)
        edge.node.register_prehook(Hook(self._at_logits, head, edge.output_nr))

    def report(
        self, layer: Layer, forward: Forward, recomputed: bool, tap: Any, grad: Tensor
    ) -> None:
        """Report an eager tap's call. `recomputed` says that a backward pass made the tap."""
        key, sent_id = layer.parameters[0], self.sent.running_id
        if self.is_paused or not self.is_wanted(key):
            return
        if recomputed and self._listener.sends and not layer.is_found:
            raise self.refusal(f"the reentrant checkpoint of {layer.name!r}")
        grad, captured = by_sample(tap, grad, layer.held or tap.saved_tensors)
        if self.may_overwrite and sent_id is None:
            grad, *captured = (x.clone() for x in (grad, *captured))
        for part in layer.parts(captured, grad.detach()):
            by_forward = self._pending_calls.setdefault((key, sent_id), {})
            by_forward.setdefault(forward, []).append(Call(layer, *part))
            if not self._listener.joins_calls:
                self._flush(key, sent_id)

    def is_wanted(self, key: Tensor) -> bool:
        """Return whether the running pass's calls of this matrix should reach the listener."""
        if self.is_sending:
            return self._listener.sends_to(key)
        if accumulates := internals.will_accumulate(self._live[key]):
            self._begin_user_pass()
        return accumulates

    def _on_accumulate(self, parameter: Tensor, hook: Hook) -> None:
        self._cleanup.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def _begin_user_pass(self) -> None:
        if self._user.starts_afresh():
            self._pending_calls.clear()
            for head in self._heads:
                head.is_handled = False
            self._listener.restart()

    def _at_logits(self, head: Head, output_nr: int, grads: tuple[Tensor | None, ...]) -> None:
        grad = grads[output_nr]
        if self.is_sending:
            # These logits start our pass or only feed those that do, so they need no second pass.
            head.is_handled |= grad is not None
            return
        if grad is None or not any(map(internals.will_accumulate, self._live.values())):
            return
        self._begin_user_pass()
        if head.is_handled or head.logits is None:
            return
        head.is_handled, edge = True, GradientEdge(internals.running_node(), output_nr)
        send = partial(self._send, edge, grad)
        self._listener.logits_reached(head, head.logits, grad.detach(), send)
        if self._listener.sends and any(key is not live for key, live in self._live.items()):
            # FSDP gathers a head in a hook on the logits, which has run, and our pass has since
            # freed the head again. A pass that ends where it starts runs just those hooks.
            with self.sent.sending([]):
                torch.autograd.grad([edge], [edge], [grad], retain_graph=True)

    def _send(self, edge: GradientEdge, like: Tensor, vector: Tensor) -> None:
        with self.sending([edge.node]) as anchors:
            if anchors:
                torch.autograd.grad([edge], anchors, [vector.to(like)], True, allow_unused=True)

    def _refuse_if_sent(self, parameter: Tensor) -> None:
        if self.is_sending:
            raise self.refusal("an autograd Function that calls backward() itself")

    # Each of these two runs once every call that uses the matrix has reported.

    def _after_anchor(self, key: Tensor, grad: Tensor | None) -> None:
        if self.is_sending:
            self._flush(key, self.sent.running_id)

    def _after_accumulate(self, key: Tensor, live: Tensor) -> None:
        self._flush(key, self.sent.running_id)

    def _flush(self, key: Tensor, sent_id: int | None) -> None:
        for forward, calls in self._pending_calls.pop((key, sent_id), {}).items():
            self._listener.calls_reached(forward, calls, sent=sent_id is not None)


def _drop_logits(heads: Iterable[Head]) -> None:
    """Release the logits, which a graph that the user still holds would otherwise keep alive."""
    for head in heads:
        head.logits = None
