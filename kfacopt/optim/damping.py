"""Levenberg-Marquardt: trust the curvature as far as it predicts the loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import full_precision, working_dtype
from kfacopt.distributed.dtensors import gather_full
from kfacopt.isolation import buffers_kept, random_states, streams_at
from kfacopt.optim.planner import Planner
from kfacopt.preconditioners.curvature import Eigenbasis
from kfacopt.preconditioners.subgroup import gradient

_FACTOR = 2.0
_LIMITS = 1e-10, 1e10


class AdaptiveDamping:
    """This adapts damping by actual over predicted decrease (Martens and Grosse, 2015).

    Build it before the closure first runs, and call `adapt` after the update.
    """

    def __init__(self, planner: Planner, closure: Callable[[], Any] | None) -> None:
        if closure is None:
            raise ValueError('damping="auto" needs step(closure), with one that returns the loss.')
        self._planner, self._closure, plan = planner, closure, planner.current()
        self._devices = plan.devices
        self._random = random_states(self._devices)
        self._before = {p: p.detach().clone() for p in plan.trainable}

    @torch.no_grad()
    def adapt(self, loss: Tensor) -> None:
        """Scale every group's damping by how the step did, and take back an uphill step."""
        optimizer, predicted = self._planner.optimizer, self._predicted_decrease()
        with self._replay():
            losses = torch.stack([loss, self._closure().detach()]).to(working_dtype(loss))
        ranks = self._planner.placement.ranks
        ranks.all_reduce_sum([losses])
        before, after = (losses / ranks.size).tolist()
        actual, resolution = before - after, 4 * abs(before) * torch.finfo(loss.dtype).eps
        if not actual >= -resolution:  # which NaN is not
            factor = _FACTOR
            for parameter, value in self._before.items():
                parameter.copy_(value)
                if (momentum := optimizer.state[parameter].get("momentum")) is not None:
                    momentum.zero_()
        elif predicted <= 0:
            factor = 1.0
        elif predicted < resolution or actual > 0.75 * predicted:
            factor = 1 / _FACTOR
        else:
            factor = _FACTOR if actual < 0.25 * predicted else 1.0
        for group in optimizer.param_groups:
            group["damping"] = min(max(group["damping"] * factor, _LIMITS[0]), _LIMITS[1])

    def _predicted_decrease(self) -> float:
        """Return `−gᵀδ − ½ δᵀFδ` for the change δ that the weights have just made."""
        with full_precision(self._devices):
            change = {p: p.to(working_dtype(p)) - before for p, before in self._before.items()}
            moved = (p for p in change if p.grad is not None)
            terms = [gather_full((gradient(p).conj() * change[p]).sum()).real for p in moved]
            quadratics = []
            for matrix in (x for x in self._planner.plan.treatments if x.state["ready"]):
                step = matrix.layer.pack([gather_full(change[p]) for p in matrix.layer.parameters])
                if matrix.is_held and isinstance(curvature := matrix.preconditioner, Eigenbasis):
                    rotated = curvature.basis().multiply(step)
                    quadratics.append((rotated.square() * curvature.spectrum()).sum() / 2)
            terms.append(self._planner.owners.exchange.total(quadratics, next(iter(change))))
        return -sum(map(float, terms))

    @contextmanager
    def _replay(self) -> Iterator[None]:
        """Run with the first run's dropout, and leave gradients and buffers as they were."""
        grads = {p: p.grad for p in self._before}
        for parameter in grads:
            parameter.grad = None
        try:
            with streams_at(self._random), buffers_kept(self._planner.models), torch.enable_grad():
                yield
        finally:
            for parameter, grad in grads.items():
                parameter.grad = grad
