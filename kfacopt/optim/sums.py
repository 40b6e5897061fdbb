"""Sums up one step's statistics as the backward passes bring them."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import internals
from kfacopt.containers import tensors_in
from kfacopt.devices import full_precision, traits, working_dtype
from kfacopt.distributed.dtensors import gather_full, is_sharded, laid_out_as
from kfacopt.engine.listener import Forward, Head, Listener
from kfacopt.estimation.estimator import Estimator, ignored_positions, padding_of
from kfacopt.estimation.hessian import MismatchError, check_exact_passes, curvature_vectors
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call, Chunk, chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import fits
from kfacopt.optim.planner import Planner, move_state
from kfacopt.preconditioners.curvature import Eigenbasis
from kfacopt.preconditioners.matrix import TrainedMatrix

_ROWS_PER_PATCH = 4
"""Tokens differ more than neighbouring pixels do, so `max_patches` allows so many times more."""

_JOIN = (
    "DDP's Join is not supported: a rank that has run out of batches would miss the optimizer's "
    "collectives. Give all ranks the same number of batches; an empty batch will do."
)


class Sums(Listener):
    """This is the engine's listener for one step. Nothing here touches the running averages.

    Its random numbers depend on the run's seed, the step and the rank alone, so a checkpoint needs
    no generator state, and a batch that is thrown away uses none up.
    Each matrix is keyed by its first parameter.
    """

    refusal = (
        "The sampled and exact curvature take a second backward pass, which {} does not allow. Use "
        'plain checkpointing with use_reentrant=False, or pass curvature="empirical".'
    )

    def __init__(self, planner: Planner, objective: Objective, agree: Callable[[], None]) -> None:
        self._planner, self.objective, self._agree = planner, objective, agree
        settings = self._settings = planner.settings
        run, plan = planner.optimizer.param_groups[0], planner.plan
        self._seed, self._step, self._generation = run["seed"], run["step"], plan.generation
        self.sends, self.joins_calls = settings.sends, settings.joins_calls
        may_await = settings.is_natural and settings.optimizer == "EKFAC" and planner.unplaced
        self.keeps_calls = bool(may_await) or any(map(self.awaits_basis, plan.treatments))
        self.holds_calls = self.joins_calls or self.keeps_calls
        self.had_forward = self.was_compiled = False
        self.is_incomplete = False
        """Whether the engine could not report some of the calls."""
        self.mismatch: str | None = None
        """Why the loss's Hessian could not be taken, if it could not."""
        self.strays: set[Tensor] = set()
        """The parameters that had a use which no layer accounts for."""
        self.fused: set[Tensor] = set()
        """The parameters that a custom kernel took."""
        self._is_sending_zeros = self._saw_change = False
        self.restart()

    def restart(self) -> None:
        self._estimators: dict[Tensor, Estimator] = {}
        self.measured: set[Tensor] = set()
        self._sent_to: set[tuple[Forward, Tensor]] = set()
        self.empirical: set[Tensor] = set()
        """The matrices that no sent pass reached, and that took the user's own B in its place."""
        self.flipped: set[Tensor] = set()
        """The bare matrices that turned out to be stored as `[inputs, outputs]`."""
        self.rows: dict[Tensor, Tensor | int] = {}
        """The number of rows that each matrix has received, without padding."""
        self.kept: dict[Tensor, list[list[Chunk]]] = {}
        """The calls of the matrices that await their basis."""
        self.empty_batches: Tensor | float = 0
        self._divisor: Tensor | float = 0
        self._samples: Counter[nn.Module | None] = Counter()
        self._generators: dict[tuple[torch.device, bool], torch.Generator] = {}

    @property
    def is_outdated(self) -> bool:
        """Whether the matrices have changed since it began, as when a parameter is unfrozen."""
        return self._saw_change or self._generation is not self._planner.plan.generation

    @property
    def count(self) -> Tensor | float:
        """What a mean over this step's data divides by."""
        if not self._counts_its_batch:
            return 0
        return self._divisor if self.objective.loss else max(self._samples.values(), default=0)

    def estimator(self, matrix: TrainedMatrix) -> Estimator:
        if matrix.parameter not in self._estimators:
            curvature, basis = matrix.preconditioner, None
            is_here = matrix.owner is None or self._planner.owners.has_lent
            has_basis = not curvature.sides or (matrix.state["ready"] and is_here)
            if curvature.has_scales and has_basis and not self.awaits_basis(matrix):
                assert isinstance(curvature, Eigenbasis)
                basis = curvature.basis()
            reduce = self._settings.sharing == "reduce"
            estimator = Estimator(matrix.weights, curvature.sides, reduce, basis)
            self._estimators[matrix.parameter] = estimator
        return self._estimators[matrix.parameter]

    def awaits_basis(self, matrix: TrainedMatrix) -> bool:
        """Return whether its scales are measured after this step's decomposition.

        That keeps every A and B until then. The natural update pays for it, to be exact.
        """
        if not (self._settings.is_natural and self._settings.optimizer == "EKFAC"):
            return False
        return self._settings.decomposes(self._step) or not matrix.state["ready"]

    def sends_to(self, parameter: Tensor) -> bool:
        matrix = self._matrix_of(parameter)
        return matrix is not None and self._planner.plan.treatments[matrix].is_measured

    def forward_began(self) -> None:
        if (wrapper := internals.running_ddp()) is not None and internals.is_joining(wrapper):
            raise RuntimeError(_JOIN)
        self._planner.placement.note_wrapper(wrapper)
        if self._planner.in_lockstep and not self.is_outdated:
            self._agree()  # ranks that differ would hang in backward, before `step()` could tell
        self.had_forward = True

    def forward_ended(
        self, forward: Forward, inputs: object, output: object, result: object
    ) -> Mapping[Any, Tensor]:
        planner, objective = self._planner, self.objective
        if self.uses is not None:
            graph = self.uses.behind(tensors_in(output), only_new=True)
            self.strays.update(graph.strays)
            self.fused.update(graph.fused)
        is_whole = planner.models == [forward.module] and not planner.unplaced
        heads = objective.logits(result, is_whole, required=self._settings.is_exact)
        batches = (x for x in tensors_in((heads, result, inputs)) if x.dim())
        forward.samples = len(next(batches, [None]))
        if objective.loss is None or len(heads) != 1:
            forward.shape = next((y.shape for y in tensors_in((heads, result)) if y.dim()), None)
        if objective.loss and not heads and is_whole:
            self.mismatch = "the model's output holds no logits"
        return heads if objective.loss else {}

    def logits_reached(
        self, head: Head, logits: Tensor, grad: Tensor, send: Callable[[Tensor], None]
    ) -> None:
        if is_sharded(logits):
            whole = gather_full(logits), gather_full(grad)
            self.logits_reached(head, *whole, lambda x: send(laid_out_as(x, logits)))
            return
        heads, forward = self.objective.heads, head.forward
        loss = heads[head.key] if heads else self.objective.loss
        assert loss is not None
        if exact := self._settings.curvature == "exact":
            check_exact_passes(logits, 'curvature="exact"', 'Use curvature="sampled" for one pass.')
        try:
            with full_precision([logits.device]):
                hessian = loss.hessian(logits, grad.to(logits.device), forward.module)
        except MismatchError as error:
            if self._settings.is_exact:
                raise
            self.mismatch = error.args[1]
            self._send_zeros(send, logits)
            return
        self.empty_batches = _added(self.empty_batches, hessian.divisor == 0)
        self._divisor = _added(self._divisor, hessian.divisor if self.sends else hessian.terms)
        forward.ignored = None if heads else hessian.ignored
        if self.sends:
            # Even for an empty batch: FSDP and SyncBatchNorm need all ranks to make every pass.
            count, generator = None if exact else 1, self._generator(logits.device, of_vectors=True)
            for vector in curvature_vectors(hessian.logits, count, generator, dtype=grad.dtype):
                vector = hessian.root(vector).view(logits.shape)
                send(_with_norm_of(vector, grad) if heads else vector)
        if exact and self._planner.in_lockstep:
            passes = math.prod(hessian.logits.shape[1:])
            for _ in range(passes, self._planner.placement.ranks.largest(passes, logits.device)):
                send(torch.zeros_like(logits))

    def calls_reached(self, forward: Forward, calls: Sequence[Call], sent: bool) -> None:
        key = calls[0].layer.parameters[0]
        if (matrix := self._matrix_of(key)) is None or self.is_outdated or self._is_sending_zeros:
            return
        if any(is_sharded(x) for call in calls for x in (call.grad, *call.captured)):
            calls = [
                replace(c, captured=list(map(gather_full, c.captured)), grad=gather_full(c.grad))
                for c in calls
            ]
        if self.flow is not None and self.flow.last_weight is None:
            self.flow.last_weight = key
        if not self._counts_its_batch:
            return
        move_state(matrix.state, key)
        if not any(call.grad.numel() for call in calls):
            self.empty_batches = self.empty_batches + 1
        if not sent:
            self._count_rows(forward, calls)
            if matrix.layer.is_bare and matrix.weights.flips(calls[0].layer):
                self.flipped.add(key)
        if self._planner.plan.treatments[matrix].is_measured:
            self._add(matrix, calls, sent, self._gives_output_grads(forward, key, sent))

    @property
    def _counts_its_batch(self) -> bool:
        return self._planner.placement.data_rank == self._planner.placement.ranks.rank

    def _matrix_of(self, parameter: Tensor) -> TrainedMatrix | None:
        if (matrix := self._planner.with_adopted().matrices.get(parameter)) is None:
            return None
        if not (fits(matrix.state, parameter) and matrix.layer.shape == matrix.shape):
            self._saw_change = True  # its state was emptied, or its layer resized or given memory
            return None
        return matrix

    def _send_zeros(self, send: Callable[[Tensor], None], logits: Tensor) -> None:
        """Make the pass that another rank may be making, and take nothing from it."""
        if self._planner.in_lockstep:
            self._is_sending_zeros = True
            try:
                send(torch.zeros_like(logits))
            finally:
                self._is_sending_zeros = False

    def _add(self, matrix: TrainedMatrix, calls: Sequence[Call], sent: bool, gives_b: bool) -> None:
        key, estimator = matrix.parameter, self.estimator(matrix)
        generator, elements = self._generator(key.device), traits(key.device).chunk_elements
        with full_precision([key.device], allow_tf32=not self._settings.is_natural):
            for joined in chunks(calls, self._most_rows, generator, elements):
                if not sent:
                    estimator.add_inputs(joined)
                if gives_b:
                    self.measured.add(key)
                    estimator.add_output_grads(joined)
                    if self.awaits_basis(matrix):
                        self.kept.setdefault(key, []).append(joined)

    def _gives_output_grads(self, forward: Forward, key: Tensor, sent: bool) -> bool:
        """Return whether this pass's B counts. The user's does if no sent pass came before it."""
        if sent:
            self._sent_to.add((forward, key))
        elif self.sends and not self._settings.is_exact and (forward, key) not in self._sent_to:
            self.empirical.add(key)
            return True
        return sent == self.sends

    def _count_rows(self, forward: Forward, calls: Sequence[Call]) -> None:
        self._samples[forward.module] += forward.samples
        forward.samples = 0
        if forward.shape is not None:
            forward.ignored, forward.shape = ignored_positions(calls[0], forward.shape), None
        for call in calls:
            key, rows = call.layer.parameters[0], call.samples * call.positions
            call.padding = padding_of(call, forward.ignored, forward.masked)
            counted = rows if call.padding is None else rows - call.padding.sum()
            self.rows[key] = self.rows.get(key, 0) + counted

    def _most_rows(self, layer: Layer) -> int | None:
        """Return how many of a call's rows to use. A subset would miss an embedding's rare ids."""
        most = self._settings.max_patches
        if most is None or layer.sliding:
            return most
        is_sampled = not (self._settings.is_natural or isinstance(layer, Embedding))
        return _ROWS_PER_PATCH * most if is_sampled else None

    def _generator(self, device: torch.device, of_vectors: bool = False) -> torch.Generator:
        """Return a generator. Ranks that split a layer share one for the vectors that they send."""
        source = torch.device("cpu") if device.type == "meta" else device
        placement = self._planner.placement
        key = source, of_vectors and placement.data_size < placement.ranks.size
        if key not in self._generators:
            number = -1 if key[1] else len(self._generators)
            # A tuple of integers hashes alike in every process.
            seed = hash((self._seed, self._step, placement.data_rank, number)) % 2**63
            self._generators[key] = torch.Generator(source).manual_seed(seed)
        return self._generators[key]


def _with_norm_of(vector: Tensor, grad: Tensor) -> Tensor:
    """Scale the vector to the gradient's norm, as the heads' weights in the loss are unknown."""
    length, wanted = (torch.linalg.vector_norm(x, dtype=working_dtype(x)) for x in (vector, grad))
    return vector * (wanted.to(length.device) / length).nan_to_num_(0, 0)


def _added(total: Tensor | float, term: Tensor | float) -> Tensor | float:
    """Return the sum on the total's device, as forwards may end on different devices."""
    if isinstance(total, Tensor) and isinstance(term, Tensor):
        term = term.to(total.device)
    return total + term
