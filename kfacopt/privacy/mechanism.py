"""The Gaussian mechanism of a private run: clips, sums, adds noise, and counts the step."""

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
from kfacopt.privacy.traces import PowerIterations, leaving_no_trace
from kfacopt.privacy.whitening import Whitening
from kfacopt.privacy.wrapped import Trainable


@dataclass
class Sum:
    """Clipped gradients, divided by the expected batch size."""

    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    examples: int = 0
    unclipped: Tensor | int = 0

    def add(self, other: "Sum") -> None:
        for p, x in other.gradients.items():
            self.gradients[p] = self.gradients[p].add_(x) if p in self.gradients else x
        self.examples += other.examples
        self.unclipped = self.unclipped + other.unclipped


@dataclass(eq=False)
class Mechanism:
    """This holds all that changes, since Lightning runs `PrivateOptimizer`'s methods on a proxy."""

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
        self.draws, self.sum = Draws(), Sum()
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
        losses, total = torch.zeros(count, device=trainable.device), Sum()
        whitened = self.whitening.whiteners if self.whitening else {}
        with (
            trainable.running(),
            secret_streams(trainable.devices) if self.noise_multiplier else nullcontext(),
            self._power_iterations.held(),
            leaving_no_trace(trainable.model, is_first_batch=not self._has_had_gradients),
        ):
            for part in self._gradients.parts(loss_of, batch, stacks, whitened):
                losses[part.places] = part.losses.to(losses)
                total.add(self._clipped(part))
                del part  # before the next is made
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
            self.refit(self._steps + 1)
        self._power_iterations.end_step()
        with torch.no_grad():
            gradients, undrawn, within = self._noised(ranks)
            self.ledger.enter(Entry(self._run, self.rate, self.noise_multiplier, not undrawn))
            self._steps += 1
            if self.adaptive is not None:
                self.bounds = self.bounds.times(self.adaptive.factor(within))
            for p in wrapped.parameters(self.optimizer):
                p.grad = _laid_out_as(gradients[p], p) if p in gradients else None
            self._released.update({id(p.grad): p.grad for p in gradients if p.grad is not None})
        self.trainable.step()
        if undrawn and self.noise_multiplier:
            message = "optimizer.loader did not draw this step's batch, so epsilon() will raise."
            warnings.warn(message, UserWarning, stacklevel=2)

    def discard(self) -> None:
        self.was_discarded |= bool(self.sum.examples)
        self.sum = Sum()

    def resume(self) -> None:
        """Follow a checkpoint that has been loaded."""
        self.discard()
        self._weights_agree = False
        self.refit(self._steps)

    def refit(self, step: int) -> None:
        if self.whitening is not None:
            with self._power_iterations.held():
                self.whitening.refit(self.trainable, step, self.placement.known_ranks())

    def synchronize(self, before_step: bool = False) -> Ranks:
        """Check that the ranks are alike, and renew the factors if the parameters have changed.

        Args:
            before_step: Whether to check the data and weights too. DDP may make those equal late.
        """
        self.trainable.follow()
        ranks, whitening, names = self.placement.known_ranks(), self.whitening, self.trainable.names
        parameters = [(name, list(p.shape), p.dtype, p.device.type) for p, name in names.items()]
        if (is_new := self._checked_layout != (ranks.size, parameters)) or before_step:
            self._weights_agree &= not is_new
            checks_weights = before_step and ranks.size > 1 and not self._weights_agree
            facts = {
                "max_norm": self.bounds.of_module,
                "noise_multiplier": self.noise_multiplier,
                "expected_batch_size": self.expected_batch_size,
                "expected_batch_size / dataset_size": self.rate,
                "clip_quantile": self.adaptive and self.adaptive.quantile,
                "(damping, whiten_every)": whitening and (whitening.damping, whitening.interval),
                "the list of trainable parameters": parameters,
                "the fingerprint of the weights": checks_weights and fingerprint(names),
                "the data set given to loader (its length, and a digest of its order)": (
                    before_step and self.draws.dataset_digest
                ),
            }
            self._run = ranks.agree(facts, self._run, self.trainable.device)
            self._weights_agree = before_step
        if is_new:
            self.refit(self._steps)
            self._checked_layout = ranks.size, parameters
        return ranks

    def _clipped(self, part: Part) -> Sum:
        with full_precision(self.trainable.devices):
            whitened = self.whitening.apply(part.gradients) if self.whitening else None
            gradients, whiteners = whitened or (part.gradients.gradients, {})
            scale = 1 / self.expected_batch_size
            sums, unclipped = clipped_sums(gradients, part.losses, self.bounds, scale)
            clipped = Sum({}, len(part.losses), unclipped)
            for key, flat in sums.items():
                whitener = whiteners.get(key)
                clipped.add(Sum(whitener.unpack(flat) if whitener else {key: flat.view(key.shape)}))
        return clipped

    def _noised(self, ranks: Ranks) -> tuple[dict[Tensor, Tensor], float, float]:
        """Use up the sum. Return the noised gradients and two counts, all summed over the ranks.

        One counts the ranks that drew no batch. The other is adaptive clipping's, with its noise.
        """
        total, self.sum = self.sum, Sum()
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
        undrawn, within = counts.tolist()
        return gradients, undrawn, within

    def _only_allocates_state(self) -> bool:
        """Whether `torch.distributed.checkpoint` is stepping, on new zeros at a rate of zero.

        It does so to an optimizer without state. No example is in that step, so it costs nothing.
        """
        if self.sum.examples or any(group.get("lr") for group in self.optimizer.param_groups):
            return False
        if (draw := self.draws.current()) is not None and not draw.size:
            return False
        grads = [p.grad for p in wrapped.parameters(self.optimizer) if p.requires_grad]
        return all(x is not None and id(x) not in self._released and not x.any() for x in grads)


def _laid_out_as(total: Tensor, parameter: Tensor) -> Tensor:
    """Fused optimizers need a gradient to have its parameter's dtype and strides."""
    if total.dtype == parameter.dtype and parameter.is_contiguous():
        return total
    return torch.empty_like(parameter).copy_(total)
