"""Wraps any optimizer in DP-SGD (Abadi et al., 2016)."""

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

from kfacopt.distributed.placement import Placement
from kfacopt.distributed.ranks import ProcessGroup
from kfacopt.engine.hook import Hook
from kfacopt.layers.discovery import LayerTypes
from kfacopt.messages import check_count, check_number
from kfacopt.privacy import wrapped
from kfacopt.privacy.accounting import sampling_rate, steps_per_epoch
from kfacopt.privacy.clipping import AdaptiveClipping, Bounds
from kfacopt.privacy.gradients import LossOf
from kfacopt.privacy.ledger import LEDGER, Record, saved_values, set_in_groups
from kfacopt.privacy.loader import DatasetProxy, Fetcher, PoissonBatches
from kfacopt.privacy.mechanism import Mechanism
from kfacopt.privacy.whitening import Whitening
from kfacopt.privacy.wrapped import Trainable

_DAMPING, _WHITEN_EVERY = 1.0, 10

_ADAPTIVE_BOUND = "privacy_max_norm"
"""The adaptive bound's key in a checkpoint's groups. It depends on noised counts alone."""

_USAGE = """backward takes a function of one example and a batch, since losses that were computed
together can leak each other. In place of
    optimizer.backward(F.cross_entropy(model(x), y, reduction="none"))
write
    optimizer.backward(lambda one: F.cross_entropy(model(one[0]), one[1]), (x, y))"""


class PrivateOptimizer(Optimizer):
    """This steps `optimizer` along `(Σ clipped gradients + noise) / expected_batch_size`.

    Args:
        optimizer: Takes the step. Its parameter groups and state are this one's too.
        model: The model, or its DDP wrapper.
        max_norm: The bound C on each example's gradient; or a bound for each of several modules,
            by name, and then C is the root of the sum of their squares.
        noise_multiplier: The noise has deviation `noise_multiplier · C`. Zero only clips.
        expected_batch_size: A public number, for all ranks together.
        dataset_size: A public number, for all ranks together. Clipping alone does without it.
        physical_batch_size: The most examples that `backward` runs at once, if fewer than its own
            memory budget allows.
        secure_mode: Whether all of the noise comes from the operating system's cryptographic
            generator. Otherwise that only seeds one of torch's, which is quicker.
        clip_quantile: If given, `max_norm` moves so that this share of the examples is within it.
            That costs no more ε, but up to 3.3% more noise.
        whiten: Batches of public or synthetic inputs, for private K-FAC. Each is the model's input,
            a dict of its keyword arguments, or a tuple that starts with either.
        loss: For `whiten`: the loss, as `KFAC` takes it.
        class_dim: For `whiten`: the axis of the classes, if the logits have more than two.
        damping: For `whiten`: added to each factor, relative to its mean eigenvalue.
        whiten_every: Steps between renewals of the factors, each from the next batch of `whiten`.
        layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
        process_group: The ranks that train this model, as for `KFAC`.
    """

    # This makes GradScaler set `found_inf` and always call `step`, which can then refuse it.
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
        secure_mode: bool = False,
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
        wrapped.check_optimizer(optimizer)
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

        cleanup = ExitStack()
        self._finalizer = weakref.finalize(self, cleanup.close)
        try:
            trainable = Trainable(model, optimizer, layer_types, cleanup)
            mechanism = self._mechanism = Mechanism(
                optimizer,
                trainable,
                Placement(process_group, model),
                Bounds(max_norm, trainable),
                float(noise_multiplier),
                float(expected_batch_size),
                rate,
                whitening,
                adaptive,
                physical_batch_size,
                secure_mode,
            )
            cleanup.enter_context(wrapped.without_reduction(trainable.wrapper))
            mechanism.synchronize()
            # The wrapped optimizer's own checkpoint must have every step too.
            mechanism.ledger.write()
            hook = Hook(mechanism.ledger.write)
            cleanup.enter_context(optimizer.register_state_dict_pre_hook(hook))
            cleanup.callback(mechanism.ledger.close)
        except BaseException:
            self.close()
            raise
        wrapped.stop_collecting(optimizer, trainable.model, mechanism.placement)
        wrapped.forward_assignments()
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
        """The noise's deviation over C. Assign it between steps; each is accounted at its value."""
        return self._mechanism.noise_multiplier

    @noise_multiplier.setter
    def noise_multiplier(self, value: float) -> None:
        check_number("noise_multiplier", value)
        if value:
            sampling_rate(self.expected_batch_size, self._dataset_size)
        self._mechanism.noise_multiplier = float(value)
        self._mechanism.ledger.record.assigned["noise_multiplier"] = float(value)

    @property
    def max_norm(self) -> float | dict[str, float]:
        """The bound on each example's gradient. It may be assigned between steps."""
        bounds = self._mechanism.bounds.by_module
        return bounds[""] if bounds.keys() == {""} else dict(bounds)

    @max_norm.setter
    def max_norm(self, value: float | Mapping[str, float]) -> None:
        if self._mechanism.sum.batches:
            raise RuntimeError("max_norm cannot change between backward() and step().")
        self._mechanism.bounds = Bounds(value, self._mechanism.trainable)
        self._mechanism.ledger.record.assigned["max_norm"] = self.max_norm

    max_grad_norm = max_norm  # the name that Opacus's schedulers assign to

    @property
    def expected_batch_size(self) -> float:
        return self._mechanism.expected_batch_size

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
        """Return Poisson-sampled batches, one for each step. Some may be empty, and need one too.

        Each example is fetched and collated on its own. Where all have one shape, they are then
        joined into ordinary tensors.

        Args:
            dataset: The whole data set, in the same order on every rank. Each draws from its share.
            steps: The number of batches. By default, an epoch's worth.
            alone: Whether a batch is one object that only `backward` opens, as frameworks need.
            accumulation_steps: Each batch comes in this many parts, with one step after the last.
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
        if not options.get("in_order", True):
            raise ValueError("Each step must get the batch drawn for it. Leave out in_order=False.")
        mechanism = self._mechanism
        fetcher = Fetcher(dataset, options.pop("collate_fn", None) or default_collate, alone)
        batches = PoissonBatches(
            fetcher,
            mechanism.rate,
            steps or steps_per_epoch(mechanism.rate),
            accumulation_steps,
            mechanism.draws,
            mechanism.placement,
        )
        proxy: Any = DatasetProxy(fetcher)
        return DataLoader(proxy, batch_sampler=batches, collate_fn=fetcher.join, **options)

    @torch.compiler.disable
    def backward(self, loss_of: LossOf, batch: Any = None) -> Tensor:
        """Clip each example's gradient, and add it to the step's sum. `.grad` does not change.

        Args:
            loss_of: A function from a batch of one example to its loss.
            batch: The loader's, or tensors made from it that have a row for each example.

        Returns:
            The `[N]` losses, which no noise protects.
        """
        self._check_open()
        if not callable(loss_of) or batch is None:
            raise TypeError(_USAGE)
        return self._mechanism.add(loss_of, batch)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Add the noise, enter the step in the ledger, set `.grad`, and step `optimizer`."""
        self._check_open()
        mechanism = self._mechanism
        if hasattr(self, "found_inf"):
            for attribute in "found_inf", "grad_scale":
                vars(self).pop(attribute, None)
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
        if mechanism.trainable.saw_ordinary_backward:
            raise RuntimeError(
                "An ordinary backward() has put gradients in .grad that were not clipped. Call "
                "zero_grad(), and use optimizer.backward(loss_of, batch) in its place."
            )
        mechanism.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear `.grad`, and any clipped sum that has not been stepped on."""
        self._optimizer.zero_grad(set_to_none)
        self._mechanism.discard()
        self._mechanism.trainable.saw_ordinary_backward = False

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._optimizer.add_param_group(param_group)

    def epsilon(self, delta: float) -> float:
        """Return an upper bound on ε for all private steps that these weights have taken.

        Neighbouring data sets differ by adding or removing one example. It raises if any step's
        batch did not come from `loader`.
        """
        return self._mechanism.ledger.epsilon(delta)

    def reset_ledger(self) -> None:
        """Count from zero, for new data in which nobody from the earlier data has an example."""
        self._mechanism.ledger.reset()

    def state_dict(self) -> dict[str, Any]:
        """Return `optimizer`'s state and the ledger. They hold no random state or private data."""
        wrapped.forward_assignments()
        if self._mechanism.adaptive is not None:
            bounds = json.dumps(self._mechanism.bounds.by_module)
            set_in_groups(self._optimizer, _ADAPTIVE_BOUND, bounds)
        self._mechanism.ledger.write()
        return self._optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume, with any noise and bound that had been assigned. Later steps still count."""
        mechanism, groups = self._mechanism, state_dict["param_groups"]
        if not (ledgers := list(map(Record.parse, saved_values(groups, LEDGER)))):
            raise ValueError(
                "The checkpoint has no privacy ledger. If it is from public training, load it into "
                "the wrapped optimizer; if not, save PrivateOptimizer's own state_dict()."
            )
        wrapped.check_state(state_dict["state"])
        assigned = ledgers[0].assigned
        for text in saved_values(groups, _ADAPTIVE_BOUND) if mechanism.adaptive else ():
            assigned["max_norm"] = json.loads(text)
        Bounds(assigned.get("max_norm", self.max_norm), mechanism.trainable)  # to raise early
        mechanism.ledger.write()
        self._optimizer.load_state_dict(state_dict)
        mechanism.resume()
        for name in assigned.keys() & {"noise_multiplier", "max_norm"}:
            setattr(self, name, assigned[name])
        mechanism.ledger.write()

    def close(self) -> None:
        """Remove the hooks for good, as dropping the optimizer does. The ledger stays."""
        self._finalizer()

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy would keep a ledger of its own. Save state_dict() instead.")

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("This optimizer has been closed. Build a new one to go on training.")
        wrapped.check_state(self._optimizer.state)
        wrapped.forward_assignments()
