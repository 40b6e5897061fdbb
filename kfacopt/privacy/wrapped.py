"""Keeps the wrapped optimizer, and DDP, away from anything that has not been clipped and noised."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer

from kfacopt import internals
from kfacopt.distributed.placement import Placement
from kfacopt.optim.base import CurvatureOptimizer


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def check_optimizer(optimizer: Optimizer) -> None:
    if isinstance(getattr(optimizer, "optimizer", None), Optimizer) and "accelerate" in str(
        type(optimizer)
    ):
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
    # A layer that earns no curvature still keeps running sizes of its gradients.
    states = [own for own in state.values() if isinstance(own, Mapping)]
    if any(own.get("collections") or ("history" in own and own.get("offered")) for own in states):
        raise ValueError(
            "The optimizer's state holds curvature from earlier batches, which no noise protects. "
            "Wrap a new optimizer."
        )


def stop_collecting(optimizer: Optimizer, model: nn.Module, placement: Placement) -> None:
    """Leave one of our optimizers the noised gradient alone to work from."""
    if isinstance(optimizer, CurvatureOptimizer):
        optimizer._collector.never_collect(model, placement)


def forward_assignments() -> None:
    """Make accelerate's wrapper pass on a new noise or bound, which it would keep in silence."""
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
    """DDP makes no collective within this, so a rank with no examples may skip its forward."""
    if wrapper is None:
        yield
        return
    if wrapper.static_graph:
        raise ValueError("static_graph=True makes DDP reduce gradients by itself. Leave it out.")
    internals.finish_setup(wrapper)
    wrapper.require_forward_param_sync = False
    with wrapper.no_sync():
        yield
