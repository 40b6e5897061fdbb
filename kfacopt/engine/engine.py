"""Hooks a model, and taps the output of each of its layers in the forward pass."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt.engine import broadcast, eager, internals, traced
from kfacopt.engine.backward import Backward
from kfacopt.engine.eager import Eagerly
from kfacopt.engine.flow import Flow
from kfacopt.engine.hook import Hook, ignore
from kfacopt.engine.listener import Head, Listener, Picked
from kfacopt.engine.marker import Marker, run_eagerly
from kfacopt.engine.nesting import Nesting, Shown
from kfacopt.engine.operators.mode import Operators, Within
from kfacopt.engine.operators.weights import Weights
from kfacopt.engine.outputs import edge_before_casts, masked_positions, new_nodes_behind, tensors_in
from kfacopt.engine.replay import Replayed
from kfacopt.engine.tap import Tap
from kfacopt.engine.traced import Handle, TracedLayer, TracedModule, Tracer
from kfacopt.engine.uses import Missed, Uses
from kfacopt.layers.base import Layer


class Engine(Backward):
    """The hooks for one stretch of work, such as one optimizer step. `close` removes them.

    This class hooks modules and taps their outputs. Its base has what follows in backward passes.

    Args:
        eagerly: If given, the hooks are not compiled along with the model.
    """

    def __init__(self, listener: Listener, eagerly: Eagerly | None = None) -> None:
        super().__init__(listener)
        self._eagerly = eagerly
        self.uses: Uses | None = None
        """If set, it is told of every layer's call."""
        self.searched: Missed | None = None
        """If set as well, it gains what each forward's graph holds that no layer accounts for."""
        self.flow: Flow | None = None
        """If set, it is shown every module's output."""
        self.is_incomplete = False
        """Whether some calls are known to have gone unreported."""
        self._late = self._cleanup.enter_context(ExitStack())
        self._late_module: nn.Module | None = None
        if eagerly is not None and eagerly.whole_process:
            eager.hold(id(self))
        self._cleanup.callback(eager.release, id(self))
        self._hooked: set[nn.Module] = set()
        self._guarded: set[Tensor] = set()
        self._layers: dict[nn.Module, dict[Tensor, Layer]] = {}
        self._sought_in: dict[nn.Module, dict[object, Layer]] = {}
        """The layers whose operations are looked for while each module runs."""
        self._nestings: dict[int, Nesting] = {}
        """By thread. The first to train gets the one that compiled code knows."""
        self._first_nesting, self._walker = Nesting(), object()

    def watch(self, model: nn.Module, layers: Iterable[Layer]) -> None:
        """Report these layers, and treat the outermost part of `model` that is called as whole."""
        layers = list(layers)
        if self._eagerly is None and self._tracer is None:
            key = id(layers[0].parameters[0] if layers else model)
            self._tracer = Tracer(key, self._first_nesting, self._listener.sends)
        unbound: dict[Tensor, list[Layer]] = {}
        for layer in layers:
            if not layer.compiles:  # any module that holds its weight may use it
                unbound.setdefault(layer.parameters[0], []).append(layer)
                self._note_attribute(layer)
                eager.hold(id(self))
                continue
            if layer.module not in self._layers:
                self._hook_layer(layer.module)
            self._note_layer(layer)
            if layer.by_operator:
                self._seek_in(layer.module, [layer])
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            if module not in self._hooked and next(module.parameters(), None) is not None:
                self._hook_module(module)
            # A computed weight is used only once the call that computed it has ended.
            if unbound and not isinstance(module, nn.utils.parametrize.ParametrizationList):
                self._seek_in(module, [x for p in module.parameters() for x in unbound.get(p, ())])
        for parameter in model.parameters() if self._listener.sends else ():
            if parameter.requires_grad and parameter not in self._guarded:
                self._guarded.add(parameter)
                self.on_accumulate(parameter, self._guard)

    def search(self, method: Callable[[nn.Module], None]) -> None:
        """Call `method(module)` before any module runs. If that watches it, `catch_up` follows."""
        hook = Hook(self._before_any_module, Hook(method), traced=ignore)
        self.keep(nn.modules.module.register_module_forward_pre_hook(hook))

    def watches(self, module: nn.Module) -> bool:
        return module in self._hooked

    def catch_up(self, module: nn.Module) -> None:
        """For a module whose pre-hooks torch had listed before it was watched."""
        if not self.watches(module):
            return
        self._enter(module, ())
        if module in self._sought_in and (context := self._operators(module)) is not None:
            # Its `forward` had been looked up too, and so has no marker. FSDP has yet to gather it.
            self._late.close()
            self._late.enter_context(context)
            self._late_module, self.is_incomplete = module, True

    def at_node(self, node: Node, method: Callable[..., Any], *bound: Any) -> None:
        """Call `method(*bound, gradients)` before the node runs. It may return other gradients."""
        node.register_prehook(Hook(method, *bound))

    @property
    def _nesting(self) -> Nesting:
        if (thread := threading.get_ident()) not in self._nestings:
            self._nestings[thread] = Nesting() if self._nestings else self._first_nesting
        return self._nestings[thread]

    def _is_bystander(self) -> bool:
        """Whether the running forward is none of ours: transformed, or wholly without gradients."""
        if self.is_paused or internals.is_transformed():
            return True
        nesting = self._nestings.get(threading.get_ident())
        return not (torch.is_grad_enabled() or (nesting and nesting.stack))

    def _hook_module(self, module: nn.Module) -> None:
        self._hooked.add(module)
        own = self._traced_module(module)
        self._keep_steady(
            module.register_forward_pre_hook(Hook(self._enter, traced=own.enter if own else None))
        )
        leave = Hook(self._leave, traced=own.leave if own else None)
        self._keep_steady(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
        if self._eagerly is not None and not self._eagerly.whole_process:
            self._mark(module).around = run_eagerly

    def _hook_layer(self, module: nn.Module) -> None:
        self._layers[module], own = {}, self._traced_module(module)
        # First in line, so that a user's hook cannot change the output before it is seen.
        hook = Hook(self._after_layer, traced=own.after_layer if own else None)
        self._keep_steady(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        if own is not None:
            self._mark(module)

    def _seek_in(self, module: nn.Module, layers: Sequence[Layer]) -> None:
        if layers and module not in self._sought_in:
            own = self._traced.get(module)
            context = Hook(self._operators, module, traced=own.operators if own else ignore)
            self._mark(module).around = Within(context).around
        for layer in layers:
            kind = layer.parameters[0], type(layer), layer.transposed
            self._sought_in.setdefault(module, {})[kind] = layer

    def _keep_steady(self, handle: torch.utils.hooks.RemovableHandle) -> None:
        self.keep(handle if self._tracer is None else internals.renumber(handle))

    def _note_layer(self, layer: Layer) -> None:
        layers = self._layers[layer.module]
        layers[layer.parameters[0]] = layer
        self._note_attribute(layer)
        if (own := self._traced.get(layer.module)) is not None:
            own.layers = [
                TracedLayer(x, self._attributes[x].split("."), self._handle(self._report_traced, x))
                for x in layers.values()
            ]

    def _note_attribute(self, layer: Layer) -> None:
        key, named = layer.parameters[0], layer.module.named_parameters(remove_duplicate=False)
        self._attributes[layer] = next((name for name, p in named if p is key), "weight")

    def _mark(self, module: nn.Module) -> Marker:
        marker = Marker.put_on(module)
        self._cleanup.callback(marker.take_off, module)
        return marker

    def _traced_module(self, module: nn.Module) -> TracedModule | None:
        if self._tracer is not None and module not in self._traced:
            self._traced[module] = TracedModule(
                self._tracer,
                self._handle(self._after_graph, module),
                self._listener.picker(module),
            )
        return self._traced.get(module)

    def _handle(self, method: Callable[..., None], subject: object) -> Tensor:
        if subject not in self._handles:
            self._handles[subject] = Handle(Hook(method, subject))
        return self._handles[subject].tensor

    # Forward

    def _before_any_module(self, method: Hook, module: nn.Module, args: Any) -> None:
        if not internals.is_transformed():
            method(module)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if internals.backward_id() is None:
            if not self._is_bystander():
                self._nesting.enter(module)
        elif self._sent.running_id is not None and module.training:
            self._sent.keep_buffers(module)

    def _after_graph(self, module: nn.Module, ordinal: int, output: Picked) -> None:
        """A compiled graph has made a whole call of the module."""
        self._enter(module, ())
        self._leave(module, (), {}, output, ordinal)

    # Another thread may call these two while they are put on or taken off, and then torch leaves
    # out the keyword arguments.

    def _leave(
        self,
        module: nn.Module,
        args: Any,
        kwargs: Any,
        output: Any = None,
        ordinal: int = traced.ENCLOSED,
    ) -> None:
        if module is self._late_module:
            self._late.close()
        if self._is_bystander():
            return
        if self.flow is not None:
            self.flow.follow(tensors_in(output))
        if self._listener.sends:
            stored = [x for x in vars(module).values() if isinstance(x, Tensor)]
            self._sent.keep_gradients(tensors_in((args, kwargs, output, stored)))
        ended = self._nesting.leave(module, output)
        if ended is None or output is None or not torch.is_grad_enabled():  # None: an exception
            return
        forward, result, taps, shown = ended
        if self.flow is not None:  # a weight that a fused loss takes has had no tap to note it
            layers = (x for part in module.modules() for x in self._layers.get(part, {}).values())
            for layer in layers:
                if (live := self._trained(layer)) is not None:
                    self.flow.stand_ins.setdefault(layer.parameters[0], live)
        ends = [x.grad_fn for x in tensors_in(output)]
        if taps:
            broadcast.keep_unreduced(taps, ends)
        if self._listener.holds_calls and not self._may_overwrite:
            nodes = new_nodes_behind(ends, self._walker)
            self._may_overwrite = any(map(internals.is_custom_function, nodes))
        if self._tracer is not None:
            self._tracer.claim(forward, ordinal, output, (args, kwargs))
        if isinstance(output, Picked):
            forward.masked, shown = output.masked, (output.logits, output.shown)
        else:
            forward.masked = masked_positions((args, kwargs))
        if self.uses is not None and self.searched is not None and not forward.compiled:
            self.searched.extend(self.uses.behind(tensors_in(output), only_new=True))
        for key, logits in self._listener.logits(forward, (args, kwargs), result).items():
            if logits.grad_fn is not None:
                self._hook_logits(Head(forward, key, logits.detach()), logits, shown)

    def _hook_logits(self, head: Head, logits: Tensor, shown: Shown) -> None:
        self._heads.add(head)
        edge, (candidate, number) = edge_before_casts(logits), shown
        if (
            candidate is not None
            and candidate.grad_fn
            and edge_before_casts(candidate)[:2] == edge[:2]
        ):
            head.shown = number
        edge.node.register_prehook(Hook(self._at_logits, head, edge.output_nr))
        if head.forward.compiled and (source := traced.compiled_source(edge.node)) is not None:
            source.register_prehook(Hook(self._behind_logits, head))

    def _taps(self) -> bool:
        """A checkpoint's second run has to save what its first did, even during a pause."""
        is_paused = self.is_paused and self._sent.running_id is None
        return torch.is_grad_enabled() and not (is_paused or internals.is_transformed())

    def _after_layer(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        if output is None or not self._taps():
            return None
        for layer in self._layers.get(module, {}).values():
            if isinstance(layer, Replayed):
                if self._in_use(layer) is layer.parameters[0]:
                    output = layer.tap_outputs((args, kwargs), output, self._attach)
            elif isinstance(output, Tensor) and not layer.by_operator:
                output = self._tap(layer, next(tensors_in((args, kwargs))), output)
        return output

    def _operators(self, module: nn.Module) -> AbstractContextManager[None] | None:
        if not self._taps():
            return None
        sought = [(x, self._trained(x)) for x in self._sought_in[module].values()]
        hooked = [
            self._in_use(x) for x in self._layers.get(module, {}).values() if not x.by_operator
        ]
        return Operators.around(self._attach, Weights(module, sought, hooked))

    def _trained(self, layer: Layer) -> Tensor | None:
        """`_in_use`, if that is what the optimizer trains.

        FSDP runs a module on the gathered whole of a sharded parameter. Any other stand-in, as from
        `functional_call`, is not ours.
        """
        try:
            key, live = layer.parameters[0], self._in_use(layer)
        except AttributeError:  # as when a norm or pruning has been taken off it
            return None
        return live if live is key or (type(key) is not nn.Parameter and live.is_leaf) else None

    def _tap(self, layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        live, is_dense = self._trained(layer), x.layout == torch.strided and not x.is_nested
        return self._attach(layer, [x], y, live) if live is not None and is_dense else y

    def _attach(
        self, layer: Layer, inputs: Sequence[Tensor], y: Tensor, live: Tensor | None = None
    ) -> Tensor:
        key = layer.parameters[0]
        live = key if live is None else live
        if not (y.requires_grad and live.requires_grad):
            return y
        if self._listener.sends and internals.in_selective_checkpoint():
            if not layer.compiles:  # going without its curvature is better than a refusal
                return y
            raise self._refusal(f"the selective checkpoint of {layer.name!r}")
        if key not in self._anchors:
            self._anchors[key] = anchor = torch.zeros((), device=y.device, requires_grad=True)
            self.keep(anchor.register_hook(Hook(self._after_anchor, key)))
        self._hook_accumulation(key, live)
        if self.flow is not None:
            self.flow.stand_ins[key] = live
        if isinstance(layer, Replayed):
            captured = layer.capture_all(inputs, y)
        else:
            is_needless = layer.weight is None or layer.held
            captured = () if is_needless else layer.capture(inputs[0].detach(), y)
        if self._listener.keeps_calls:
            captured = tuple(tensor.clone() for tensor in captured)
        nesting, recomputed = self._nesting, internals.backward_id() is not None
        report = Hook(self._report, layer, nesting.forward, recomputed)
        tapped: Tensor = Tap.apply(y, self._anchors[key], report, *captured)
        if self.uses is not None and tapped.grad_fn is not None and not recomputed:
            self.uses.mark(tapped.grad_fn, layer, nesting.forward, inputs)
        if nesting.stack and inputs and broadcast.may_be_broadcast(layer, inputs[0]):
            nesting.broadcast_taps.append(tapped.grad_fn)
        return tapped
