"""What the engine tells, and to whom."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from kfacopt.layers.call import Call


@dataclass(eq=False)
class Forward:
    """One call of the outermost module. Within it, row n is the same sample in every layer."""

    module: nn.Module | None = None
    returns_loss: bool = False
    """Whether it returned only scalars."""
    compiled: bool = False
    """Whether any of it ran as a compiled graph."""
    samples: int = 0
    """For the listener's use: the batch size."""
    shape: Sequence[int] | None = None
    """For the listener's use: the output's shape."""
    ignored: Tensor | None = None
    """For the listener's use: which of the logits' positions the loss leaves out."""
    masked: Tensor | None = None
    """Which of the inputs' positions are masked."""


@dataclass(eq=False)
class Head:
    """An output that a loss reads."""

    forward: Forward
    key: object
    logits: Tensor | None
    shown: int | None = None
    """The number under which a compiled graph reports the gradient at the logits."""
    handled: bool = False
    """Whether the listener has had its turn at the logits since the gradients were cleared."""


class Picked(NamedTuple):
    """What a compiled forward returned, with its logits and its inputs' mask found already."""

    shown: int
    masked: Tensor | None
    logits: Tensor | None
    tensors: Sequence[Tensor]


class Listener(Protocol):
    sends: bool
    """Whether it sends backward passes of its own."""
    refusal: str
    """The error for a graph that such a pass cannot run through, with `{}` for the cause."""
    joins_calls: bool
    """Whether it needs all calls that share a weight together. If not, none is held back."""
    holds_calls: bool
    """Whether it reads the calls of the user's pass any later than they come."""
    keeps_calls: bool
    """Whether it reads calls after the backward pass, when their inputs may have been reused."""

    def sends_to(self, parameter: Tensor) -> bool:
        """Whether its own passes have to reach the layer whose first parameter this is."""

    def picker(self, module: nn.Module) -> Callable[[object], Tensor | None]:
        """What finds the logits in this module's output. It has to be fit for `torch.compile`."""

    def logits(self, forward: Forward, inputs: object, output: object) -> Mapping[Any, Tensor]:
        """A forward has ended. Return the tensors at which to be called in backward, by key."""

    def logits_reached(
        self, head: Head, logits: Tensor, grad: Tensor, send: Callable[[Tensor], None]
    ) -> None:
        """The user's backward is at the logits. `send(vector)` runs another pass from there."""

    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        """A pass has reached these calls of one matrix: the user's pass, or one that was sent."""

    def restart(self) -> None:
        """The gradients were cleared, so all that was reported until now is void."""
