"""Follows the parameters that are trained privately, and any other way to move them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from kfacopt import internals
from kfacopt.engine import compiled
from kfacopt.engine.hook import Hook
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import LayerTypes, checked_types, survey, unwrap
from kfacopt.privacy import wrapped
from kfacopt.samples.recorder import checked_names


class Trainable:
    """The model's parameters that the wrapped optimizer holds and that are not frozen.

    Args:
        cleanup: Takes the callbacks that remove the hooks.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        layer_types: LayerTypes | None,
        cleanup: ExitStack,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
        self.model, self.layer_types = unwrap(model), checked_types(layer_types or {})
        wrappers = (part for part in model.modules() if isinstance(part, DistributedDataParallel))
        self.wrapper = next(wrappers, None)
        self.names: dict[Tensor, str] = {}
        self.layers: dict[Tensor, Layer] = {}
        """The known layers, each under its first parameter."""
        self.saw_ordinary_backward = False
        self._optimizer, self._cleanup, self._may_step = optimizer, cleanup, False
        self._hooked: set[Tensor] = set()
        self.follow()
        cleanup.enter_context(optimizer.register_step_pre_hook(Hook(self._before_step)))

    @property
    def device(self) -> torch.device:
        return next(iter(self.names)).device

    @property
    def devices(self) -> set[torch.device]:
        return {parameter.device for parameter in self.names}

    @property
    def numel(self) -> int:
        return sum(parameter.numel() for parameter in self.names)

    def follow(self) -> None:
        """Catch up with parameters that have been added, frozen or thawed."""
        wanted = {p for p in wrapped.parameters(self._optimizer) if p.requires_grad}
        if wanted and wanted == self.names.keys():
            return
        self.names = checked_names(self.model, wanted)
        matrices = survey([self.model], wanted, self.layer_types).matrices
        self.layers = {matrix.layer.parameters[0]: matrix.layer for matrix in matrices}
        for parameter in wanted - self._hooked:
            hook = Hook(self._note_ordinary_backward)
            self._cleanup.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        self._hooked |= wanted

    def step(self) -> None:
        """Step the wrapped optimizer, which refuses any other caller."""
        self._may_step = True
        try:
            self._optimizer.step()
        finally:
            self._may_step = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Let the model run within this: eagerly, with gradients, and under no other DDP."""
        # Lightning calls training_step from within its own wrapper's forward.
        hook = Hook(self._before_forward, internals.running_ddp())
        compiled.hold_eager(hook)
        try:
            with self.model.register_forward_pre_hook(hook), torch.enable_grad():
                yield
        finally:
            compiled.release_eager(hook)

    def _before_forward(self, outer: nn.Module | None, model: nn.Module, args: Any) -> None:
        if internals.running_ddp() not in (outer, self.wrapper):
            raise RuntimeError("Give PrivateOptimizer the DDP wrapper, not the module in it.")

    def _note_ordinary_backward(self, parameter: Tensor) -> None:
        self.saw_ordinary_backward = True

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._may_step:
            raise RuntimeError(
                "The wrapped optimizer was stepped directly, with no clipping or noise. Step the "
                "PrivateOptimizer that wraps it, or close() that first."
            )
