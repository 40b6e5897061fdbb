"""Sums up one step's statistics as the backward passes bring them. `step()` commits them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.devices import traits
from kfacopt.distributed.sharding import gather_full, is_sharded, laid_out_as
from kfacopt.engine import internals
from kfacopt.engine.flow import Flow
from kfacopt.engine.listener import Forward, Head, Picked
from kfacopt.engine.outputs import tensors_in
from kfacopt.engine.uses import Missed
from kfacopt.estimation.block import CurvatureBlock
from kfacopt.estimation.estimator import Estimator
from kfacopt.estimation.hessian import MismatchError
from kfacopt.estimation.padding import ignored_positions, padding_of
from kfacopt.estimation.vectors import check_exact_passes, curvature_vectors
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call, Chunk, chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import Plan, move_state
from kfacopt.optim.schedule import round_starts
from kfacopt.optim.settings import Settings
from kfacopt.precision import full_precision, working_dtype

_ROWS_PER_PATCH = 4
"""Tokens differ more than neighbouring pixels do, so `max_patches` allows so many times more."""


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
        self.missed, self.flow = Missed(), Flow()
        self.had_forward = False
        self._plan, self._settings, self._objective = plan, settings, objective
        self._seed, self._step, self._plan_changes = seed, step, plan.changes
        self.sends = settings.curvature != "empirical"
        self._is_strict = settings.curvature == "exact" or plan.rule.true_scale
        self.mismatch: str | None = None
        """Why the loss's Hessian could not be taken, if it could not."""
        self._is_idling = False
        has_scales, self._reduces = plan.rule.kind.has_scales, settings.sharing == "reduce"
        self.joins_calls = has_scales or self._reduces
        self.keeps_calls = any(map(self.awaits_basis, plan.blocks.values())) or (
            plan.rule.true_scale and has_scales and bool(plan.unplaced)
        )
        self.holds_calls = self.joins_calls or self.keeps_calls
        self._met_change = False
        self.is_incomplete = False
        """Whether the engine could not report some of the calls."""
        self.restart()

    def restart(self) -> None:
        # All are keyed by a block's first parameter.
        self._estimators: dict[Tensor, Estimator] = {}
        self.measured: set[Tensor] = set()
        self._sent_to: set[tuple[Forward, Tensor]] = set()
        self.empirical: set[Tensor] = set()
        """Those that no sent pass reached, and that took the user's own B in its place."""
        self.flipped: set[Tensor] = set()
        """Bare matrices that turned out to be stored as `[inputs, outputs]`."""
        self.rows: Counter[Tensor] = Counter()
        self.padding: dict[Tensor, Tensor] = {}
        """How many of those rows were padding."""
        self.deferred: dict[Tensor, list[list[Chunk]]] = {}
        self.empty_batches: Tensor | float = 0
        self._divisor: Tensor | float = 0
        self._samples: Counter[nn.Module | None] = Counter()
        self._generators: dict[tuple[torch.device, bool], torch.Generator] = {}

    @property
    def outdated(self) -> bool:
        """Whether the blocks have changed under it, as when a parameter is thawed."""
        return self._met_change or self._plan_changes != self._plan.changes

    @property
    def count(self) -> Tensor | float:
        """What a mean over this step's data divides by."""
        if not self._counts_its_batch:
            return 0
        return self._divisor if self._objective.loss else max(self._samples.values(), default=0)

    @property
    def _counts_its_batch(self) -> bool:
        return self._plan.placement.data_rank == self._plan.placement.ranks.rank

    def measures(self, block: CurvatureBlock) -> bool:
        """Whether its statistics are taken. If not, its rows are only counted."""
        return self._plan.efforts[block].earns_curvature

    def sends_to(self, parameter: Tensor) -> bool:
        block = self._block_of(parameter)
        return block is not None and self.measures(block)

    def _block_of(self, parameter: Tensor) -> CurvatureBlock | None:
        self._plan.catch_up()
        block = self._plan.blocks.get(parameter)
        if block is not None and not block.is_current():
            self._met_change = True
            return None
        return block

    def picker(self, module: nn.Module | None) -> Callable[[object], Tensor | None]:
        is_whole = self._is_whole(module)
        return partial(self._objective.logits, is_whole=is_whole, required=self._is_strict)

    def _is_whole(self, module: nn.Module | None) -> bool:
        return self._plan.models == [module] and not self._plan.unplaced

    def logits(self, forward: Forward, inputs: object, output: object) -> Mapping[Any, Tensor]:
        if (wrapper := internals.running_wrapper()) is not None and internals.is_joining(wrapper):
            raise RuntimeError(
                "DDP's Join is not supported: a rank that has run out of batches would miss the "
                "optimizer's collectives. Give all ranks the same number of batches; an empty "
                "batch will do."
            )
        self._plan.placement.note_wrapper(wrapper)
        if self._plan.in_lockstep and not self.outdated:
            self._agree()  # ranks that differ would hang in backward, before `step()` could tell
        self.had_forward = True
        heads = self._heads(forward, output)
        batches = (x for x in tensors_in((heads, output, inputs)) if x.dim())
        forward.samples = len(next(batches, [None]))
        if self._objective.loss is None or len(heads) != 1:
            forward.shape = next((y.shape for y in tensors_in((heads, output)) if y.dim()), None)
        if self._objective.loss and not heads and self._is_whole(forward.module):
            self.mismatch = "the model's output holds no logits"
        return heads if self._objective.loss else {}

    def _heads(self, forward: Forward, output: object) -> Mapping[Any, Tensor]:
        if self._objective.heads:
            return self._objective.head_logits(output, self._is_whole(forward.module))
        pick = self.picker(forward.module)
        logits = output.logits if isinstance(output, Picked) else pick(output)
        return {} if logits is None else {None: logits}

    def logits_reached(
        self, head: Head, logits: Tensor, grad: Tensor, send: Callable[[Tensor], None]
    ) -> None:
        if is_sharded(logits):
            whole = gather_full(logits), gather_full(grad)
            self.logits_reached(head, *whole, lambda x: send(laid_out_as(x, logits)))
            return
        heads, forward = self._objective.heads, head.forward
        loss = heads[head.key] if heads else self._objective.loss
        assert loss is not None
        self._plan.catch_up()
        exact = self._settings.curvature == "exact"
        if exact:
            check_exact_passes(logits, 'curvature="exact"', 'Use curvature="sampled" for one pass.')
        try:
            with full_precision([logits.device]):
                hessian = loss.hessian(logits, grad, forward.module)
        except MismatchError as error:
            if self._is_strict:
                raise
            self.mismatch = error.args[1]
            self._idle(send, logits)
            return
        self.empty_batches = _added(self.empty_batches, hessian.divisor == 0)
        self._divisor = _added(self._divisor, hessian.divisor if self.sends else hessian.terms)
        forward.ignored = None if heads else hessian.ignored
        if self.sends:
            # Even for an empty batch: FSDP and SyncBatchNorm need all ranks to make every pass.
            count, generator = None if exact else 1, self._generator(logits.device, of_vectors=True)
            for vector in curvature_vectors(hessian.logits, count, generator, dtype=grad.dtype):
                vector = hessian.root(vector).view(logits.shape)
                send(_as_long_as(vector, grad) if heads else vector)
        if exact and self._plan.in_lockstep:
            passes = math.prod(hessian.logits.shape[1:])
            for _ in range(passes, self._plan.placement.ranks.largest(passes, logits.device)):
                send(torch.zeros_like(logits))

    def _idle(self, send: Callable[[Tensor], None], logits: Tensor) -> None:
        """Make the pass that another rank may be making, and take nothing from it."""
        if self._plan.in_lockstep:
            self._is_idling = True
            try:
                send(torch.zeros_like(logits))
            finally:
                self._is_idling = False

    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        key = calls[0].layer.parameters[0]
        if (block := self._block_of(key)) is None or self.outdated or self._is_idling:
            return
        if any(is_sharded(x) for call in calls for x in (call.grad, *call.captured)):
            calls = [
                replace(c, captured=list(map(gather_full, c.captured)), grad=gather_full(c.grad))
                for c in calls
            ]
        if self.flow.last_weight is None:
            self.flow.last_weight = key
        if not self._counts_its_batch:
            return
        move_state(block.state, key)
        if not any(call.grad.numel() for call in calls):
            self.empty_batches = self.empty_batches + 1
        if not sent:
            self._count_rows(forward, calls)
            if block.layer.is_bare and block.block.flips(calls[0].layer):
                self.flipped.add(key)
        if not self.measures(block):
            return
        gives_b = self._gives_output_grads(forward, key, sent)
        estimator = self.estimator(block)
        generator = self._generator(key.device)
        elements = traits(key.device).chunk_elements
        with full_precision([key.device], allow_tf32=self._plan.rule.is_approximate):
            for joined in chunks(calls, self._most_rows, generator, elements):
                if not sent:
                    estimator.add_inputs(joined)
                if gives_b:
                    self.measured.add(key)
                    estimator.add_output_grads(joined)
                    if self.awaits_basis(block):
                        self.deferred.setdefault(key, []).append(joined)

    def _gives_output_grads(self, forward: Forward, key: Tensor, sent: bool) -> bool:
        """A sent pass always comes first. Where none has, the user's gives the empirical Fisher."""
        if sent:
            self._sent_to.add((forward, key))
        elif self.sends and not self._is_strict and (forward, key) not in self._sent_to:
            if stands_in := self._plan.rule.finds_weights or self.mismatch is not None:
                self.empirical.add(key)
            return stands_in
        return sent == self.sends

    def _count_rows(self, forward: Forward, calls: Sequence[Call]) -> None:
        self._samples[forward.module] += forward.samples
        forward.samples = 0
        if forward.shape is not None:
            forward.ignored, forward.shape = ignored_positions(calls[0], forward.shape), None
        for call in calls:
            key = call.layer.parameters[0]
            self.rows[key] += call.samples * call.positions
            call.padding = padding_of(call, forward.ignored, forward.masked)
            if call.padding is not None:
                self.padding[key] = call.padding.sum() + self.padding.get(key, 0)

    def estimator(self, block: CurvatureBlock) -> Estimator:
        if block.parameter not in self._estimators:
            has_basis = block.state["ready"] or not block.structures
            has_basis &= block.owner is None or self._plan.owners.has_lent or not block.structures
            has_squares = block.has_scales and has_basis and not self.awaits_basis(block)
            basis = block.eigenbasis() if has_squares else None
            estimator = Estimator(block.block, block.structures, self._reduces, basis)
            self._estimators[block.parameter] = estimator
        return self._estimators[block.parameter]

    def awaits_basis(self, block: CurvatureBlock) -> bool:
        """Whether its scales are measured after this step's decomposition.

        That keeps every A and B until then. An update at true scale pays for it, to be exact.
        """
        if not (block.true_scale and block.has_scales and block.structures):
            return False
        return round_starts(self._settings, self._step) or not block.state["ready"]

    def _most_rows(self, layer: Layer) -> int | None:
        """Of one call. An embedding takes all, as a sample would miss its rare tokens."""
        most = self._settings.max_patches
        if most is None or layer.sliding:
            return most
        is_sampled = self._plan.rule.is_approximate and not isinstance(layer, Embedding)
        return _ROWS_PER_PATCH * most if is_sampled else None

    def _generator(self, device: torch.device, of_vectors: bool = False) -> torch.Generator:
        """Ranks that split a layer must send the same vectors, though only one picks rows."""
        source = torch.device("cpu") if device.type == "meta" else device
        placement = self._plan.placement
        key = source, of_vectors and placement.data_size < placement.ranks.size
        if key not in self._generators:
            # A tuple of integers hashes alike in every process.
            keys = (
                self._seed,
                self._step,
                placement.data_rank,
                -1 if key[1] else len(self._generators),
            )
            self._generators[key] = torch.Generator(source).manual_seed(hash(keys) % 2**63)
        return self._generators[key]


def _as_long_as(vector: Tensor, grad: Tensor) -> Tensor:
    """The heads' weights in the loss are unknown, so each counts as much as its gradient does."""
    own, wanted = (torch.linalg.vector_norm(x, dtype=working_dtype(x)) for x in (vector, grad))
    return vector * (wanted.to(own.device) / own).nan_to_num_(0, 0)


def _added(total: Tensor | float, term: Tensor | float) -> Tensor | float:
    """Forwards may end on different devices."""
    if isinstance(total, Tensor) and isinstance(term, Tensor):
        term = term.to(total.device)
    return total + term
