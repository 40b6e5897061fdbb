"""All that changes in a private run: the clipped sum, the bound, the noise and the ledger."""

import json
import secrets
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import Ranks
from kfacopt.precision import full_precision, working_dtype
from kfacopt.privacy import wrapped
from kfacopt.privacy.accounting import Entry
from kfacopt.privacy.adaptive import AdaptiveClipping
from kfacopt.privacy.bookkeeping import Books
from kfacopt.privacy.clipping import Bounds, clipped_sums
from kfacopt.privacy.entropy import secret_generator
from kfacopt.privacy.examples import Examples, LossOf, Part, Separator, stacks_of
from kfacopt.privacy.guard import Guard
from kfacopt.privacy.sampling import Draws
from kfacopt.privacy.whitening import Whitening

BOUND = "privacy_max_norm"
"""Where a checkpoint has an adaptive bound."""


class Sum:
    """Clipped gradients, over the expected batch size."""

    def __init__(self) -> None:
        self.gradients: dict[Tensor, Tensor] = {}
        self.examples = 0
        self.unclipped: Tensor | int = 0

    def add(self, gradients: Mapping[Tensor, Tensor], examples: int, unclipped: Any) -> None:
        for p, x in gradients.items():
            self.gradients[p] = self.gradients[p].add_(x) if p in self.gradients else x
        self.examples, self.unclipped = self.examples + examples, self.unclipped + unclipped


class Mechanism:
    """It is apart from `PrivateOptimizer`, whose methods Lightning runs on a proxy."""

    def __init__(
        self,
        optimizer: Optimizer,
        guard: Guard,
        placement: Placement,
        bounds: Bounds,
        noise_multiplier: float,
        divisor: float,
        rate: float,
        whitening: Whitening | None,
        adaptive: AdaptiveClipping | None,
        physical_batch_size: int | None,
    ) -> None:
        self.optimizer, self.guard, self.placement = optimizer, guard, placement
        self.bounds, self.noise_multiplier, self.divisor = bounds, noise_multiplier, divisor
        self.rate, self.whitening, self.adaptive = rate, whitening, adaptive
        self.books, self.draws, self.sum = Books(guard.model, optimizer), Draws(), Sum()
        self.data: object = None
        """What tells this rank's data set from another."""
        self.was_discarded = False
        """Whether `zero_grad` has thrown a sum away, and none has come since."""
        self._separator = Separator(guard, physical_batch_size)
        self._run, self._steps = secrets.randbits(62), 0
        self._agreed_on: object = None
        self._shapes: dict[object, object] = {}
        self._has_learnt = False

    def add_losses(self, losses: Tensor) -> None:
        self._admit(len(losses))
        if len(losses):
            with self.guard.traces.iterations.held():  # its checks and checkpoints run forwards
                self._add(self.guard.parts(losses, self._whole))

    def add_examples(self, loss_of: LossOf, batch: Any) -> Tensor:
        """Returns the losses."""
        device = next(iter(self.guard.names)).device
        stacks = stacks_of(batch.to(device) if isinstance(batch, Examples) else batch)
        self._admit(count := sum(len(stack.places) for stack in stacks))
        if stacks and not isinstance(batch, Examples):
            self._note_shapes(loss_of, [x.shape[2:] for x in stacks[0].tensors])
        losses, traces = torch.zeros(count, device=device), self.guard.traces

        def parts() -> Iterable[Part]:
            with traces.around_all(), torch.enable_grad():
                for stack in stacks:
                    found = self._separator.parts(loss_of, stack, self._whole, traces.attempt)
                    for part, places in found:
                        losses[places] = part[1].to(losses)
                        self._has_learnt |= bool(part[0].calls or part[0].formed)
                        yield part
            if stacks and not self._has_learnt:
                raise ValueError(
                    "The function's loss comes from no parameter that is trained here."
                )

        self._add(parts())
        return losses

    def step(self) -> None:
        """Add the noise, enter the step in the ledger, set `.grad`, and step the optimizer."""
        ranks, names = self.synchronize(always=True), self.guard.names
        if self.whitening is not None and (self._steps + 1) % self.whitening.interval == 0:
            self.whitening.refit(self.guard, self._steps + 1, ranks)
        self.guard.traces.iterations.end_step()
        with torch.no_grad():
            own, self.sum, device = self.sum, Sum(), next(iter(names)).device
            totals, counts = self._noised(own, ranks), torch.zeros(2, device=device)
            counts[0] = not self.draws.end_step()
            if self.adaptive is not None:
                counts[1] = self.adaptive.count(own.unclipped, own.examples, self._noise(ranks))
            del own
            ranks.all_reduce_sum([*totals.values(), counts])
            unsampled, count = counts.tolist()
            self.books.enter(Entry(self._run, self.rate, self.noise_multiplier, not unsampled))
            self._steps += 1
            if self.adaptive is not None:
                self.bounds = self.bounds.times(self.adaptive.factor(count))
                self.note_bound()
            for p in wrapped.parameters(self.optimizer):
                p.grad = _laid_out_as(totals[p], p) if p in totals else None
        with self.guard.releasing():
            self.optimizer.step()

    def discard(self) -> None:
        self.was_discarded |= bool(self.sum.examples)
        self.sum = Sum()

    def note_bound(self) -> None:
        """An adaptive one goes into the checkpoint. It follows from noised counts alone."""
        if self.adaptive is not None:
            self.books.note(BOUND, json.dumps(self.bounds.of_module))

    def refit(self) -> None:
        if self.whitening is not None:
            self.whitening.refit(self.guard, self._steps, self.placement.ranks)

    def synchronize(self, always: bool = False) -> Ranks:
        """Check that the ranks are alike, and renew the factors if the parameters have changed."""
        self.guard.follow()
        ranks, whitening, names = self.placement.ranks, self.whitening, self.guard.names
        trainable = [(name, list(p.shape), p.dtype, p.device.type) for p, name in names.items()]
        if (is_new := self._agreed_on != (ranks.size, trainable)) or always:
            facts = {
                "max_norm": self.bounds.of_module,
                "noise_multiplier": self.noise_multiplier,
                "expected_batch_size": self.divisor,
                "expected_batch_size / dataset_size": self.rate,
                "clip_quantile": self.adaptive and self.adaptive.quantile,
                "(damping, whiten_every)": whitening and (whitening.damping, whitening.interval),
                "the list of trainable parameters": trainable,
                "the data set given to loader (its length, and a digest of its order)": self.data,
            }
            self._run = ranks.agree(facts, self._run, next(iter(names)).device)
        if is_new:
            self.refit()
            self._agreed_on = ranks.size, trainable
        return ranks

    @property
    def _whole(self) -> Mapping[Tensor, Any]:
        return self.whitening.whiteners if self.whitening else {}

    def _noise(self, ranks: Ranks) -> float:
        """The first rank adds all of it."""
        return self.noise_multiplier if ranks.rank == 0 else 0.0

    def _admit(self, count: int) -> None:
        self.synchronize()
        if (draw := self.draws.current()) is not None and self.sum.examples + count > draw.size:
            raise RuntimeError(
                f"This step would have {self.sum.examples + count} losses, but its batch has "
                f"{draw.size} examples. Give each example one loss, and each of the loader's "
                "batches its own step(), even if it is empty. To accumulate, pass "
                "accumulation_steps= to the loader."
            )

    def _add(self, parts: Iterable[Part]) -> None:
        """Nothing is added unless all can be."""
        new, devices = Sum(), {parameter.device for parameter in self.guard.names}
        for batch, losses in parts:
            with full_precision(devices):
                whitened = None if self.whitening is None else self.whitening.apply(batch)
                gradients, blocks = whitened or (batch.gradients, {})
                sums, unclipped = clipped_sums(gradients, losses, self.bounds, 1 / self.divisor)
                for key, flat in sums.items():
                    own = blocks[key].unpack(flat) if key in blocks else {key: flat.view(key.shape)}
                    new.add(own, 0, 0)
                new.add({}, len(losses), unclipped)
        self.sum.add(new.gradients, new.examples, new.unclipped)
        self.was_discarded = False

    def _note_shapes(self, loss_of: LossOf, shapes: object) -> None:
        key = getattr(loss_of, "__code__", type(loss_of))
        if self._shapes.setdefault(key, shapes) not in (shapes, None):
            self._shapes[key] = None
            warnings.warn(
                "The examples' shapes differ between batches. If they are padded to the longest, "
                "one can change another's loss, which breaks the guarantee. Pad to a fixed length, "
                "or use loader(..., alone=True).",
                UserWarning,
                stacklevel=5,
            )

    def _noised(self, own: Sum, ranks: Ranks) -> dict[Tensor, Tensor]:
        """This rank's share of every trainable parameter's gradient."""
        noise = self._noise(ranks)
        noise = noise if self.adaptive is None else self.adaptive.gradient_noise(noise)
        deviation = noise * self.bounds.total / self.divisor
        generators = {d: secret_generator(d) for d in {p.device for p in self.guard.names}}
        totals = {}
        for p in self.guard.names:
            total = torch.empty(p.shape, dtype=working_dtype(p), device=p.device)
            if deviation:
                total.normal_(0, deviation, generator=generators[p.device])
            else:
                total.zero_()
            totals[p] = total.add_(own.gradients[p]) if p in own.gradients else total
        return totals


def _laid_out_as(total: Tensor, parameter: Tensor) -> Tensor:
    """Fused optimizers need a gradient to have its parameter's dtype and strides."""
    if total.dtype == parameter.dtype and parameter.is_contiguous():
        return total
    return torch.empty_like(parameter).copy_(total)
