"""Puts the tap into compiled graphs, or keeps `torch.compile` out of the way.

A graph holds no Python objects, so its taps report through a custom operator and a handle. The
handle's value names the hook, so one graph serves every step that collects, and every region of a
model that is compiled in regions.

A graph can report only the user's backward pass through layers that are called as modules. It may
overwrite what it saved, which rules out a second pass, and it hides the order of its operations.
"""

import itertools
import weakref
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kfacopt import internals
from kfacopt.containers import masked_positions, tensors_in
from kfacopt.engine.hook import Hook
from kfacopt.engine.tap import Tap, by_sample, keep_unreduced, may_be_shared
from kfacopt.layers.base import Layer

CAN_TAP = torch.__version__ >= "2.11"
"""Whether `torch.compile` is known to trace the wrappers."""

_numbers = itertools.count()
_hooks: weakref.WeakValueDictionary[int, Hook] = weakref.WeakValueDictionary()
_eager_holders: set[object] = set()
_stance = ExitStack()


def hold_eager(holder: object) -> None:
    """Make all compiled code run eagerly until the last holder has called `release_eager`."""
    if not _eager_holders:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_holders.add(holder)


def release_eager(holder: object) -> None:
    _eager_holders.discard(holder)
    if not _eager_holders:
        _stance.close()


class Handle:
    """A handle's `tensor` stands for a hook in a graph. It is on the CPU, so a read never waits."""

    @torch.inference_mode(False)
    def __init__(self, hook: Hook, requires_grad: bool) -> None:
        number = next(_numbers)
        self._hook = _hooks[number] = hook  # the table is weak, so this keeps the hook alive
        self.tensor = torch.tensor([number], dtype=torch.float64, device="cpu")
        self.tensor.requires_grad_(requires_grad)


class TracedLayer(NamedTuple):
    layer: Layer
    attribute: str
    """The name under which the module holds the layer's first parameter."""
    handle: Handle
    """Its hook takes the gradient at the output, and what was captured."""


@dataclass(eq=False)
class TracedModule:
    """A traced module holds what `torch.compile` traces after one module's `forward`."""

    module: nn.Module
    note: Handle
    """Its hook takes the inputs' mask, or None if the module has layers that cannot be tapped."""
    layers: list[TracedLayer] = field(default_factory=list)
    has_other_layers: bool = False

    def finish(self, args: Any, kwargs: Any, output: Any) -> Any:
        is_ours = not (torch.compiler.is_exporting() or internals.is_within_torch_func())
        if not (is_ours and torch.is_grad_enabled()):
            return output
        masked = masked_positions((args, kwargs))
        if masked is not None or self.has_other_layers:
            _note(self.note.tensor, masked)
        for layer, attribute, handle in self.layers:
            live, x = getattr(self.module, attribute), next(tensors_in((args, kwargs)))
            if isinstance(live, nn.Parameter) and live.requires_grad and output.requires_grad:
                captured = () if layer.weight is None else layer.capture(x.detach(), output)
                output = _tap(output, handle.tensor, may_be_shared(layer, x), *captured)
        return output


@torch.compiler.allow_in_graph
def _tap(y: Tensor, handle: Tensor, is_shared: bool, *captured: Tensor) -> Tensor:
    return Tap.apply(y, handle, _trace_report, is_shared, handle, *captured)


def _trace_report(tap: Any, grad: Tensor) -> Tensor:
    """Put a report into the backward graph. This runs once, on autograd's nodes, during tracing."""
    keep_unreduced([tap])  # the graph's end is unknown here, but later taps are reached first
    handle, *captured = tap.saved_tensors
    return _report(handle, next(_numbers), *by_sample(tap, grad, captured))


def _call(handle: Tensor, *args: Any) -> None:
    if (hook := _hooks.get(int(handle.detach()))) is not None:
        hook(*args)


# torch 2.6 cannot infer this schema from `list[Tensor]`.
@torch.library.custom_op(
    "kfacopt::report",
    mutates_args=(),
    schema="(Tensor handle, SymInt number, Tensor grad, Tensor[] captured) -> Tensor",
)
def _report(handle: Tensor, number: int, grad: Tensor, captured: list[Tensor]) -> Tensor:
    """Call the handle's hook. Return a gradient for the handle, or the compiler would drop this.

    `number` keeps the compiler from merging the reports of two calls that are alike.
    """
    _call(handle, grad, captured)
    return torch.zeros_like(handle)


@torch.library.custom_op("kfacopt::note", mutates_args=("handle",))
def _note(handle: Tensor, masked: Tensor | None) -> None:
    """Pass the mask to the hook. It claims to mutate the handle, so that the compiler keeps it."""
    _call(handle, None if masked is None else masked.clone())


_report.register_fake(lambda handle, *_: torch.empty_like(handle))
_note.register_fake(lambda *_: None)
