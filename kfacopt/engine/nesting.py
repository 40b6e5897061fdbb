"""Follows modules as they call each other, to know where a whole forward begins and ends."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from kfacopt.engine.listener import Forward
from kfacopt.engine.outputs import tensors_in

Shown = tuple[Tensor | None, int]
"""The last output whose gradient a compiled graph can report, and its number there."""


class Ended(NamedTuple):
    forward: Forward
    result: object
    """The output; or if that is only a loss, the last output of a part that was more than that."""
    broadcast_taps: list[Any]
    shown: Shown


def is_more_than_a_loss(output: object) -> bool:
    """Lightning's training_step, which is the forward under DDP, returns only its loss."""
    return any(tensor.dim() > 0 and tensor.requires_grad for tensor in tensors_in(output))


class Nesting:
    def __init__(self) -> None:
        self.stack: list[nn.Module] = []
        self.forward = Forward()
        self.broadcast_taps: list[Any] = []
        self.last_output: object = None
        self.shown: Shown = None, 0

    def enter(self, module: nn.Module) -> None:
        # An interrupt skips `leave`, so meeting the outermost module again starts afresh.
        if not self.stack or self.stack[0] is module:
            self.stack, self.broadcast_taps, self.last_output = [], [], None
            self.forward = Forward(module)
        self.stack.append(module)

    def leave(self, module: nn.Module, output: object) -> Ended | None:
        """The forward that has ended, if this was the outermost module."""
        if not self.stack or self.stack[-1] is not module:
            return None
        self.stack.pop()
        if is_more_than_a_loss(output):
            self.last_output = output
        if self.stack:
            return None
        result = output if self.last_output is None else self.last_output
        self.forward.returns_loss = result is not output
        ended = Ended(self.forward, result, self.broadcast_taps, self.shown)
        self.shown = None, 0
        self.forward, self.broadcast_taps, self.last_output = Forward(), [], None
        return ended
