"""Brings the curvature up to date within `step()`: running averages, then roots or eigenbases.

Every decision rests on the state or on values summed over the ranks. So all ranks make the same
ones, and the same collectives.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfacopt.devices import from_host, working_dtype
from kfacopt.estimation.estimator import Estimator, sum_over_ranks
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role
from kfacopt.optim.planner import Planner
from kfacopt.optim.sums import Sums
from kfacopt.preconditioners.curvature import Eigenbasis, Power, refresh_together
from kfacopt.preconditioners.matrix import TrainedMatrix, Visibility
from kfacopt.preconditioners.policy import Treatment

_EMPIRICAL = (
    "The curvature of {} is the empirical Fisher. loss= gives none, as {}. That trains well; leave "
    "out loss= to accept it. For the GGN, see output=, class_dim=, and loss= for several heads."
)
_MISSING = (
    "{} had gradients but no statistics, and will go without curvature until that changes. A layer "
    "is seen only if it is used within a module's call, after the optimizer is built, and reached "
    'by .backward(); under update="natural", it must also be called as a module, and '
    "lead to the logits that loss= reads. Name layers in skip= to train them with AdamW."
)
_STRAY = (
    "The parameters of {} are also used where the optimizer cannot see, as by F.linear(x, "
    "layer.weight) or by a tied module with a forward of its own, and the curvature misses those "
    "uses. Make them through a plain nn.Linear or nn.Embedding, or name the layers in skip= to "
    "train them with AdamW."
)
_NOT_FINITE = "The statistics of {} were not finite, and were left out of the curvature."
_FAILED = (
    "The eigendecomposition failed for {}, in float64 too. The last good basis stays in use; a "
    "layer that has none yet takes AdamW steps."
)


class Usage(NamedTuple):
    """This records how one matrix was used in a step. Each field is a sum over the ranks."""

    has_gradient: Any = 0
    was_seen: Any = 0
    rows: Any = 0
    is_stray: Any = 0
    """Whether its weight had a use that none of its layers tapped."""
    is_fused: Any = 0
    is_flipped: Any = 0
    is_head: Any = 0
    is_hidden: Any = 0
    is_likely_head: Any = 0
    total: Any = 0
    """A number that is finite if its sums are."""


class BatchFacts(NamedTuple):
    """This records what holds for all matrices in a step. Each field is a sum over the ranks."""

    count: Any
    """What a mean over the step's data divides by."""
    is_empty: Any
    is_incomplete: Any
    had_forward: Any


class Averaged(NamedTuple):
    """How a step's sums entered a matrix's averages."""

    scale: float
    weight: float


def average(planner: Planner, sums: Sums) -> dict[TrainedMatrix, Averaged]:
    """Sum a step's statistics over the ranks, and move the averages. This waits for the device."""
    plan, settings, placement = planner.plan, planner.settings, planner.placement
    if not any(x.keeps_curvature or not x.state["offered"] for x in plan.treatments):
        return {}
    if sums.empirical and not (sums.is_incomplete or planner.has_warned_of_fisher):
        cause = sums.mismatch or "they do not lead to logits that it reads"
        affected = (matrix for matrix in plan.treatments if matrix.parameter in sums.empirical)
        planner.warn_of(_EMPIRICAL.format("{}", cause), affected)
        planner.has_warned_of_fisher = True
    # What this rank did not meet, another may have.
    estimators = {
        matrix: sums.estimator(matrix)
        for matrix, treatment in plan.treatments.items()
        if treatment.is_measured and (matrix.parameter in sums.measured or placement.ranks.size > 1)
    }
    rows = [
        _usage(x, treatment, sums, estimators.get(x)) for x, treatment in plan.treatments.items()
    ]
    overall = BatchFacts(sums.count, sums.empty_batches, sums.is_incomplete, sums.had_forward)
    batch, usages = _sum_and_read(overall, rows, estimators, planner)
    by_matrix = dict(zip(plan.treatments, usages, strict=True))
    _record_use(planner, batch, by_matrix)

    scale, averaged = sums.objective.scale(batch.count, placement.data_size), {}
    seen = [matrix for matrix in estimators if by_matrix[matrix].was_seen]
    for matrix in (matrix for matrix in seen if math.isfinite(by_matrix[matrix].total)):
        averaged[matrix] = Averaged(scale, settings.weight(matrix.state["collections"]))
        matrix.state.update(collections=matrix.state["collections"] + 1, stale=True)
        if matrix.is_held:
            matrix.preconditioner.update(estimators[matrix], *averaged[matrix])
    planner.warn_of(_NOT_FINITE, (matrix for matrix in seen if matrix not in averaged))
    return {matrix: x for matrix, x in averaged.items() if sums.awaits_basis(matrix)}


def decompose_matrices(planner: Planner, due: Mapping[TrainedMatrix, Power]) -> None:
    powers = {matrix.preconditioner: power for matrix, power in due.items()}
    owners = {matrix.preconditioner: matrix.owner for matrix in due if matrix.owner is not None}
    results = refresh_together(powers, planner.placement.ranks, owners)
    succeeded = dict(zip(due, results, strict=True))
    for matrix in filter(succeeded.get, due):
        matrix.state.update(due[matrix]._asdict(), ready=True, stale=False)
    planner.warn_of(_FAILED, (matrix for matrix in due if not succeeded[matrix]))


def measure_scales(
    planner: Planner, sums: Sums, awaiting: Mapping[TrainedMatrix, Averaged]
) -> None:
    """Measure EKFAC's scales from the calls that were kept, now that the bases are new."""
    planner.owners.broadcast_bases(awaiting, planner.placement.ranks)
    estimators = {}
    for matrix in (x for x in awaiting if x.owner is None or x.state["ready"]):
        assert isinstance(matrix.preconditioner, Eigenbasis)
        estimators[matrix] = Estimator(matrix.weights, {}, basis=matrix.preconditioner.basis())
        for joined in sums.kept.get(matrix.parameter, ()):
            estimators[matrix].add_output_grads(joined)
    rows = [Usage(total=_total(estimator)) for estimator in estimators.values()]
    _, usages = _sum_and_read(BatchFacts(0, 0, 0, 0), rows, estimators, planner)
    finite = {x for x, usage in zip(estimators, usages, strict=True) if math.isfinite(usage.total)}
    for matrix in (matrix for matrix in finite if matrix.is_held):
        matrix.preconditioner.update(estimators[matrix], *awaiting[matrix])
    planner.warn_of(_NOT_FINITE, (matrix for matrix in estimators if matrix not in finite))


def _usage(
    matrix: TrainedMatrix, treatment: Treatment, sums: Sums, estimator: Estimator | None
) -> Usage:
    """Return how the matrix was used on this rank."""
    key, flow = matrix.parameter, sums.flow if matrix.lacks_role else None
    has_gradient = any(p.grad is not None for p in matrix.layer.parameters)
    role = None if flow is None else flow.role(key)
    return Usage(
        has_gradient=has_gradient and bool(matrix.watched_layers()),
        was_seen=key in (sums.measured if treatment.is_measured else sums.rows),
        rows=sums.rows.get(key, 0),
        is_stray=key in sums.strays and not sums.was_compiled,
        is_fused=key in sums.fused,
        is_flipped=key in sums.flipped,
        is_head=role is Role.HEAD,
        is_hidden=role is Role.HIDDEN,
        is_likely_head=flow is not None and flow.is_likely_head(key, sums.was_compiled),
        total=0 if estimator is None else _total(estimator),
    )


def _total(estimator: Estimator) -> Tensor:
    return torch.stack([x.sum() for x in estimator.sums]).sum()


def _sum_and_read(
    batch: BatchFacts,
    usages: Sequence[Usage],
    estimators: Mapping[TrainedMatrix, Estimator],
    planner: Planner,
) -> tuple[BatchFacts, list[Usage]]:
    """Sum these and the estimators over the ranks, and read the numbers, in one wait."""
    values, like = [*batch, *chain(*usages)], next(iter(planner.plan.matrices))
    on_host = [0 if isinstance(x, Tensor) else x for x in values]
    table = from_host(on_host, like.device, working_dtype(like))
    if on_device := {n: x.to(table) for n, x in enumerate(values) if isinstance(x, Tensor)}:
        places = from_host(list(on_device), like.device, torch.long)
        table[places] = torch.stack(list(on_device.values()))
    owners = {estimator: matrix.owner for matrix, estimator in estimators.items()}
    sum_over_ranks(estimators.values(), planner.placement.ranks, [table], owners)
    numbers = iter(table.tolist())
    batch = BatchFacts(*islice(numbers, len(batch)))
    usages = [Usage(*islice(numbers, len(usage))) for usage in usages]
    has_data = batch.count or not batch.is_empty
    return batch, [x._replace(was_seen=x.was_seen and x.has_gradient and has_data) for x in usages]


def _record_use(planner: Planner, batch: BatchFacts, usages: Mapping[TrainedMatrix, Usage]) -> None:
    """Enter each matrix's role and rows in its state, and act on any use that went unseen."""
    is_partial = batch.is_empty or batch.is_incomplete  # then a matrix may rightly go unseen
    is_offered = not is_partial or any(usage.was_seen for usage in usages.values())
    warnings = {}
    for matrix, usage in usages.items():
        state, is_new = matrix.state, not matrix.state["offered"] or matrix.lacks_role
        state["offered"] |= is_offered
        if (is_shown := bool(usage.is_head or usage.is_hidden)) or usage.is_likely_head:
            state.update(has_role=is_shown, is_head=not usage.is_hidden)
        is_unseen = usage.has_gradient and matrix.is_unknown and not (usage.was_seen or is_partial)
        is_stray = usage.is_stray and (is_new or matrix.is_unknown) and not matrix.weights.is_found
        if planner.settings.is_natural:
            warnings[matrix] = _MISSING if is_unseen else _stray_warning(usage, is_stray)
        else:
            warnings[matrix] = _handle_unseen_use(matrix, usage, batch, is_unseen, is_stray)
        state["is_flipped"] |= bool(usage.is_flipped)
        if usage.was_seen and (rows := usage.rows / matrix.layer.separate_layers):
            state["rows"] = (state["rows"] + rows) / 2 if state["rows"] else rows
    for message in _STRAY, _MISSING:
        planner.warn_of(message, (matrix for matrix in usages if warnings[matrix] is message))


def _handle_unseen_use(
    matrix: TrainedMatrix, usage: Usage, batch: BatchFacts, is_unseen: bool, is_stray: bool
) -> str | None:
    """Look for the matrix's operations from now on, or give up on it. Return any warning."""
    layers = matrix.weights.layers
    # A user's layer type reads its module, and so cannot describe an operation.
    can_seek = all(type(layer).__module__.startswith("kfacopt.") for layer in layers)
    # A weight that one module uses in its own call has its curvature from there.
    misses_uses = is_stray and (is_unseen or len(layers) > 1)
    if misses_uses and can_seek and matrix.visibility is Visibility.CALLED:
        matrix.state.update(visibility=int(Visibility.SOUGHT), offered=False)
        return None
    if not is_unseen:
        return _stray_warning(usage, is_stray)
    is_sought = matrix.visibility is Visibility.SOUGHT
    if is_sought and not usage.is_stray:  # only a penalty in the loss may have used it so far
        return None if batch.had_forward else _MISSING
    is_idle = matrix.layer.is_bare and not usage.is_fused
    matrix.state["visibility"] = int(Visibility.UNMULTIPLIED if is_idle else Visibility.OPAQUE)
    # The user can do nothing about these, so only `summary()` reports them.
    is_expected = matrix.weights.is_found or usage.is_fused or isinstance(matrix.layer, Embedding)
    is_taken_by_loss = usage.is_likely_head and not (usage.is_head or usage.is_hidden)
    return None if is_taken_by_loss or (is_sought and is_expected) else _MISSING


def _stray_warning(usage: Usage, is_stray: bool) -> str | None:
    return _STRAY if is_stray and usage.rows and not usage.is_fused else None
