"""Hooks a model, and tells a listener what each backward pass brings to each layer."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from kfacopt.engine import broadcast, eager, internals, traced
from kfacopt.engine.eager import Eagerly
from kfacopt.engine.hook import Hook, ignore
from kfacopt.engine.listener import Forward, Head, Listener, Picked
from kfacopt.engine.marker import Marker, run_eagerly
from kfacopt.engine.nesting import Nesting, Shown
from kfacopt.engine.operators.mode import Operators, Within
from kfacopt.engine.operators.weights import Weights
from kfacopt.engine.outputs import edge_before_casts, masked_positions, new_nodes_behind, tensors_in
from kfacopt.engine.passes import SentPasses, UserPasses
from kfacopt.engine.replay import Replayed
from kfacopt.engine.tap import Tap
from kfacopt.engine.traced import Handle, TracedLayer, TracedModule, Tracer
from kfacopt.engine.uses import Missed, Uses
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call

_UNCLAIMED = (
    "its compiled forward lies within a checkpoint, or does not return all that it computes"
)
_ONE_PASS = "a compiled part of it that holds no layer allows only one backward pass"
_NO_LOGITS = "its compiled graph takes a loss of logits whose gradient it does not show"


class _FoundError(Exception):
    """Ends a pass that has reached the gradient it was looking for."""


class Engine:
    """The hooks for one stretch of work, such as one optimizer step. `close` removes them.

    Two kinds of backward pass are reported: the user's, if it adds to a watched parameter's
    `.grad`, and those that the listener sends itself. Any other leaves no trace.

    Args:
        eagerly: If given, the hooks are not compiled along with the model.
    """

    def __init__(self, listener: Listener, eagerly: Eagerly | None = None) -> None:
        self._listener, self._eagerly = listener, eagerly
        self.uses: Uses | None = None
        """If set, it is told of every layer's call."""
        self.searched: Missed | None = None
        """If set as well, it gains what each forward's graph holds that no layer accounts for."""
        self.obstacle: Eagerly | None = None
        """Set if compiled code could not report all that it should have."""
        self.is_incomplete = False
        """Whether some calls are known to have gone unreported."""
        self.is_paused = False
        self._cleanup = ExitStack()
        self._late = self._cleanup.enter_context(ExitStack())
        self._late_module: nn.Module | None = None
        self._finalizer = weakref.finalize(self, self._cleanup.close)
        if eagerly is not None and eagerly.whole_process:
            eager.hold(id(self))
        self._cleanup.callback(eager.release, id(self))
        self._hooked: set[nn.Module] = set()
        self._guarded: set[Tensor] = set()
        self._layers: dict[nn.Module, dict[Tensor, Layer]] = {}
        self._sought_in: dict[nn.Module, dict[object, Layer]] = {}
        """The layers whose operations are looked for while each module runs."""
        self._attributes: dict[Layer, str] = {}
        # These two are keyed by a layer's first parameter.
        self._anchors: dict[Tensor, Tensor] = {}
        self._live: dict[Tensor, Tensor] = {}

        self._nestings: dict[int, Nesting] = {}
        """By thread. The first to train gets the one that compiled code knows."""
        self._first_nesting = Nesting()
        self._may_overwrite, self._walker = False, object()
        self._heads: weakref.WeakSet[Head] = weakref.WeakSet()

        self._tracer: Tracer | None = None
        self._traced: dict[nn.Module, TracedModule] = {}
        self._handles: dict[object, Handle] = {}
        self._sought: tuple[Node, int | None] | None = None

        self._sent, self._users = SentPasses(), UserPasses()
        self._open: dict[tuple[Tensor, int | None], dict[Forward, list[Call]]] = {}

    def close(self) -> None:
        self._finalizer()
        # A graph that the user still holds would otherwise keep its logits.
        for head in self._heads:
            head.logits = None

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

    def forget(self) -> None:
        """Report no layer until it is watched again."""
        for layers in self._layers.values():
            layers.clear()
        for sought in self._sought_in.values():
            sought.clear()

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

    def at_node(self, node: Node, method: Callable[..., Any], *bound: Any) -> None:
        """Call `method(*bound, gradients)` before the node runs. It may return other gradients."""
        node.register_prehook(Hook(method, *bound))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No forward or backward pass within this is reported."""
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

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

    def _refusal(self, cause: str) -> RuntimeError:
        return RuntimeError(self._listener.refusal.format(cause))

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

    def _layer_handles(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each with its layer's first parameter, if any code may be using them."""
        if self._tracer is not None and self._tracer.has_traced:
            for own in self._traced.values():
                yield from ((x.layer.parameters[0], x.handle) for x in own.layers)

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
        if self._listener.sends:
            stored = [x for x in vars(module).values() if isinstance(x, Tensor)]
            self._sent.keep_gradients(tensors_in((args, kwargs, output, stored)))
        ended = self._nesting.leave(module, output)
        if ended is None or output is None or not torch.is_grad_enabled():  # None: an exception
            return
        forward, result, taps, shown = ended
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

    def _in_use(self, layer: Layer) -> Tensor:
        """What the module holds now in place of the layer's first parameter."""
        tensor: Tensor = attrgetter(self._attributes[layer])(layer.module)
        return tensor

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
        self._follow(key, live)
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

    def _follow(self, key: Tensor, live: Tensor) -> None:
        """Each of these hooks runs once every call that uses the matrix has reported."""
        if key not in self._live:
            # Under FSDP, only once the gradient has been reduced into the shard.
            self.on_accumulate(key, self._users.note_accumulated)
        if self._live.get(key) is not live:
            self._live[key] = live
            self.keep(live.register_post_accumulate_grad_hook(Hook(self._after_accumulate, key)))

    # Backward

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
        if grad is None and (grad := self._seek(head, node, grads)) is None:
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

    def _seek(self, head: Head, node: Node, grads: Sequence[Tensor | None]) -> Tensor | None:
        """The gradient at logits whose loss lies in the same compiled graph.

        The graph's backward is run as far as the first layer behind them, which reports it.
        """
        edges = [GradientEdge(node, nr) for nr, grad in enumerate(grads) if grad is not None]
        given = [grad for grad in grads if grad is not None]
        handles = [handle.tensor for handle in self._handles.values()]
        self._sought = node, head.shown
        try:
            with self.sending([node]):
                if edges and handles:
                    torch.autograd.grad(edges, handles, given, True, allow_unused=True)
        except _FoundError as found:
            grad: Tensor = found.args[0]
            found.args = ()  # or the traceback's cycle would keep it
            return grad
        finally:
            self._sought = None
        return None

    def _give_up(self, reason: str) -> None:
        may_break = self._tracer is None or self._tracer.may_break
        self.obstacle = self.obstacle or Eagerly(reason, whole_process=not may_break)

    def _is_wanted(self, key: Tensor) -> bool:
        """Whether the listener is to hear of what the running pass brings to this matrix."""
        if self._sent.running_id is not None:
            return self._sought is None and self._listener.sends_to(key)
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
            self._file(forward, Call(layer, *part))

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
        is_sought = self._sought == (internals.running_node(), shown)
        if is_sought and at_logits is not None and self._sent.running_id is not None:
            raise _FoundError(at_logits)
        self._follow(key := layer.parameters[0], self._in_use(layer))
        if not self._is_wanted(key):
            return None
        if (forward := self._tracer.running_forward(ordinal)) is None:
            return self._give_up(_UNCLAIMED)
        if self._listener.holds_calls:
            # The graph goes on to use their memory for other things.
            grad, *captured = (x.clone() for x in (grad, *captured))
        return self._file(forward, Call(layer, [x.detach() for x in captured], grad.detach()))

    def _file(self, forward: Forward, call: Call) -> None:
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
