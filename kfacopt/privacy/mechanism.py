"""Runs the Gaussian mechanism: clips, sums, adds noise, and counts the step."""

import secrets
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kfacopt.devices import full_precision
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import Ranks, fingerprint
from kfacopt.privacy import wrapped
from kfacopt.privacy.clipping import AdaptiveClipping, Bounds, clipped_sums
from kfacopt.privacy.examples import stacks_of
from kfacopt.privacy.gradients import ExampleGradients, LossOf, Part, function_key
from kfacopt.privacy.ledger import Entry, Ledger
from kfacopt.privacy.loader import Draws
from kfacopt.privacy.noise import noise_like, secret_streams
from kfacopt.privacy.traces import PowerIterations, refusing_state_changes
from kfacopt.privacy.whitening import Whitening
from kfacopt.privacy.wrapped import Trainable


@dataclass
class ClippedSum:
    """This is a sum of clipped gradients, divided by the expected batch size."""

    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    examples: int = 0
    unclipped: Tensor | int = 0
    batches: int = 0
    """How many batches were added, empty ones included."""

    def add(self, other: "ClippedSum") -> None:
        for p, x in other.gradients.items():
            self.gradients[p] = self.gradients[p].add_(x) if p in self.gradients else x
        self.examples += other.examples
        self.batches += other.batches
        self.unclipped = self.unclipped + other.unclipped


@dataclass(eq=False)
class Mechanism:
    """The mechanism holds `PrivateOptimizer`'s state, as Lightning runs its methods on a proxy."""

    optimizer: Optimizer
    trainable: Trainable
    placement: Placement
    bounds: Bounds
    noise_multiplier: float
    expected_batch_size: float
    rate: float
    whitening: Whitening | None
    adaptive: AdaptiveClipping | None
    physical_batch_size: int | None
    secure_mode: bool

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.trainable.model, self.optimizer)
        self.draws, self.sum = Draws(), ClippedSum()
        self.was_discarded = False
        """Whether `zero_grad` has thrown a sum away, and none has come since."""
        self._gradients = ExampleGradients(self.trainable, self.physical_batch_size)
        self._power_iterations = PowerIterations(self.trainable.model)
        self._run, self._steps = secrets.randbits(62), 0
        self._checked_layout: object = None
        self._has_had_gradients = self._weights_agree = False
        self._released: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def add(self, loss_of: LossOf, batch: Any) -> Tensor:
        """Add the batch's clipped gradients to the sum, all or none. Return the losses."""
        self.synchronize()
        trainable, stacks = self.trainable, stacks_of(batch)
        count = sum(map(len, stacks))
        self.draws.check_batch(
            batch if count else None, self.sum.examples + count, function_key(loss_of)
        )
        losses, total = torch.zeros(count, device=trainable.device), ClippedSum(batches=1)
        whitened = self.whitening.whiteners if self.whitening else {}
        with (
            trainable.running(),
            secret_streams(trainable.devices) if self.noise_multiplier else nullcontext(),
            self._power_iterations.paused(),
            refusing_state_changes(trainable.model, is_first_batch=not self._has_had_gradients),
        ):
            for part in self._gradients.parts(loss_of, batch, stacks, whitened):
                losses[part.indices] = part.losses.to(losses)
                total.add(self._clipped(part))
                del part  # to free its memory before the next is made
        if not (self._has_had_gradients or total.gradients) and losses.nan_to_num(0, 0, 0).any():
            raise ValueError("The loss comes from no parameter that is trained here.")
        self._has_had_gradients |= bool(total.gradients)
        self.sum.add(total)
        self.was_discarded = False
        return losses

    def step(self) -> None:
        """Add the noise, enter the step in the ledger, set `.grad`, and step the optimizer."""
        if self._only_allocates_state():
            self.trainable.step()
            return
        self.draws.check_step(self.sum.examples, self.placement.known_ranks().size)
        ranks = self.synchronize(before_step=True)
        if self.whitening is not None and (self._steps + 1) % self.whitening.interval == 0:
            self._refit(self._steps + 1)
        self._power_iterations.end_step()
        with torch.no_grad():
            gradients, undrawn, noised_count = self._noised(ranks)
            self.ledger.count_step(Entry(self._run, self.rate, self.noise_multiplier, not undrawn))
            self._steps += 1
            if self.adaptive is not None:
                self.bounds.scale(self.adaptive.factor(noised_count))
            for p in wrapped.parameters(self.optimizer):
                p.grad = _laid_out_as(gradients[p], p) if p in gradients else None
            self._released.update({id(p.grad): p.grad for p in gradients if p.grad is not None})
        self.trainable.step()
        if undrawn and self.noise_multiplier:
            message = "optimizer.loader did not draw this step's batch, so epsilon() will raise."
            warnings.warn(message, UserWarning, stacklevel=2)

    def discard(self) -> None:
        self.was_discarded |= bool(self.sum.batches)
        self.sum = ClippedSum()

    def resume(self) -> None:
        """Drop the sum and renew the factors, after a checkpoint has been loaded."""
        self.discard()
        self._weights_agree = False
        self._refit(self._steps)

    def synchronize(self, before_step: bool = False) -> Ranks:
        """Check that the ranks are alike, and renew the factors if the parameters have changed.

        Args:
            before_step: Whether to check the data, weights and ledger too. DDP may make the
                weights equal late, and does not copy the ledger with them.
        """
        self.trainable.refresh()
        ranks, whitening, names = self.placement.known_ranks(), self.whitening, self.trainable.names
        parameters = [(name, list(p.shape), p.dtype, p.device.type) for p, name in names.items()]
        if (is_new := self._checked_layout != (ranks.size, parameters)) or before_step:
            self._weights_agree &= not is_new
            checks_weights = before_step and ranks.size > 1 and not self._weights_agree
            facts = {
                "max_norm": self.bounds.by_module,
                "noise_multiplier": self.noise_multiplier,
                "expected_batch_size": self.expected_batch_size,
                "expected_batch_size / dataset_size": self.rate,
                "clip_quantile": self.adaptive and self.adaptive.quantile,
                "(damping, whiten_every)": whitening and (whitening.damping, whitening.interval),
                "the list of trainable parameters": parameters,
                "the fingerprint of the weights": checks_weights and fingerprint(names),
                "the privacy ledger": checks_weights and sorted(self.ledger.totals().items()),
                "the data set given to loader (its length, and a digest of its order)": (
                    before_step and self.draws.dataset_digest
                ),
            }
            self._run = ranks.agree(facts, self._run, self.trainable.device)
            self._weights_agree = before_step
        if is_new:
            self._refit(self._steps)
            self._checked_layout = ranks.size, parameters
        return ranks

    def _refit(self, step: int) -> None:
        if self.whitening is not None:
            with self._power_iterations.paused():
                self.whitening.refit(self.trainable, step, self.placement.known_ranks())

    def _clipped(self, part: Part) -> ClippedSum:
        with full_precision(self.trainable.devices):
            whitened = self.whitening.apply(part.gradients) if self.whitening else None
            gradients, whiteners = whitened or (part.gradients.gradients, {})
            scale = 1 / self.expected_batch_size
            sums, unclipped = clipped_sums(gradients, part.losses, self.bounds, scale)
            clipped = ClippedSum({}, len(part.losses), unclipped)
            for key, flat in sums.items():
                whitener = whiteners.get(key)
                by_parameter = whitener.unpack(flat) if whitener else {key: flat.view(key.shape)}
                clipped.add(ClippedSum(by_parameter))
        return clipped

    def _noised(self, ranks: Ranks) -> tuple[dict[Tensor, Tensor], float, float]:
        """Return the noised gradients and two counts, summed over the ranks, and reset the sum.

        One counts the ranks that drew no batch. The other is adaptive clipping's, with its noise.
        """
        total, self.sum = self.sum, ClippedSum()
        multiplier = self.noise_multiplier if ranks.rank == 0 else 0.0  # one rank adds all noise
        counts = torch.zeros(2, device=self.trainable.device)
        counts[0] = not self.draws.end_step()
        if self.adaptive is not None:
            counts[1] = self.adaptive.noised_count(total.unclipped, total.examples, multiplier)
            multiplier = self.adaptive.gradient_noise(multiplier)
        deviation = multiplier * self.bounds.total / self.expected_batch_size
        gradients = noise_like(list(self.trainable.names), deviation, self.secure_mode)
        for parameter in gradients.keys() & total.gradients.keys():
            gradients[parameter].add_(total.gradients.pop(parameter))
        ranks.all_reduce_sum([*gradients.values(), counts])
        undrawn, noised_count = counts.tolist()
        return gradients, undrawn, noised_count

    def _only_allocates_state(self) -> bool:
        """Return whether `torch.distributed.checkpoint` is stepping, on new zeros with lr=0.

        It does so to an optimizer without state. No example is in that step, so it costs nothing.
        """
        if self.sum.examples or any(group.get("lr") for group in self.optimizer.param_groups):
            return False
        if (draw := self.draws.current()) is not None and not draw.size:
            return False
        grads = [p.grad for p in wrapped.parameters(self.optimizer) if p.requires_grad]
        return all(x is not None and id(x) not in self._released and not x.any() for x in grads)


def _laid_out_as(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return the gradient with its parameter's dtype and strides, as fused optimizers need."""
    if gradient.dtype == parameter.dtype and parameter.is_contiguous():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
