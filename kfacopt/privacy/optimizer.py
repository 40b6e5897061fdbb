"""The DP-SGD mechanism, around any optimizer."""

import secrets
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from kfacopt.arguments import check_count, check_number
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import ProcessGroup, Ranks
from kfacopt.layers.discovery import LayerTypes
from kfacopt.precision import full_precision, working_dtype
from kfacopt.privacy import wrapped
from kfacopt.privacy.accounting import Entry, Ledger, sampling_rate
from kfacopt.privacy.clipping import Bounds, clipped_sums
from kfacopt.privacy.entropy import secret_generator
from kfacopt.privacy.guard import Guard
from kfacopt.privacy.sampling import Collate, PoissonBatches
from kfacopt.privacy.whitening import Whitening

_LEDGER = "privacy_ledger"
_DAMPING, _WHITEN_EVERY = 1.0, 10


class PrivateOptimizer(Optimizer):
    """Steps `optimizer` along `(Σ clipped gradients + noise) / expected_batch_size`.

    Args:
        optimizer: Takes the step. Its parameter groups and state are this one's too.
        model: The model, or its DDP wrapper.
        max_norm: The bound C on each example's gradient; or a bound for each of several modules,
            by name, and then C is the root of the sum of their squares.
        noise_multiplier: The noise has deviation `noise_multiplier · C`. Zero only clips.
        expected_batch_size: A public number, for all ranks together.
        dataset_size: A public number, for all ranks together. Clipping alone does without it.
        whiten: Batches of public or synthetic inputs, for private K-FAC. Each is a tensor, a tuple
            that starts with one, or a dict of the model's keyword arguments.
        loss: For `whiten`: the loss, as `KFAC` takes it.
        class_dim: For `whiten`: the axis of the classes, if the logits have more than two.
        damping: For `whiten`: added to each factor, relative to its mean eigenvalue.
        whiten_every: Steps between renewals of the factors, each from the next batch of `whiten`.
        layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
        process_group: By default that of the DDP wrapper, or else all ranks.
    """

    # This makes GradScaler call `step` whatever it found, and leave its mark, so it can be refused.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        *,
        max_norm: float | Mapping[str, float],
        noise_multiplier: float,
        expected_batch_size: float,
        dataset_size: int | None = None,
        whiten: Iterable[Any] | None = None,
        loss: str | nn.Module | None = None,
        class_dim: int | None = None,
        damping: float = _DAMPING,
        whiten_every: int = _WHITEN_EVERY,
        layer_types: LayerTypes | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, PrivateOptimizer):
            raise TypeError(f"optimizer must be a plain optimizer, not {type(optimizer).__name__}.")
        wrapped.check_optimizer(optimizer, whitens=whiten is not None)
        check_number("noise_multiplier", noise_multiplier)
        check_number("expected_batch_size", expected_batch_size, positive=True)
        self._rate = 1.0
        if noise_multiplier or dataset_size is not None:
            self._rate = sampling_rate(expected_batch_size, dataset_size)
        self._whitening = None
        if whiten is not None:
            self._whitening = Whitening(whiten, loss, class_dim, damping, whiten_every)
        elif (loss, class_dim, damping, whiten_every) != (None, None, _DAMPING, _WHITEN_EVERY):
            raise ValueError(
                "loss=, class_dim=, damping= and whiten_every= need whiten=, which was not given."
            )
        self._optimizer, self._dataset_size = optimizer, dataset_size
        self._noise_multiplier, self._divisor = float(noise_multiplier), float(expected_batch_size)

        self._run, self._steps, self._ledger = secrets.randbits(62), 0, Ledger()
        self._agreed_on: object = None
        self._sums: dict[Tensor, Tensor] = {}
        self._examples = 0
        self._drawn: deque[int] = deque()

        with ExitStack() as stack:
            self._guard = Guard(model, optimizer, layer_types)
            stack.callback(self._guard.close)
            self._bounds = Bounds(max_norm, self._guard.model)
            self._placement = Placement(process_group, self._guard.wrapper)
            for parameter in self._guard.names:
                self._bounds.owner(parameter)
            stack.enter_context(wrapped.without_reduction(model, self._guard.wrapper))
            self._synchronize()
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        wrapped.stop_collecting(optimizer)
        super().__setstate__({})  # torch's bookkeeping of hooks, without groups of our own

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return self._optimizer.param_groups

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self._optimizer.state

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self._optimizer.defaults

    def loader(self, dataset: Any, steps: int | None = None, **options: Any) -> DataLoader[Any]:
        """Poisson-sampled batches, one for each step. Some may be empty, and need a step too.

        Args:
            dataset: The whole data set, on every rank. Each rank draws from its own share.
            steps: The number of batches. By default, an epoch's worth.
            options: For `DataLoader`, such as `num_workers` or `collate_fn`.
        """
        check_count("steps", steps, optional=True)
        if self._dataset_size is None:
            raise ValueError("loader needs the optimizer to be built with dataset_size=.")
        if not 0.75 <= len(dataset) / self._dataset_size <= 1.25:
            warnings.warn(
                f"The data set has {len(dataset):,} examples, far from dataset_size, "
                f"{self._dataset_size:,}. Pass the whole of it, on every rank.",
                RuntimeWarning,
                stacklevel=2,
            )
        ranks = self._placement.ranks
        share = range(ranks.rank, len(dataset), ranks.size)
        batches = PoissonBatches(share, self._rate, steps or round(1 / self._rate), self._drawn)
        collate = Collate(options.pop("collate_fn", None) or default_collate, dataset)
        return DataLoader(dataset, batch_sampler=batches, collate_fn=collate, **options)

    @torch.compiler.disable
    def backward(self, losses: Tensor) -> None:
        """Clip each example's gradient, and add it to the step's sum. `.grad` does not change.

        Args:
            losses: `[N]`. Loss i must depend on example i alone, and each example may come once
                in a step.
        """
        self._check_open()
        if not (isinstance(losses, Tensor) and losses.dim() == 1):
            given = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise ValueError(
                f"backward needs one loss for each example, [N], not {given}. Use "
                'reduction="none", and sum over all axes but the first, or divide by the '
                "example's own count of tokens. A mean over padding breaks the guarantee."
            )
        self._synchronize()
        if not len(losses):
            return
        if self._drawn and self._examples + len(losses) > self._drawn[0]:
            raise RuntimeError(
                f"This step would have {self._examples + len(losses)} losses, but its batch has "
                f"{self._drawn[0]} examples. Give each example one loss, and each of the loader's "
                "batches its own step(), even if it is empty."
            )
        batch = self._guard.examples(losses, self._whitening.whiteners if self._whitening else ())
        with full_precision(parameter.device for parameter in self._guard.names):
            gradients, blocks = (
                (batch.gradients, {}) if self._whitening is None else self._whitening.apply(batch)
            )
            sums = clipped_sums(gradients, losses.detach(), self._bounds, 1 / self._divisor)
            for key, flat in sums.items():
                parts = blocks[key].unpack(flat) if key in blocks else {key: flat.view(key.shape)}
                for p, part in parts.items():
                    self._sums[p] = self._sums[p].add_(part) if p in self._sums else part
        self._examples += len(losses)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Add the noise, enter the step in the ledger, set `.grad`, and step `optimizer`."""
        self._check_open()
        if hasattr(self, "found_inf"):
            for mark in "found_inf", "grad_scale":
                vars(self).pop(mark, None)
            self._discard()
            raise RuntimeError(
                "A GradScaler would change the bound, and skip steps according to the data. Use "
                "bfloat16 autocast, which needs none."
            )
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._guard.saw_ordinary_backward:
            raise RuntimeError(
                "An ordinary backward() has put gradients in .grad that were not clipped. Call "
                "zero_grad(), and use optimizer.backward(losses) in its place."
            )
        ranks = self._synchronize()
        if self._whitening is not None and (self._steps + 1) % self._whitening.interval == 0:
            self._whitening.refit(self._guard, self._steps + 1, ranks)
        with torch.no_grad():
            totals = self._noised_sums(ranks)
            unsampled = int(not self._drawn or self._drawn.popleft() != self._examples)
            self._discard()
            ranks.all_reduce_sum(list(totals.values()))
            sampled = not ranks.largest(unsampled, next(iter(totals)).device)
            self._ledger.steps[Entry(self._run, self._rate, self._noise_multiplier, sampled)] += 1
            self._whole_ledger()
            self._steps += 1
            for p in wrapped.parameters(self._optimizer):
                p.grad = _laid_out_as(totals[p], p) if p in totals else None
        with self._guard.releasing():
            self._optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`, and any clipped sum that has not been stepped on."""
        self._optimizer.zero_grad(set_to_none)
        self._discard()
        self._guard.saw_ordinary_backward = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def epsilon(self, delta: float) -> float:
        """An upper bound on ε for all steps so far, those before a resume included.

        Neighbouring data sets differ by adding or removing one example.
        """
        ledger = self._whole_ledger()
        epsilon = ledger.epsilon(delta)
        unsampled = sum(count for entry, count in ledger.steps.items() if not entry.sampled)
        if unsampled and epsilon < torch.inf:
            warnings.warn(
                f"The batches of {unsampled:,} steps did not come whole from this optimizer's "
                "loader. This epsilon holds only if they were Poisson-sampled at the same rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        return epsilon

    def state_dict(self) -> dict[str, Any]:
        """That of `optimizer`, with the ledger. It holds no random state and nothing un-noised."""
        self._whole_ledger()
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. Steps that this optimizer has taken since the checkpoint still count."""
        if (saved := state_dict["param_groups"][0].get(_LEDGER)) is None:
            raise ValueError(
                "The checkpoint has no privacy ledger. If it is from public training, load it into "
                "the wrapped optimizer; if not, save PrivateOptimizer's own state_dict()."
            )
        Ledger.parse(saved)
        wrapped.check_state(state_dict["state"])
        self._whole_ledger()
        self._optimizer.load_state_dict(state_dict)
        self._whole_ledger()
        self._discard()
        if self._whitening is not None:
            self._whitening.refit(self._guard, self._steps, self._placement.ranks)

    def close(self) -> None:
        """Remove the hooks for good, as dropping the optimizer does. The ledger stays."""
        self._finalizer()

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy would keep a ledger of its own. Save state_dict() instead.")

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This optimizer has been closed. Build a new one to go on training.")
        wrapped.check_state(self._optimizer.state)

    def _discard(self) -> None:
        self._sums, self._examples = {}, 0

    def _whole_ledger(self) -> Ledger:
        """A copy lives in the wrapped optimizer, which may be saved, loaded or wrapped again."""
        if _LEDGER in self.param_groups[0]:
            self._ledger.merge(Ledger.parse(self.param_groups[0][_LEDGER]))
        self.param_groups[0][_LEDGER] = self._ledger.dump()
        return self._ledger

    def _synchronize(self) -> Ranks:
        """Check that the ranks are alike, and renew the factors, if the parameters have changed."""
        self._guard.follow()
        ranks, whitening, names = self._placement.ranks, self._whitening, self._guard.names
        trainable = [(name, list(p.shape), p.dtype, p.device.type) for p, name in names.items()]
        if self._agreed_on != (ranks.size, trainable):
            facts = {
                "max_norm": self._bounds.of_module,
                "noise_multiplier": self._noise_multiplier,
                "expected_batch_size": self._divisor,
                "dataset_size": self._dataset_size,
                "(damping, whiten_every)": whitening and (whitening.damping, whitening.interval),
                "the list of trainable parameters": trainable,
            }
            self._run = ranks.agree(facts, self._run, next(iter(names)).device)
            if whitening is not None:
                whitening.refit(self._guard, self._steps, ranks)
            self._agreed_on = ranks.size, trainable
        return ranks

    def _noised_sums(self, ranks: Ranks) -> dict[Tensor, Tensor]:
        """This rank's share of every trainable parameter's gradient. The first adds the noise."""
        deviation = self._noise_multiplier * self._bounds.total / self._divisor
        generators = {d: secret_generator(d) for d in {p.device for p in self._guard.names}}
        totals = {}
        for p in self._guard.names:
            total = torch.empty(p.shape, dtype=working_dtype(p), device=p.device)
            if deviation and ranks.rank == 0:
                total.normal_(0, deviation, generator=generators[p.device])
            else:
                total.zero_()
            totals[p] = total.add_(self._sums[p]) if p in self._sums else total
        return totals


def _laid_out_as(total: Tensor, parameter: Tensor) -> Tensor:
    """Fused optimizers need a gradient to have its parameter's dtype and strides."""
    if total.dtype == parameter.dtype and parameter.is_contiguous():
        return total
    return torch.empty_like(parameter).copy_(total)
