"""Hooks a model, and tells a listener what each backward pass brings to each layer."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from kfacopt.engine import broadcast, eager, internals
from kfacopt.engine.attention import ExposedProjections
from kfacopt.engine.hook import Hook
from kfacopt.engine.listener import Forward, Listener
from kfacopt.engine.nesting import Nesting
from kfacopt.engine.outputs import edge_before_casts, tensors_in
from kfacopt.engine.replay import Replayed
from kfacopt.engine.tap import Tap
from kfacopt.engine.uses import Uses
from kfacopt.layers.attention import AttentionProjection
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call
from kfacopt.layers.embedding import Embedding


class Engine:
    """The hooks for one stretch of work, such as one optimizer step. `close` removes them.

    Two kinds of backward pass are reported: the user's, if it adds to a watched parameter's
    `.grad`, and those that the listener sends itself. Any other leaves no trace.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.uses: Uses | None = None
        """If set, it is told of every layer's call."""
        self._cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        eager.hold(id(self))
        self._cleanup.callback(eager.release, id(self))
        self._hooked: set[nn.Module] = set()
        self._guarded: set[Tensor] = set()
        self._layers: dict[nn.Module, dict[Tensor, Layer]] = {}
        self._attributes: dict[Layer, str] = {}
        # These two are keyed by a layer's first parameter.
        self._anchors: dict[Tensor, Tensor] = {}
        self._live: dict[Tensor, Tensor] = {}

        self._nesting = Nesting()
        self._forwards: weakref.WeakSet[Forward] = weakref.WeakSet()
        self._modes: list[ExposedProjections] = []

        self._backward_id: int | None = None
        self._sending = False
        self._buffers: dict[Tensor, Tensor] = {}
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
                self._hook_layer(layer.module)
            key = layer.parameters[0]
            self._layers.setdefault(layer.module, {})[key] = layer
            own = layer.module.named_parameters(remove_duplicate=False)
            self._attributes[layer] = next((name for name, p in own if p is key), "weight")
        for module in model.modules():
            hookable = not isinstance(module, torch.jit.ScriptModule)
            if (
                hookable
                and module not in self._hooked
                and next(module.parameters(), None) is not None
            ):
                self._hooked.add(module)
                self.keep(module.register_forward_pre_hook(Hook(self._enter)))
                leave = Hook(self._leave)
                self.keep(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
        for parameter in model.parameters() if self._listener.sends else ():
            if parameter.requires_grad and parameter not in self._guarded:
                self._guarded.add(parameter)
                self.on_accumulate(parameter, self._guard)

    def forget(self) -> None:
        """Report no layer until it is watched again."""
        for layers in self._layers.values():
            layers.clear()

    def search(self, offer: Callable[[nn.Module], None]) -> None:
        """Show every unwatched module that is about to run to `offer`, which may `watch` it."""
        hook = Hook(self._before_any_module, Hook(offer))
        self.keep(nn.modules.module.register_module_forward_pre_hook(hook))

    def around(
        self,
        module: nn.Module,
        enter: Callable[..., None],
        leave: Callable[..., None] | None = None,
    ) -> None:
        """Call `enter(module, args)` and `leave(module, args, output)`, even after an error."""
        self.keep(module.register_forward_pre_hook(Hook(enter)))
        self.keep(module.register_forward_hook(Hook(leave), always_call=True))

    def before_step(self, optimizer: torch.optim.Optimizer, method: Callable[..., None]) -> None:
        """Call `method(optimizer, args, kwargs)` ahead of each of its steps."""
        self.keep(optimizer.register_step_pre_hook(Hook(method)))

    def on_accumulate(self, parameter: Tensor, method: Callable[[Tensor], None]) -> None:
        """Call `method(parameter)` whenever autograd adds to its `.grad`."""
        self.keep(parameter.register_post_accumulate_grad_hook(Hook(method)))

    def keep(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        """Remove this hook along with the engine's own."""
        self._cleanup.callback(handle.remove)

    @contextmanager
    def sending(self) -> Iterator[list[Tensor]]:
        """Within this, a gradient with respect to the tensors yielded is a sent pass.

        It reaches every layer that the listener sends to, and computes no weight's gradient.
        """
        self._sending = True
        try:
            yield [x for key, x in self._anchors.items() if self._listener.sends_to(key)]
        except RuntimeError as error:
            self._open.clear()
            if "use_reentrant=True" in str(error):
                raise self._refusal("reentrant checkpointing") from error
            raise
        finally:
            self._sending = False
            while self._buffers:
                buffer, value = self._buffers.popitem()
                buffer.data.copy_(value)

    def _refusal(self, cause: str) -> RuntimeError:
        return RuntimeError(self._listener.refusal.format(cause))

    def _hook_layer(self, module: nn.Module) -> None:
        # First in line, so that a user's hook cannot change the output before it is seen.
        hook = Hook(self._after_layer)
        self.keep(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        if isinstance(module, nn.MultiheadAttention):
            self.keep(module.register_forward_pre_hook(Hook(self._expose)))
            self.keep(
                module.register_forward_hook(Hook(self._conceal), prepend=True, always_call=True)
            )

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
        if internals.is_transformed():
            return
        if internals.backward_id() is None:
            self._nesting.enter(module)
        elif self._sending and module.training:
            # A checkpoint is recomputing for our pass, which must not count in running statistics.
            for buffer in set(module.buffers(recurse=False)) - self._buffers.keys():
                self._buffers[buffer] = buffer.clone()

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        ended = None if internals.is_transformed() else self._nesting.leave(module, output)
        if ended is None or output is None or not torch.is_grad_enabled():  # None: an exception
            return
        forward, result, taps = ended
        if taps:
            broadcast.keep_unreduced(taps, tensors_in(output))
        logits = self._listener.logits(forward, (args, kwargs), result)
        if logits is not None and logits.grad_fn is not None:
            forward.logits = logits.detach()
            self._forwards.add(forward)
            edge = edge_before_casts(logits)
            edge.node.register_prehook(Hook(self._at_logits, forward, edge.output_nr))

    def _after_layer(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if internals.is_transformed() or not torch.is_grad_enabled():
            return None
        for layer in self._layers.get(module, {}).values():
            if isinstance(layer, Replayed):
                if self._in_use(layer) is layer.parameters[0]:
                    output = layer.tap_outputs((args, kwargs), output, self._attach)
            elif isinstance(output, Tensor) and not isinstance(layer, AttentionProjection):
                output = self._tap(layer, next(tensors_in((args, kwargs))), output)
        return output

    def _expose(self, module: nn.Module, args: Any) -> None:
        if not torch.is_grad_enabled() or internals.is_transformed():
            return

        def tap(x: Tensor, y: Tensor, *parameters: Tensor | None) -> Tensor:
            for layer in self._layers[module].values():
                uses_it = any(self._in_use(layer) is parameter for parameter in parameters)
                if uses_it and isinstance(layer, AttentionProjection):
                    return self._tap(layer, x, y)
            return y

        self._modes.append(ExposedProjections(tap).__enter__())

    def _conceal(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._modes and not internals.is_transformed():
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
        is_dense = x.layout == torch.strided and not x.is_nested
        return self._attach(layer, [x], y, live) if is_ours and is_dense else y

    def _attach(
        self, layer: Layer, inputs: Sequence[Tensor], y: Tensor, live: Tensor | None = None
    ) -> Tensor:
        key = layer.parameters[0]
        live = key if live is None else live
        if not (y.requires_grad and live.requires_grad):
            return y
        if self._listener.sends and internals.in_selective_checkpoint():
            raise self._refusal(f"the selective checkpoint of {layer.name!r}")
        # Each of these hooks runs once every call that uses the matrix has reported.
        if key not in self._anchors:
            self._anchors[key] = anchor = torch.zeros((), device=y.device, requires_grad=True)
            self.keep(anchor.register_hook(Hook(self._after_anchor, key)))
            # Under FSDP, only once the gradient has been reduced into the shard.
            self.on_accumulate(key, self._note_accumulated)
        if self._live.get(key) is not live:
            self._live[key] = live
            self.keep(live.register_post_accumulate_grad_hook(Hook(self._after_accumulate, key)))
        if isinstance(layer, Replayed):
            captured = layer.capture_all(inputs, y)
        else:
            captured = () if layer.weight is None else layer.capture(inputs[0].detach(), y)
        if self._listener.keeps_calls:
            captured = tuple(tensor.clone() for tensor in captured)
        nesting, recomputed = self._nesting, internals.backward_id() is not None
        report = Hook(self._report, layer, nesting.forward, recomputed)
        tapped: Tensor = Tap.apply(y, self._anchors[key], report, *captured)
        if self.uses is not None and tapped.grad_fn is not None and not recomputed:
            self.uses.mark(tapped.grad_fn, layer, nesting.forward, inputs)
        if isinstance(layer, Embedding) and nesting.stack and broadcast.may_be_broadcast(inputs[0]):
            nesting.broadcast_taps.append(tapped.grad_fn)
        return tapped

    # Backward

    def _begin_backward(self) -> None:
        """Notice, once in each of the user's passes, that the gradients have been cleared.

        Loops clear them in many ways, mostly without telling the optimizer, so this looks.
        """
        if self._backward_id == internals.backward_id():
            return
        self._backward_id = internals.backward_id()
        if self._accumulated and not any(map(_holds_gradient, self._accumulated)):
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

        def send(vector: Tensor) -> None:
            with self.sending() as anchors:
                if anchors:
                    torch.autograd.grad(
                        [edge], anchors, [vector.to(grad)], retain_graph=True, allow_unused=True
                    )

        self._listener.logits_reached(forward, forward.logits, grad.detach(), send)

    def _report(
        self, layer: Layer, forward: Forward, recomputed: bool, tap: Any, grad: Tensor
    ) -> None:
        key = layer.parameters[0]
        if self._sending and not self._listener.sends_to(key):
            return
        if not self._sending:
            if not internals.will_accumulate(self._live[key]):
                return
            self._begin_backward()
        if recomputed and self._listener.sends:
            raise self._refusal(f"the reentrant checkpoint of {layer.name!r}")
        captured = tap.saved_tensors
        if tap.unreduced is not None:
            # An embedding of width 1 may have been broadcast over features as well.
            grad = tap.unreduced.sum_to_size(*tap.unreduced.shape[:-1], grad.shape[-1]).to(
                grad.device
            )
            captured = (captured[0].expand(grad.shape[:-1]),)
        calls = self._open.setdefault((key, self._sending), {}).setdefault(forward, [])
        calls.append(Call(layer, captured, grad.detach()))
        if not self._listener.joins_calls:
            self._flush(key)

    def _guard(self, parameter: Tensor) -> None:
        if self._sending:
            raise self._refusal("an autograd Function that calls backward() itself")

    def _after_anchor(self, key: Tensor, grad: Tensor | None) -> None:
        if self._sending:
            self._flush(key)

    def _after_accumulate(self, key: Tensor, live: Tensor) -> None:
        self._flush(key)

    def _note_accumulated(self, key: Tensor) -> None:
        self._accumulated.add(key)

    def _flush(self, key: Tensor) -> None:
        for forward, calls in self._open.pop((key, self._sending), {}).items():
            self._listener.calls_reached(forward, calls, sent=self._sending)


def _holds_gradient(parameter: Tensor) -> bool:
    grad: Any = parameter.grad
    # Of a sharded gradient only this rank's part is read, as the other ranks may not be here.
    local = grad.to_local() if hasattr(grad, "to_local") else grad
    return grad is not None and (grad.is_sparse or bool(local.any()))
