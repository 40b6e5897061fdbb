"""DP-SGD (Abadi et al., 2016), around any optimizer."""

import json
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, default_collate

from kfacopt.arguments import check_count, check_number
from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import ProcessGroup
from kfacopt.layers.discovery import LayerTypes
from kfacopt.privacy import wrapped
from kfacopt.privacy.accounting import Ledger, sampling_rate, steps_per_epoch
from kfacopt.privacy.adaptive import AdaptiveClipping
from kfacopt.privacy.bookkeeping import LEDGER, saved_values
from kfacopt.privacy.clipping import Bounds
from kfacopt.privacy.examples import LossOf
from kfacopt.privacy.guard import Guard
from kfacopt.privacy.mechanism import BOUND, Mechanism
from kfacopt.privacy.sampling import Collate, PoissonBatches, describe_data
from kfacopt.privacy.whitening import Whitening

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
        physical_batch_size: The most examples that `backward(loss_of, batch)` runs at once.
        clip_quantile: If given, `max_norm` moves so that this share of the examples is within it.
            That costs no more ε, but up to 3.3% more noise.
        whiten: Batches of public or synthetic inputs, for private K-FAC. Each is the model's input,
            a dict of its keyword arguments, or a tuple that starts with either.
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
        physical_batch_size: int | None = None,
        clip_quantile: float | None = None,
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
        check_count("physical_batch_size", physical_batch_size, optional=True)
        rate, whitening, adaptive = 1.0, None, None
        if noise_multiplier or dataset_size is not None:
            rate = sampling_rate(expected_batch_size, dataset_size)
        if clip_quantile is not None:
            check_number("clip_quantile", clip_quantile, positive=True, below=1)
            adaptive = AdaptiveClipping(clip_quantile, expected_batch_size)
        if whiten is not None:
            whitening = Whitening(whiten, loss, class_dim, damping, whiten_every)
        elif (loss, class_dim, damping, whiten_every) != (None, None, _DAMPING, _WHITEN_EVERY):
            raise ValueError(
                "loss=, class_dim=, damping= and whiten_every= need whiten=, which was not given."
            )
        self._optimizer, self._dataset_size = optimizer, dataset_size

        with ExitStack() as stack:
            guard = Guard(model, optimizer, layer_types)
            stack.callback(guard.close)
            self._mechanism = Mechanism(
                optimizer,
                guard,
                Placement(process_group, guard.wrapper),
                _bounds(max_norm, guard),
                float(noise_multiplier),
                float(expected_batch_size),
                rate,
                whitening,
                adaptive,
                physical_batch_size,
            )
            stack.enter_context(wrapped.without_reduction(model, guard.wrapper))
            self._mechanism.synchronize()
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

    @property
    def noise_multiplier(self) -> float:
        """It may be assigned between steps. Each step is accounted at its own."""
        return self._mechanism.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        check_number("noise_multiplier", value)
        if value:
            sampling_rate(self.expected_batch_size, self._dataset_size)
        self._mechanism.noise_multiplier = float(value)

    @property
    def max_norm(self) -> float | dict[str, float]:
        """It may be assigned between steps."""
        bounds = self._mechanism.bounds.of_module
        return bounds[""] if bounds.keys() == {""} else dict(bounds)

    @max_norm.setter
    def max_norm(self, value: float | Mapping[str, float]) -> None:
        if self._mechanism.sum.examples:
            raise RuntimeError("max_norm cannot change between backward() and step().")
        self._mechanism.bounds = _bounds(value, self._mechanism.guard)

    max_grad_norm = max_norm  # the name that Opacus's schedulers assign to

    @property
    def expected_batch_size(self) -> float:
        return self._mechanism.divisor

    @property
    def dataset_size(self) -> int | None:
        return self._dataset_size

    def loader(
        self,
        dataset: Any,
        steps: int | None = None,
        *,
        alone: bool = False,
        accumulation_steps: int = 1,
        **options: Any,
    ) -> DataLoader[Any]:
        """Poisson-sampled batches, one for each step. Some may be empty, and need a step too.

        Args:
            dataset: The whole data set, in the same order on every rank. Each draws from its share.
            steps: The number of batches. By default, an epoch's worth.
            alone: Whether `collate_fn` gets one example at a time, so that no example's padding
                depends on another. Such a batch is for `backward(loss_of, batch)`.
            accumulation_steps: Each batch comes in so many parts, with one step after the last.
            options: For `DataLoader`, such as `num_workers` or `collate_fn`.
        """
        check_count("steps", steps, optional=True)
        check_count("accumulation_steps", accumulation_steps)
        if self._dataset_size is None:
            raise ValueError("loader needs the optimizer to be built with dataset_size=.")
        if not 0.75 <= len(dataset) / self._dataset_size <= 1.25:
            warnings.warn(
                f"The data set has {len(dataset):,} examples, far from dataset_size, "
                f"{self._dataset_size:,}. Pass the whole of it, on every rank.",
                RuntimeWarning,
                stacklevel=2,
            )
        mechanism = self._mechanism
        if (ranks := mechanism.placement.ranks).size > 1:
            mechanism.data = describe_data(dataset)
        share, rate = range(ranks.rank, len(dataset), ranks.size), mechanism.rate
        steps = steps or steps_per_epoch(rate)
        batches = PoissonBatches(share, rate, steps, accumulation_steps, mechanism.draws)
        collate = Collate(options.pop("collate_fn", None) or default_collate, dataset, alone)
        return DataLoader(dataset, batch_sampler=batches, collate_fn=collate, **options)

    @torch.compiler.disable
    def backward(self, losses: Tensor | LossOf, batch: Any = None) -> Tensor:
        """Clip each example's gradient, and add it to the step's sum. `.grad` does not change.

        Each example may come once in a step. Returns the `[N]` losses, which no noise protects.

        Args:
            losses: A function from a batch of one example to its loss, which cannot mix examples.
                Or the `[N]` losses themselves, of which loss i must depend on example i alone.
            batch: For the function: tensors with a row for each example, in any containers.
        """
        self._check_open()
        if callable(losses) != (batch is not None):
            raise TypeError("backward takes a function and a batch, or else the losses alone.")
        if callable(losses):
            return self._mechanism.add_examples(losses, batch)
        if not (isinstance(losses, Tensor) and losses.dim() == 1):
            given = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise ValueError(
                f"backward needs one loss for each example, [N], not {given}. Use "
                'reduction="none", and sum over all axes but the first, or divide by the '
                "example's own count of tokens. A mean over padding breaks the guarantee."
            )
        self._mechanism.add_losses(losses)
        return losses.detach()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Add the noise, enter the step in the ledger, set `.grad`, and step `optimizer`."""
        self._check_open()
        mechanism = self._mechanism
        if hasattr(self, "found_inf"):
            for mark in "found_inf", "grad_scale":
                vars(self).pop(mark, None)
            mechanism.discard()
            raise RuntimeError(
                "A GradScaler would change the bound, and skip steps according to the data. Use "
                "bfloat16 autocast, which needs none."
            )
        mechanism.was_discarded = False
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if mechanism.was_discarded:
            raise RuntimeError(
                "The closure called zero_grad() after backward(), so the step would be all noise. "
                "Under Lightning, set automatic_optimization = False."
            )
        if mechanism.guard.saw_ordinary_backward:
            raise RuntimeError(
                "An ordinary backward() has put gradients in .grad that were not clipped. Call "
                "zero_grad(), and use optimizer.backward(losses) in its place."
            )
        mechanism.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`, and any clipped sum that has not been stepped on."""
        self._optimizer.zero_grad(set_to_none)
        self._mechanism.discard()
        self._mechanism.guard.saw_ordinary_backward = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def epsilon(self, delta: float) -> float:
        """An upper bound on ε for all private steps that these weights have taken.

        Neighbouring data sets differ by adding or removing one example.
        """
        ledger = self._mechanism.books.ledger()
        epsilon = ledger.epsilon(delta)
        unsampled = sum(count for entry, count in ledger.steps.items() if not entry.sampled)
        if unsampled and epsilon < torch.inf:
            warnings.warn(
                f"The batches of {unsampled:,} steps did not come from this optimizer's "
                "loader. This epsilon holds only if they were Poisson-sampled at the same rate.",
                RuntimeWarning,
                stacklevel=2,
            )
        return epsilon

    def reset_ledger(self) -> None:
        """Count from zero, for new data in which nobody from the earlier data has an example."""
        self._mechanism.books.reset()

    def state_dict(self) -> dict[str, Any]:
        """That of `optimizer`, with the ledger. It holds no random state and nothing un-noised."""
        self._mechanism.books.ledger()
        self._mechanism.note_bound()
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume. Steps that these weights have taken since the checkpoint still count."""
        mechanism, groups = self._mechanism, state_dict["param_groups"]
        if not list(map(Ledger.parse, saved_values(groups, LEDGER))):
            raise ValueError(
                "The checkpoint has no privacy ledger. If it is from public training, load it into "
                "the wrapped optimizer; if not, save PrivateOptimizer's own state_dict()."
            )
        wrapped.check_state(state_dict["state"])
        saved = saved_values(groups, BOUND) if mechanism.adaptive else ()
        bounds = [_bounds(json.loads(text), mechanism.guard) for text in saved]
        mechanism.books.ledger()
        self._optimizer.load_state_dict(state_dict)
        mechanism.books.ledger()
        mechanism.discard()
        mechanism.bounds = next(iter(bounds), mechanism.bounds)
        mechanism.refit()

    def close(self) -> None:
        """Remove the hooks for good, as dropping the optimizer does. The ledger stays."""
        self._finalizer()

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy would keep a ledger of its own. Save state_dict() instead.")

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This optimizer has been closed. Build a new one to go on training.")
        wrapped.check_state(self._optimizer.state)


def _bounds(max_norm: float | Mapping[str, float], guard: Guard) -> Bounds:
    bounds = Bounds(max_norm, guard.model)
    for parameter in guard.names:
        bounds.owner(parameter)
    return bounds
