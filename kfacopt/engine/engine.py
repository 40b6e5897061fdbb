"""Wraps a model's modules, and taps the output of each of their layers in the forward pass."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from kfacopt import internals
from kfacopt.containers import is_more_than_a_loss, masked_positions, tensors_in
from kfacopt.engine import compiled
from kfacopt.engine.backward import Backward
from kfacopt.engine.compiled import Handle, TracedLayer, TracedModule
from kfacopt.engine.derivatives import follow_derivatives
from kfacopt.engine.graph import marks, new_nodes_behind, nodes_behind
from kfacopt.engine.hook import Finish, Hook, Watcher, watching
from kfacopt.engine.listener import Forward, Listener
from kfacopt.engine.mode import ProductMode, Weights
from kfacopt.engine.passes import noting_retained_gradients
from kfacopt.engine.rules import RULES
from kfacopt.engine.tap import Tap, keep_unreduced, may_be_shared
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call


@dataclass
class _Running:
    """This is the state of the outermost forward that one thread is running."""

    forward: Forward
    result: object = None
    """The last output of any module that was more than a loss."""
    has_shared_taps: bool = False
    has_hidden_calls: bool = False
    """Whether a module ran without gradients, as one does within a reentrant checkpoint."""


class Engine:
    """The engine watches a model for one stretch of work, such as a step, until `close`.

    Dropping it closes it too.

    Args:
        is_eager: Whether all compiled code runs eagerly meanwhile.
    """

    def __init__(self, listener: Listener, is_eager: bool) -> None:
        self._listener, self.cleanup = listener, ExitStack()
        self._finalizer = weakref.finalize(self, self.cleanup.close)
        self.backward = Backward(listener, self.cleanup)
        self.is_incomplete = False
        """Whether some calls are known to have gone unreported."""
        self._modules: dict[nn.Module, TracedModule] = {}
        self._attributes: dict[Layer, str] = {}
        """The name under which each layer's module holds its first parameter."""
        self._at_output: dict[nn.Module, dict[Tensor, Layer]] = {}
        """The layers that are tapped at each module's output."""
        self._at_operations: dict[nn.Module, dict[object, Layer]] = {}
        """The layers whose operations are looked for while each module runs."""
        self._guarded: set[Tensor] = set()
        self._running: dict[int, _Running] = {}
        self._modes: dict[tuple[int, int | None], ProductMode] = {}
        self._walker, self._note = object(), Handle(Hook(self._note_compiled), False)
        self._latest = Forward()
        self._last_compiled_layer: Layer | None = None
        self.cleanup.callback(compiled.release_eager, id(self))
        if listener.sends:
            self.cleanup.enter_context(noting_retained_gradients())
        if is_eager:
            compiled.hold_eager(id(self))

    def close(self) -> None:
        self._finalizer()

    def watch(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        """Report these layers' calls. The outermost part of `model` that runs is one forward."""
        modules = [x for x in model.modules() if not isinstance(x, torch.jit.ScriptModule)]
        for module in modules:
            if module not in self._modules and next(module.parameters(), None) is not None:
                self._wrap(module)
        found_by_weight: dict[Tensor, list[Layer]] = {}
        for layer in layers:
            key, named = layer.parameters[0], layer.module.named_parameters(remove_duplicate=False)
            self._attributes[layer] = next((name for name, p in named if p is key), "weight")
            if layer.is_found:
                found_by_weight.setdefault(key, []).append(layer)
            else:
                self._watch_layer(layer)
        if found_by_weight:  # any module that holds such a weight may use it
            compiled.hold_eager(id(self))
            # A computed weight is used only once the call that computed it has ended.
            for module in (x for x in modules if not isinstance(x, ParametrizationList)):
                held = [x for p in module.parameters() for x in found_by_weight.get(p, ())]
                self._watch_operations(module, held)
        if self._listener.sends:
            for parameter in {p for p in model.parameters() if p.requires_grad} - self._guarded:
                self._guarded.add(parameter)
                self.backward.forbid_sent_gradient(parameter)

    def watches(self, module: nn.Module) -> bool:
        return module in self._modules

    def search(self, method: Callable[[nn.Module], None]) -> None:
        """Call `method(module)` before any module runs, so that it can watch that module."""
        internals.never_compile_alone(Hook.__call__)
        hook = Hook(self._before_any_module, Hook(method))
        self.cleanup.enter_context(nn.modules.module.register_module_forward_pre_hook(hook))

    def join_call(self, module: nn.Module) -> None:
        """Watch the call that is about to begin. torch has already looked up its `forward`."""
        if not self.watches(module) or (finish := self._enter(module)) is None:
            return
        # FSDP has yet to gather the weights that are looked for.
        self.is_incomplete |= module in self._at_operations
        once = self.cleanup.enter_context(ExitStack())
        once.callback(finish, (), {}, None)  # torch skips a hook after an interrupt
        hook = Hook(self._end_joined_call, once, finish)
        options = {"prepend": True, "with_kwargs": True, "always_call": True}
        once.enter_context(module.register_forward_hook(hook, **options))

    def _wrap(self, module: nn.Module) -> None:
        traced = self._modules[module] = TracedModule(module, self._note)
        watcher = Watcher(Hook(self._enter, module), traced.finish)
        self.cleanup.enter_context(watching(module, watcher))

    def _watch_layer(self, layer: Layer) -> None:
        if layer.module not in self._modules:
            self._wrap(layer.module)
        if layer.by_operator:
            self._watch_operations(layer.module, [layer])
            return
        called = self._at_output.setdefault(layer.module, {})
        called[layer.parameters[0]] = layer
        self._modules[layer.module].layers = [
            TracedLayer(x, self._attributes[x], Handle(Hook(self._report_compiled, x), True))
            for x in called.values()
        ]

    def _watch_operations(self, module: nn.Module, layers: Iterable[Layer]) -> None:
        for layer in layers:
            kind = layer.parameters[0], type(layer), layer.transposed
            self._at_operations.setdefault(module, {})[kind] = layer
            self._modules[module].has_other_layers = True

    # A module's call

    def _before_any_module(self, method: Hook, module: nn.Module, args: Any) -> None:
        if not is_transformed():
            method(module)

    def _end_joined_call(self, once: ExitStack, finish: Finish, _: nn.Module, *call: Any) -> Any:
        with once:
            return finish(*call)

    def _enter(self, module: nn.Module) -> Finish | None:
        """Begin a module's call. Return the function that ends it, or None if it is not watched."""
        backward, thread = self.backward, threading.get_ident()
        if backward.is_sending and module.training:
            backward.sent.keep_buffers(module)
        # A checkpoint's second run has to save what its first did, even during a pause.
        is_paused = backward.is_paused and not backward.is_sending
        if thread in self._running and not torch.is_grad_enabled():
            self._running[thread].has_hidden_calls = True
        if is_paused or is_transformed() or not torch.is_grad_enabled():
            return None
        undo, is_outermost = ExitStack(), False
        if internals.backward_id() is None and thread not in self._running:
            self._listener.forward_began()
            self._latest, is_outermost = Forward(module), True
            self._running[thread] = _Running(self._latest)
            undo.callback(self._running.pop, thread)
        if module in self._at_operations:
            undo.enter_context(self._seeking(module))
        return partial(self._leave, module, undo, is_outermost)

    @torch.compiler.disable
    def _leave(self, module: nn.Module, undo: ExitStack, is_outermost: bool, *call: Any) -> Any:
        *inputs, output = call
        running, listener = self._running.get(threading.get_ident()), self._listener
        with undo:
            if output is None or not self._finalizer.alive:  # None: an exception
                return output
            for layer in self._at_output.get(module, {}).values():
                if (live := self._live_parameter(layer)) is not None:
                    attach = partial(self._attach, None, live)
                    output = layer.tap_output(tuple(inputs), output, attach)
        if listener.flow is not None:
            listener.flow.follow(tensors_in(output))
        if running is not None and is_more_than_a_loss(output):
            running.result = output
        if running is not None and getattr(module, "batch_first", True) is False:
            batch_sizes = (y.shape[1] for y in tensors_in(output) if y.dim() == 3)
            running.forward.samples = next(batch_sizes, 0)
        if running is not None and is_outermost:
            self._end_forward(module, running, tuple(inputs), output)
        return output

    def _end_forward(self, model: nn.Module, running: _Running, inputs: Any, output: Any) -> None:
        listener, forward = self._listener, running.forward
        if listener.flow is not None:  # a weight that a fused loss takes has had no tap
            for layer in (x for m in model.modules() for x in self._at_output.get(m, {}).values()):
                self._live_parameter(layer)
        ends = [x.grad_fn for x in tensors_in(output)]
        if running.has_shared_taps:
            keep_unreduced(ends)
        for node in nodes_behind(ends) if running.has_hidden_calls else ():
            marks(node).setdefault((self._walker, Forward), forward)
        if listener.holds_calls and not self.backward.may_overwrite:
            nodes = new_nodes_behind(ends, self._walker)
            self.backward.may_overwrite = any(map(internals.is_custom_function, nodes))
        forward.masked = masked_positions(inputs)
        result = output if running.result is None else running.result
        if running.result is None:  # a compiled graph may hide the last part's output
            self._latest = Forward(masked=forward.masked)
        for key, logits in listener.forward_ended(forward, inputs, output, result).items():
            if logits.grad_fn is not None:
                self.backward.hook_logits(forward, key, logits)

    @contextmanager
    def _seeking(self, module: nn.Module) -> Iterator[None]:
        """Look for the module's weights. A backward pass does not inherit the forward's mode."""
        sought = [(x, self._live_parameter(x)) for x in self._at_operations[module].values()]
        called = map(self._live_parameter, self._at_output.get(module, {}).values())
        weights = Weights(module, sought, [x for x in called if x is not None])
        with ExitStack() as stack:
            if (key := (threading.get_ident(), internals.backward_id())) not in self._modes:
                mode = ProductMode(RULES, partial(self._attach, None))
                self._modes[key] = stack.enter_context(mode)
                stack.callback(self._modes.pop, key)
            stack.enter_context(self._modes[key].seeking(weights))
            yield

    def _live_parameter(self, layer: Layer) -> Tensor | None:
        """Return the tensor that the module now uses as the layer's first parameter, or None.

        FSDP runs a module on the gathered whole of a sharded parameter. Any other stand-in, as from
        `functional_call`, is not being trained, and gives None.
        """
        try:
            key, live = layer.parameters[0], attrgetter(self._attributes[layer])(layer.module)
        except AttributeError:  # as when a norm or pruning has been taken off it
            return None
        if live is not key:
            if type(key) is nn.Parameter or not live.is_leaf:
                return None
            if self._listener.flow is not None:
                self._listener.flow.stand_ins[key] = live
        return live

    def _attach(
        self,
        forward: Forward | None,
        live: Tensor,
        layer: Layer,
        inputs: Sequence[Tensor],
        y: Tensor,
    ) -> Tensor:
        """Return y with a tap on it, for one use of the layer in this or the running forward."""
        listener, backward, key = self._listener, self.backward, layer.parameters[0]
        if not (y.requires_grad and live.requires_grad):
            return y
        if listener.sends and internals.in_selective_checkpoint():
            if layer.is_found:  # going without its curvature is better than a refusal
                return y
            raise backward.refusal(f"the selective checkpoint of {layer.name!r}")
        backward.watch_gradient(key, live)
        captured = layer.to_save(inputs, y)
        if listener.keeps_calls:
            captured = tuple(tensor.clone() for tensor in captured)
        if (running := self._running.get(threading.get_ident())) is None:
            running = _Running(forward or self._forward_of_node())
        is_shared = bool(inputs) and may_be_shared(layer, inputs[0])
        running.has_shared_taps |= is_shared
        recomputed = internals.backward_id() is not None and not layer.in_derivative
        report = Hook(backward.report, layer, running.forward, recomputed)
        tapped: Tensor = Tap.apply(y, backward.anchor(key, y.device), report, is_shared, *captured)
        if listener.uses is not None and tapped.grad_fn is not None and not recomputed:
            listener.uses.mark(tapped.grad_fn, layer, running.forward, inputs)
            if listener.taps_derivatives and inputs:
                attach = Hook(self._attach, running.forward, live)
                follow_derivatives(tapped.grad_fn, layer, inputs[0], attach)
        return tapped

    def _forward_of_node(self) -> Forward:
        """Return the forward that the running reentrant checkpoint was made in."""
        notes = {} if internals.backward_id() is None else marks(internals.running_node())
        return notes.get((self._walker, Forward), self._latest)

    # Reports from compiled graphs

    def _note_compiled(self, masked: Tensor | None) -> None:
        self.backward.met_compiled_code = True
        if masked is not None and self._latest.module is None:
            self._latest.masked = masked

    def _report_compiled(self, layer: Layer, grad: Tensor, captured: Sequence[Tensor]) -> None:
        """Pass a compiled call to the listener at once, as the graph will reuse its memory."""
        backward, key = self.backward, layer.parameters[0]
        backward.met_compiled_code = True
        if backward.is_sending or (live := self._live_parameter(layer)) is None:
            return
        backward.watch_gradient(key, live)
        if not backward.is_wanted(key):
            return
        # Where the outermost module was compiled too, each forward's calls begin with its last.
        if self._latest.module is None and self._last_compiled_layer in (None, layer):
            self._last_compiled_layer = layer
            self._latest = Forward(masked=self._latest.masked, shape=grad.shape)
            self._listener.forward_began()
        call = Call(layer, [x.detach() for x in captured], grad.detach())
        self._listener.calls_reached(self._latest, [call], sent=False)


def is_transformed() -> bool:
    """Return whether the running code is being traced, exported or transformed by `torch.func`."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return is_traced or internals.is_within_torch_func()
