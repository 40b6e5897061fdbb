"""Watches every trainable parameter of a model, and hands over whole backward passes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from kfacopt import internals
from kfacopt.distributed.dtensors import is_sharded
from kfacopt.engine.engine import Engine
from kfacopt.engine.listener import Forward, Listener
from kfacopt.engine.uses import Graph, Uses
from kfacopt.layers.call import Call
from kfacopt.layers.discovery import LayerTypes, WeightMatrix, checked_types, survey, unwrap
from kfacopt.samples.replay import Replayed, direct_parameters

Reached = list[tuple[Forward, Call]]
Receiver = Callable[[Forward, Call], None]


class Recorder(Listener):
    """This is the engine's listener where gradients must be exact. `close` removes its hooks."""

    sends = True
    uses: Uses
    wants_gradients = False
    """True if only per-sample gradients are wanted, so the layers' rows need not be samples."""
    refusal = (
        "Per-sample gradients take backward passes of their own, which {} does not allow. Use "
        "plain checkpointing with use_reentrant=False."
    )

    def __init__(
        self, model: nn.Module, parameters: Iterable[Tensor], layer_types: LayerTypes | None
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
        self.model, self.names = unwrap(model), checked_names(unwrap(model), set(parameters))
        self._receive: Receiver | None = None
        wanted = set(self.names)
        self.matrices = survey([self.model], wanted, checked_types(layer_types or {})).matrices
        layers = [layer for matrix in self.matrices for layer in matrix.layers]
        covered = {
            (module, p)
            for layer in layers
            for module in layer.module.modules()
            for p in layer.parameters
        }
        for name, module in self.model.named_modules():
            direct = direct_parameters(module)
            uncovered = {key: p for key, p in direct if p in wanted and (module, p) not in covered}
            if uncovered and "parametrizations" not in name.split("."):
                layers.append(Replayed(name, module, uncovered))
        self.layers = layers
        self.replayed: set[Tensor] = {
            p for layer in layers if isinstance(layer, Replayed) for p in layer.parameters
        }
        self.uses, self.engine = Uses(wanted), Engine(self, is_eager=True)
        try:
            self.engine.watch(self.model, layers)
        except BaseException:
            self.engine.close()
            raise

    @property
    def complete_matrices(self) -> list[WeightMatrix]:
        """Return the matrices whose layers account for every use of their parameters."""
        return [
            matrix for matrix in self.matrices if self.replayed.isdisjoint(matrix.layer.parameters)
        ]

    def watch_stacks(self) -> list[WeightMatrix]:
        """Report the routed rows of stacked experts too, for their factors. Return the stacks."""
        wanted = {parameter for parameter in self.replayed if parameter.dim() == 3}
        matrices = survey([self.model], wanted, {}, sought=wanted).matrices
        stacks = [matrix for matrix in matrices if matrix.layer.is_stack]
        self.engine.watch(self.model, [layer for stack in stacks for layer in stack.layers])
        return stacks

    def close(self) -> None:
        self.engine.close()

    def checked_graph(self, outputs: Iterable[Tensor], allows_strays: bool = False) -> Graph:
        """Return the graph behind the outputs. Raise if part of a gradient would go unseen."""
        graph = self.uses.behind(outputs)
        if "CheckpointFunctionBackward" in graph.operations:
            raise RuntimeError(self.refusal.format("reentrant checkpointing"))
        if graph.strays and not allows_strays:
            raise self.stray_error(graph.strays[0])
        return graph

    def stray_error(self, parameter: Tensor) -> RuntimeError:
        return RuntimeError(
            f"{self.names[parameter]!r} is used outside a call of its module, reaches the loss by "
            "a value that the module does not return, is in a derivative of an unknown module, or "
            "was used before the hooks were on, so its per-sample gradients are not known. "
            "Tie it to a layer that is called as a module, leave any penalty on it out of the "
            "loss, or freeze it."
        )

    def send(
        self, outputs: Sequence[Tensor], vectors: Sequence[Tensor], retain_graph: bool = True
    ) -> list[Call]:
        """Run one backward pass, and return the calls that it reaches."""
        calls: list[Call] = []
        send({self: lambda _, call: calls.append(call)}, outputs, vectors, retain_graph)
        return calls

    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        for call in calls:
            if sent and self._receive is not None:
                self._receive(forward, call)
            else:
                self.reached_by_user(forward, call)

    def reached_by_user(self, forward: Forward, call: Call) -> None:
        """Handle a call that the user's backward pass has reached."""

    def further_ends(self, outputs: Sequence[Tensor]) -> list[GradientEdge]:
        """Return the edges that a pass from these outputs must reach, besides the layers."""
        return []


def send(
    receivers: Mapping[Recorder, Receiver],
    outputs: Sequence[Tensor],
    vectors: Sequence[Tensor],
    retain_graph: bool,
) -> None:
    """Run one backward pass that changes no `.grad`, and give each call to its receiver."""
    with ExitStack() as stack:
        ends: list[Any] = []
        for recorder, receive in receivers.items():
            sending = recorder.engine.backward.sending(y.grad_fn for y in outputs)
            ends += stack.enter_context(sending)
            ends += recorder.further_ends(outputs)
            recorder._receive = receive
            stack.callback(setattr, recorder, "_receive", None)
        if ends:
            torch.autograd.grad(outputs, ends, vectors, retain_graph, allow_unused=True)


def checked_names(model: nn.Module, wanted: set[Tensor]) -> dict[Tensor, str]:
    """Return each parameter's name. Raise if any cannot have per-sample gradients."""
    names: dict[Tensor, str] = {p: name for name, p in model.named_parameters() if p in wanted}
    if len(names) < len(wanted):
        raise ValueError(
            "Some of the parameters do not belong to model. Pass the model they are in."
        )
    if not wanted:
        raise ValueError("The model has no trainable parameter.")
    for parameter, name in names.items():
        is_flat = any(hasattr(parameter, mark) for mark in internals.FSDP1_MARKS)
        if nn.parameter.is_lazy(parameter):
            raise ValueError(f"{name!r} is lazy. Run the model once first.")
        if is_flat or is_sharded(parameter) or parameter.is_complex():
            raise ValueError(
                f"{name!r} is sharded or complex, and per-sample gradients need whole, real "
                "parameters. DistributedDataParallel is supported."
            )
    return names
