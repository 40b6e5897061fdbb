"""Hooks a model, and tells a listener what each backward pass brings to each layer."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from kfacopt.engine import broadcast, eager, internals
from kfacopt.engine.attention import ExposedProjections
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Listener
from kfacopt.engine.outputs import edge_before_casts, tensors_in
from kfacopt.engine.tap import Tap
from kfacopt.layers.attention import AttentionProjection
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call
from kfacopt.layers.embedding import Embedding

_NO_SECOND_PASS = (
    "The sampled and exact curvature take a second backward pass, which {} does not allow. Use "
    'plain checkpointing with use_reentrant=False, or pass curvature="empirical".'
)


class Engine:
    """The hooks for one stretch of work, such as one optimizer step. `close` removes them.

    Two kinds of backward pass are reported: the user's, if it adds to a watched parameter's
    `.grad`, and those that the listener sends itself. Any other leaves no trace.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        eager.hold(id(self))
        self._cleanup.callback(eager.release, id(self))
        self._hooked: set[nn.Module] = set()
        self._layers: dict[nn.Module, dict[Tensor, Layer]] = {}
        self._attributes: dict[Layer, str] = {}
        # These two are keyed by a layer's first parameter.
        self._anchors: dict[Tensor, Tensor] = {}
        self._live: dict[Tensor, Tensor] = {}

        self._stack: list[nn.Module] = []
        self._forward = Forward()
        self._forwards: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._broadcast_taps: list[Any] = []
        self._last_output: object = None
        self._modes: list[ExposedProjections] = []

        self._backward_id: int | None = None
        self._sending = False
        self._accumulated: set[Tensor] = set()
        self._open: dict[tuple[Tensor, bool], dict[Forward, list[Call]]] = {}

    def close(self) -> None:
        self._finalizer()
        # A graph that the user still holds would otherwise keep its logits.
        for forward in self._forwards:
            forward.logits = None

    def watch(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        """Report these layers, and treat the outermost part of `model` that is called as whole."""
        for layer in layers:
            if layer.module not in self._layers:
                self._hook_layer(layer)
            key = layer.parameters[0]
            self._layers.setdefault(layer.module, {})[key] = layer
            own = layer.module.named_parameters(remove_duplicate=False)
            self._attributes[layer] = next((name for name, p in own if p is key), "weight")
        for module in model.modules():
            if module not in self._hooked and next(module.parameters(), None) is not None:
                self._hooked.add(module)
                self._keep(module.register_forward_pre_hook(Hook(self._enter)))
                leave = Hook(self._leave)
                self._keep(module.register_forward_hook(leave, with_kwargs=True, always_call=True))

    def search(self, offer: Callable[[nn.Module], None]) -> None:
        """Show every unwatched module that is about to run to `offer`, which may `watch` it."""
        hook = Hook(self._before_any_module, Hook(offer))
        self._keep(nn.modules.module.register_module_forward_pre_hook(hook))

    def _keep(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        self._cleanup.callback(handle.remove)

    def _hook_layer(self, layer: Layer) -> None:
        module = layer.module
        if isinstance(layer, AttentionProjection):
            self._keep(module.register_forward_pre_hook(Hook(self._expose)))
            self._keep(
                module.register_forward_hook(Hook(self._conceal), prepend=True, always_call=True)
            )
        else:
            # First in line, so that a user's hook cannot change the output before it is seen.
            hook = Hook(self._after_layer)
            self._keep(module.register_forward_hook(hook, prepend=True, with_kwargs=True))

    # Forward

    def _before_any_module(self, offer: Hook, module: nn.Module, args: Any) -> None:
        if module not in self._hooked and not internals.is_transformed():
            offer(module)
            # The module's own pre-hooks were listed before it had ours.
            if module in self._hooked:
                self._enter(module, args)
                if isinstance(module, nn.MultiheadAttention) and module in self._layers:
                    self._expose(module, args)

    def _enter(self, module: nn.Module, args: Any) -> None:
        # A module that runs during backward is a checkpoint's recomputation.
        if internals.is_transformed() or internals.backward_id() is not None:
            return
        # An interrupt skips `_leave`, so meeting the outermost module again starts afresh.
        if not self._stack or self._stack[0] is module:
            self._stack, self._broadcast_taps, self._last_output = [], [], None
            self._forward = Forward(module)
        self._stack.append(module)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if internals.is_transformed() or not self._stack or self._stack[-1] is not module:
            return
        self._stack.pop()
        # A model may return only its loss, as Lightning's training_step does under DDP. Then the
        # last of its parts to return more than that has the logits.
        if any(tensor.dim() and tensor.requires_grad for tensor in tensors_in(output)):
            self._last_output = output
        if self._stack:
            return
        result, self._last_output = self._last_output, None
        taps, self._broadcast_taps = self._broadcast_taps, []
        if output is None or not torch.is_grad_enabled():  # None follows an exception
            return
        if taps:
            broadcast.keep_unreduced(taps, tensors_in(output))
        forward, self._forward = self._forward, Forward()
        logits = self._listener.logits(
            forward, (args, kwargs), output if result is None else result
        )
        if logits is not None and logits.grad_fn is not None:
            forward.logits = logits.detach()
            self._forwards.add(forward)
            edge = edge_before_casts(logits)
            edge.node.register_prehook(Hook(self._at_logits, forward, edge.output_nr))

    def _after_layer(self, module: nn.Module, args: Any, kwargs: Any, y: Tensor) -> Tensor:
        for layer in self._layers.get(module, {}).values():
            y = self._tap(layer, next(tensors_in((args, kwargs))), y)
        return y

    def _expose(self, module: nn.Module, args: Any) -> None:
        if not torch.is_grad_enabled() or internals.is_transformed():
            return

        def tap(x: Tensor, y: Tensor, *parameters: Tensor | None) -> Tensor:
            for layer in self._layers[module].values():
                if any(self._in_use(layer) is parameter for parameter in parameters):
                    return self._tap(layer, x, y)
            return y

        self._modes.append(ExposedProjections(tap).__enter__())

    def _conceal(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._modes:
            self._modes.pop().__exit__(None, None, None)

    def _in_use(self, layer: Layer) -> Tensor:
        """What the module holds now in place of the layer's first parameter."""
        tensor: Tensor = attrgetter(self._attributes[layer])(layer.module)
        return tensor

    def _tap(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        key, live = layer.parameters[0], self._in_use(layer)
        # FSDP runs a module on the gathered whole of a sharded parameter. Any other stand-in, as
        # from functional_call, is not what the optimizer trains.
        is_ours = live is key or (type(key) is not nn.Parameter and live.is_leaf)
        if internals.is_transformed() or not (is_ours and y.requires_grad and live.requires_grad):
            return y
        if self._listener.sends and internals.in_selective_checkpoint():
            raise RuntimeError(
                _NO_SECOND_PASS.format(f"the selective checkpoint of {layer.name!r}")
            )
        # Each of these hooks runs once every call that uses the matrix has reported.
        if key not in self._anchors:
            self._anchors[key] = anchor = torch.zeros((), device=y.device, requires_grad=True)
            self._keep(anchor.register_hook(Hook(self._after_anchor, key)))
        if self._live.get(key) is not live:
            self._live[key] = live
            self._keep(live.register_post_accumulate_grad_hook(Hook(self._after_accumulate, key)))
        captured = () if layer.weight is None else layer.capture(x.detach(), y)
        if self._listener.keeps_calls:
            captured = tuple(tensor.clone() for tensor in captured)
        recomputed = internals.backward_id() is not None
        report = Hook(self._report, layer, self._forward, recomputed)
        tapped: Tensor = Tap.apply(y, self._anchors[key], report, *captured)
        if isinstance(layer, Embedding) and self._stack and broadcast.may_be_broadcast(x):
            self._broadcast_taps.append(tapped.grad_fn)
        return tapped

    # Backward

    def _begin_backward(self) -> None:
        """Notice, once in each of the user's passes, that the gradients have been cleared.

        Loops clear them in many ways, mostly without telling the optimizer, so this looks.
        """
        if self._backward_id == internals.backward_id():
            return
        self._backward_id = internals.backward_id()
        witnesses = (p for key in self._accumulated for p in (key, self._live[key]))
        if self._accumulated and not any(map(_holds_gradient, witnesses)):
            for collection in (self._accumulated, self._open):
                collection.clear()
            for forward in self._forwards:
                forward.handled = False
            self._listener.restart()

    def _at_logits(
        self, forward: Forward, output_nr: int, grads: tuple[Tensor | None, ...]
    ) -> None:
        if self._sending:
            # Either the pass's own start, or an output that only feeds the one the loss reads.
            forward.handled = True
            return
        grad = grads[output_nr]
        if grad is None or not any(map(internals.will_accumulate, self._live.values())):
            return
        self._begin_backward()
        if forward.handled or forward.logits is None:
            return
        forward.handled = True
        edge = GradientEdge(internals.running_node(), output_nr)
        self._listener.logits_reached(
            forward, forward.logits, grad.detach(), lambda vector: self._send(edge, vector.to(grad))
        )

    def _send(self, edge: GradientEdge, vector: Tensor) -> None:
        """Take `vector` back from `edge` to every layer, computing no weight's gradient."""
        self._sending = True
        try:
            anchors = list(self._anchors.values())
            torch.autograd.grad([edge], anchors, [vector], retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            self._open.clear()
            if "use_reentrant" in str(error):
                raise RuntimeError(_NO_SECOND_PASS.format("reentrant checkpointing")) from error
            raise
        finally:
            self._sending = False

    def _report(
        self, layer: Layer, forward: Forward, recomputed: bool, tap: Any, grad: Tensor
    ) -> None:
        key = layer.parameters[0]
        if not self._sending:
            if not internals.will_accumulate(self._live[key]):
                return
            self._begin_backward()
            if recomputed and self._listener.sends:
                raise RuntimeError(
                    _NO_SECOND_PASS.format(f"the reentrant checkpoint of {layer.name!r}")
                )
        captured = tap.saved_tensors
        if tap.unreduced is not None:
            grad = tap.unreduced.to(grad.device)
            captured = (captured[0].expand(grad.shape[:-1]),)
        calls = self._open.setdefault((key, self._sending), {}).setdefault(forward, [])
        calls.append(Call(layer, captured, grad.detach()))
        if not self._listener.joins_calls:
            self._flush(key)

    def _after_anchor(self, key: Tensor, grad: Tensor | None) -> None:
        if self._sending:
            self._flush(key)

    def _after_accumulate(self, key: Tensor, live: Tensor) -> None:
        self._flush(key)
        self._accumulated.add(key)

    def _flush(self, key: Tensor) -> None:
        for forward, calls in self._open.pop((key, self._sending), {}).items():
            self._listener.calls_reached(forward, calls, sent=self._sending)


def _holds_gradient(parameter: Tensor) -> bool:
    grad: Any = parameter.grad
    # Of a sharded gradient only this rank's part is read, as the other ranks may not be here.
    return grad is not None and bool((grad.to_local() if hasattr(grad, "to_local") else grad).any())
