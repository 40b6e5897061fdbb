"""Defines `Listener`, to which the engine reports, and the records that it receives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kfacopt.engine.flow import Flow
from kfacopt.engine.uses import Uses
from kfacopt.layers.call import Call


@dataclass(eq=False)
class Forward:
    """A forward is one call of the outermost module. Its row n is one sample in every layer."""

    module: nn.Module | None = None
    masked: Tensor | None = None
    """Which of the inputs' positions are masked."""
    shape: Sequence[int] | None = None
    """The output's shape, if the listener has to find out which positions the loss ignores."""
    ignored: Tensor | None = None
    """The positions that the loss ignores, once the listener knows them."""
    samples: int = 0
    """The batch size, if a time-first module has shown it. The listener may set it too."""


@dataclass(eq=False)
class Head:
    """A head is an output that a loss reads."""

    forward: Forward
    key: object
    logits: Tensor | None
    is_handled: bool = False
    """Whether `logits_reached` has been called since the gradients were last cleared."""


class Listener(ABC):
    """A listener receives each layer's calls. Its other methods are optional."""

    sends = False
    """Whether it sends backward passes of its own."""
    refusal = "{}"
    """The error for a graph that such a pass cannot run through, with `{}` for the cause."""
    joins_calls = False
    """Whether it needs all calls that share a weight together. If not, none is held back."""
    holds_calls = False
    """Whether it reads a call of the user's pass later than the moment it is reported."""
    keeps_calls = False
    """Whether it reads calls after the backward pass, when their inputs may have been reused."""
    taps_derivatives = False
    """Whether the uses of a weight in a graph made by `create_graph=True` are reported too."""
    uses: Uses | None = None
    """If set, the engine marks in it each use of a weight that it taps."""
    flow: Flow | None = None
    """If set, the engine passes it every module's output, to infer the matrices' roles."""

    @abstractmethod
    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        """Receive calls of one matrix, from the user's pass or from one that was sent."""

    def sends_to(self, parameter: Tensor) -> bool:
        """Return whether its own passes have to reach the layer whose first parameter this is."""
        return True

    def forward_began(self) -> None:  # noqa: B027
        """Prepare for a run of the outermost module with gradients enabled."""

    def forward_ended(
        self, forward: Forward, inputs: object, output: object, result: object
    ) -> Mapping[Any, Tensor]:
        """Return the tensors at which `logits_reached` is to be called, by key.

        Args:
            result: The output. If that is only a loss, the last output of a part that was more.
        """
        return {}

    def logits_reached(  # noqa: B027
        self, head: Head, logits: Tensor, grad: Tensor, send: Callable[[Tensor], None]
    ) -> None:
        """Receive the user's gradient at the logits. `send(vector)` runs another pass from them."""

    def restart(self) -> None:  # noqa: B027
        """Discard all that was reported so far, because the gradients were cleared."""
