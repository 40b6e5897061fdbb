"""Keeps the wrapped optimizer, and DDP, away from anything that has not been clipped and noised."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from kfacopt import internals
from kfacopt.distributed.placement import Placement
from kfacopt.engine import compiled
from kfacopt.engine.hook import Hook
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import LayerTypes, checked_types, survey, unwrap
from kfacopt.optim.base import CurvatureOptimizer
from kfacopt.samples.recorder import checked_names


class Trainable:
    """This tracks the parameters that the wrapped optimizer holds and that are not frozen.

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
        self.refresh()
        cleanup.enter_context(optimizer.register_step_pre_hook(Hook(self._before_step)))

    @property
    def device(self) -> torch.device:
        return next(iter(self.names)).device

    @property
    def devices(self) -> set[torch.device]:
        return {parameter.device for parameter in self.names}

    def refresh(self) -> None:
        """Catch up with parameters that have been added, frozen or unfrozen."""
        wanted = {p for p in parameters(self._optimizer) if p.requires_grad}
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
            raise RuntimeError("Give PrivateOptimizer the DDP wrapper, or call .module in loss_of.")

    def _note_ordinary_backward(self, parameter: Tensor) -> None:
        self.saw_ordinary_backward = True

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._may_step:
            raise RuntimeError(
                "The wrapped optimizer was stepped directly, with no clipping or noise. Step the "
                "PrivateOptimizer that wraps it, or close() that first."
            )


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def check_optimizer(optimizer: Optimizer) -> None:
    is_wrapper = isinstance(getattr(optimizer, "optimizer", None), Optimizer)
    if is_wrapper and "accelerate" in str(type(optimizer)):
        raise TypeError(
            "Wrap the plain optimizer, and give the PrivateOptimizer to accelerator.prepare. Call "
            "backward on the PrivateOptimizer, and step on what prepare returns."
        )
    if isinstance(optimizer, LBFGS):
        raise ValueError("LBFGS looks at the private loss itself. Use SGD or Adam.")
    if not isinstance(optimizer, CurvatureOptimizer):
        return
    check_state(optimizer.state)
    if optimizer._planner.settings.is_natural:
        raise ValueError(
            'update="natural" needs curvature, and that of private batches would void the '
            "guarantee. Use the default update, or whiten= with public or synthetic inputs."
        )


def check_state(state: Mapping[Any, Any]) -> None:
    # A layer that is not preconditioned still keeps running sizes of its gradients.
    states = [entry for entry in state.values() if isinstance(entry, Mapping)]
    if any(x.get("collections") or ("history" in x and x.get("offered")) for x in states):
        raise ValueError(
            "The optimizer's state holds curvature from earlier batches, which no noise protects. "
            "Wrap a new optimizer."
        )


def stop_collecting(optimizer: Optimizer, model: nn.Module, placement: Placement) -> None:
    """Stop a kfacopt optimizer from collecting curvature, so it sees only the noised gradient."""
    if isinstance(optimizer, CurvatureOptimizer):
        optimizer._collector.never_collect(model, placement)


def forward_assignments() -> None:
    """Make accelerate's wrapper pass on a new noise or bound, which it would otherwise ignore."""
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", None)
    for name in ("noise_multiplier", "max_norm", "max_grad_norm") if wrapper else ():
        if not hasattr(wrapper, name):
            setattr(wrapper, name, _forwarded(name))


def _forwarded(name: str) -> property:
    return property(
        lambda wrapper: getattr(wrapper.optimizer, name),
        lambda wrapper, value: setattr(wrapper.optimizer, name, value),
    )


@contextmanager
def without_reduction(wrapper: DistributedDataParallel | None) -> Iterator[None]:
    """Turn off DDP's collectives within this, so a rank with no examples may skip its forward."""
    if wrapper is None:
        yield
        return
    if wrapper.static_graph:
        raise ValueError("static_graph=True makes DDP reduce gradients by itself. Leave it out.")
    internals.finish_setup(wrapper)
    wrapper.require_forward_param_sync = False
    with wrapper.no_sync():
        yield
