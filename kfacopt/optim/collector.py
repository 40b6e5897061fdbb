"""Sums up one step's statistics as the backward passes bring them. `step()` commits them."""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.listener import Forward
from kfacopt.engine.losses import MAX_EXACT_PASSES
from kfacopt.engine.outputs import tensors_in
from kfacopt.engine.uses import Uses
from kfacopt.layers.call import Call, Chunk, chunks
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import Plan, move_state
from kfacopt.optim.schedule import round_starts
from kfacopt.optim.settings import Settings
from kfacopt.precision import full_precision
from kfacopt.preconditioners.base import Preconditioner, Sums


class Collector:
    """The engine's listener for one step. Nothing here touches the running averages.

    Its random numbers depend on the run's seed, the step and the rank alone, so a checkpoint needs
    no generator state, and a batch that is thrown away uses none up.
    """

    refusal = (
        "The sampled and exact curvature take a second backward pass, which {} does not allow. Use "
        'plain checkpointing with use_reentrant=False, or pass curvature="empirical".'
    )

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        objective: Objective,
        seed: int,
        step: int,
        agree: Callable[[], None],
    ) -> None:
        self._agree = agree
        self.uses: Uses | None = None
        """If set, each forward is searched for weights that are used outside their layers."""
        self.strays: set[Tensor] = set()
        self._plan, self._settings, self._objective = plan, settings, objective
        self._seed, self._step, self._plan_changes = seed, step, plan.changes
        self.sends = settings.curvature != "empirical"
        self.joins_calls = plan.kind.uses_moments or plan.recipe.reduce
        self.keeps_calls = any(map(self.awaits_basis, plan.preconditioners.values())) or (
            settings.natural and plan.kind.uses_moments and bool(plan.unplaced)
        )
        self.restart()

    def restart(self) -> None:
        # All are keyed by a block's first parameter.
        self.sums: dict[Tensor, Sums] = {}
        self.measured: set[Tensor] = set()
        self.deferred: dict[Tensor, list[list[Chunk]]] = {}
        self.met_empty_batch = False
        self._divisor = 0.0
        self._samples: Counter[nn.Module | None] = Counter()
        self._generators: dict[torch.device, torch.Generator] = {}

    @property
    def outdated(self) -> bool:
        """Whether the blocks have changed under it, as when a parameter is thawed."""
        return self._plan_changes != self._plan.changes

    @property
    def count(self) -> float:
        """What a mean over this step's data divides by."""
        return self._divisor if self._objective.loss else max(self._samples.values(), default=0)

    def logits(self, forward: Forward, inputs: object, output: object) -> Tensor | None:
        self._plan.note_wrapper(internals.running_wrapper())
        if self._plan.in_lockstep:
            self._agree()  # ranks that differ would hang in backward, before `step()` could tell
        if self.uses is not None:
            self.strays.update(self.uses.behind(tensors_in(output)).strays)
        is_whole = self._plan.models == [forward.module] and not self._plan.unplaced
        logits = self._objective.logits(output, required=is_whole)
        batches = (x for x in tensors_in((logits, output, inputs)) if x.dim())
        forward.samples = len(next(batches, [None]))
        return logits if self._objective.loss else None

    def logits_reached(
        self, forward: Forward, logits: Tensor, grad: Tensor, send: Callable[[Tensor], None]
    ) -> None:
        assert self._objective.loss is not None
        exact = self._settings.curvature == "exact"
        if exact:
            _check_size(logits)
        with full_precision([logits.device]):
            hessian = self._objective.loss.hessian(logits, grad, forward.module)
        forward.empty = not hessian.divisor
        self.met_empty_batch |= forward.empty
        self._divisor += float(hessian.divisor if self.sends else hessian.terms)
        if hessian.ignored is not None and hessian.ignored.any():
            forward.ignored = hessian.ignored
        if self.sends:
            # Even for an empty batch: FSDP and SyncBatchNorm need all ranks to make every pass.
            vectors = hessian.exact if exact else hessian.sampled
            for vector in vectors(self._generator(logits.device)):
                send(vector.view(logits.shape))
        if exact and self._plan.in_lockstep:
            passes = math.prod(hessian.logits.shape[1:])
            for _ in range(passes, self._plan.ranks.largest(passes, logits.device)):
                send(torch.zeros_like(logits))

    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        key = calls[0].layer.parameters[0]
        if self.outdated or (preconditioner := self._plan.preconditioners.get(key)) is None:
            return
        if forward.empty:
            return
        move_state(preconditioner.state, key)
        is_curvature = sent == self.sends
        self.met_empty_batch |= not any(call.grad.numel() for call in calls)
        if not sent:
            self._samples[forward.module] += forward.samples
            forward.samples = 0
        sums = self.sums_of(preconditioner)
        max_patches = self._settings.max_patches
        with full_precision([key.device]):
            for joined in chunks(calls, max_patches, self._generator(key.device)):
                if not sent:
                    preconditioner.add_activations(sums, joined, forward.ignored)
                if is_curvature:
                    self.measured.add(key)
                    preconditioner.add_backprops(sums, joined)
                    if self.awaits_basis(preconditioner):
                        self.deferred.setdefault(key, []).append(joined)
                    elif self._measures_now(preconditioner):
                        preconditioner.add_moments(sums, joined)

    def sums_of(self, preconditioner: Preconditioner) -> Sums:
        key = preconditioner.parameter
        if key not in self.sums:
            moments = preconditioner.moment_shapes() if self._measures_now(preconditioner) else {}
            self.sums[key] = preconditioner.zeros(preconditioner.factor_shapes() | moments)
        return self.sums[key]

    def _measures_now(self, preconditioner: Preconditioner) -> bool:
        has_basis = preconditioner.state["ready"] or not preconditioner.factors()
        return has_basis and not self.awaits_basis(preconditioner)

    def awaits_basis(self, preconditioner: Preconditioner) -> bool:
        """Whether second moments are measured after this step's decomposition.

        That keeps every A and B until then. The natural update pays for it, to be exact.
        """
        rebases = round_starts(self._settings, self._step) or not preconditioner.state["ready"]
        has_both = preconditioner.uses_moments and bool(preconditioner.factors())
        return self._settings.natural and has_both and rebases

    def _generator(self, device: torch.device) -> torch.Generator:
        source = torch.device("cpu") if device.type == "meta" else device
        if source not in self._generators:
            # A tuple of integers hashes alike in every process.
            seed = (
                hash((self._seed, self._step, self._plan.ranks.rank, len(self._generators))) % 2**63
            )
            self._generators[source] = torch.Generator(source).manual_seed(seed)
        return self._generators[source]


def _check_size(logits: Tensor) -> None:
    outputs = math.prod(logits.shape[1:])
    if outputs > MAX_EXACT_PASSES:
        raise ValueError(
            f'curvature="exact" takes a backward pass for each of a sample\'s {outputs:,} outputs, '
            f'and the limit is {MAX_EXACT_PASSES:,}. Use curvature="sampled", which takes one.'
        )
