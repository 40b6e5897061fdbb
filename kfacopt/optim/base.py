"""The optimizer that KFAC, EKFAC and DiagGGN all are."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from kfacopt.devices import full_precision
from kfacopt.distributed.dtensors import is_sharded
from kfacopt.distributed.ranks import ProcessGroup, fingerprint
from kfacopt.engine.hook import Hook
from kfacopt.layers.discovery import LayerTypes, Selection
from kfacopt.optim import checkpoint, migrate, refresh
from kfacopt.optim.collector import Collector
from kfacopt.optim.damping import AdaptiveDamping
from kfacopt.optim.objective import Losses, Objective, curvature_for
from kfacopt.optim.options import (
    SHARED,
    Group,
    Settings,
    caller_named,
    check_switches,
    sync_momentum,
    with_one_momentum,
)
from kfacopt.optim.plan import Plan
from kfacopt.optim.planner import Planner
from kfacopt.optim.refresh import Averaged
from kfacopt.optim.summary import Summary, summarize
from kfacopt.optim.sums import Sums
from kfacopt.preconditioners.matrix import TrainedMatrix

DEFAULT_LR, DEFAULT_MOMENTUM, DEFAULT_DECAY = 3e-3, 0.9, 0.0


class CurvatureOptimizer(Optimizer):
    """Preconditions each layer's gradient by its curvature. Other parameters take AdamW steps."""

    _family: ClassVar[str]
    """The name of the kfacopt optimizer that this class is, or derives from."""
    _agreed_on: object = None

    def __init__(
        self,
        params: nn.Module
        | Iterable[Tensor]
        | Iterable[dict[str, Any]]
        | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = DEFAULT_LR,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float = DEFAULT_DECAY,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        model: nn.Module | None = None,
        loss: Losses = None,
        curvature: Literal["empirical", "sampled", "exact"] | None = None,
        update: Literal["orthogonal", "normalized", "natural"] | None = None,
        momentum: float = DEFAULT_MOMENTUM,
        damping: float | Literal["auto"] | None = None,
        kl_clip: float | None = None,
        factor_every: int | None = None,
        eigen_every: int | None = None,
        factor_decay: float | None = None,
        max_factor_dim: int | None = None,
        max_patches: int | Literal["auto"] | None = "auto",
        sharing: Literal["expand", "reduce"] = "expand",
        class_dim: int | None = None,
        output: Callable[[Any], Any] | None = None,
        skip: Selection = (),
        layer_types: LayerTypes | None = None,
        grad_scaler: GradScaler | None = None,
        process_group: ProcessGroup | None = None,
        shard: bool | None = None,
    ) -> None:
        """Build the optimizer. Under the defaults, the training loop needs no other change.

        Args:
            params: The model, or its parameters or parameter groups as for any optimizer. Without a
                model, layers are found at the first forward.
            lr: The learning rate. Under the default update, start from what suits AdamW.
            betas: The first is `momentum`. The second is for AdamW's steps, by default 0.999.
            eps: For AdamW's steps. The default, 1e-16, keeps them blind to the loss's scale.
            weight_decay: Decoupled, as in AdamW.
            amsgrad: Refused if true, as are `capturable` and `differentiable`.
            maximize: As in AdamW.
            foreach: It chooses among AdamW's kernels, and so changes nothing here.
            fused: Whether an accelerator takes the step by `torch.compile`. A CPU never does.
            model: The model, when `params` is not.
            loss: `"cross_entropy"`, `"mse"`, `"bce_with_logits"`, `"nll"`, `"huber"`,
                `"smooth_l1"`, or torch's module or function for one of them. For several heads, a
                tuple or dict of these, arranged as the model's output. Where no Hessian is known,
                the empirical Fisher stands in, with a warning.
            curvature: `"empirical"` (the default without `loss`) uses the loss's own gradient.
                `"sampled"` (the default with it) estimates the GGN with one more backward pass, and
                `"exact"` takes one for each of a sample's outputs, up to 1,024.
            update: `"orthogonal"` whitens a layer's momentum half-way, sets its singular values
                near 1, and whitens it again. `"normalized"` leaves out that middle part.
                Both take a step of set size, whatever the loss's scale. `"natural"` is the
                textbook's `(F + damping)⁻¹ g`. None is `"orthogonal"`.
            momentum: As AdamW's β₁. Matrices take Nesterov's momentum at its square. The natural
                update's is heavy-ball, on the step.
            damping: Relative to the mean eigenvalue, but absolute if natural. A layer uses that of
                its weight's group. `"auto"` adapts the natural update's, and needs a
                closure.
            kl_clip: For the natural update, a bound on `lr² Σ ⟨step, gradient⟩`.
            factor_every: Steps between statistics. By default it starts at 1 and settles at 37,
                or under the natural update at 19 (DiagGGN: 5).
            eigen_every: Steps between eigendecompositions. By default it starts at 1 and settles
                at 37 (natural: 38), or at the nearest multiple of a given `factor_every`.
            factor_decay: The weight that the running average keeps at each collection. By default
                0.65, or under the natural update 0.8 (DiagGGN: 0.6).
            max_factor_dim: A longer side of a layer is split into diagonal blocks. One that is also
                longer than 8,192 keeps only its diagonal. By default half the layer's shorter side,
                within 128 (convolutions: 288) and 1,024, and a layer whose curvature cannot pay for
                itself goes without. A number turns that choice off. The other updates use 1,024.
            max_patches: About how many pixels of a batch a convolution's or image norm's statistics
                use; None for all. `"auto"` is all where exactness is asked for (the natural update,
                `sharing="reduce"`) and 1,024 otherwise. Unless the update is natural, other layers
                but embeddings use four times as many rows of a call at most.
            sharing: How the factors treat positions that share a weight: `"expand"` as rows of
                their own, `"reduce"` as one row for each sample.
            class_dim: The axis of cross-entropy's classes, if it is neither the last nor axis 1.
            output: Picks the logits from the model's output, if they are not a tensor, a `.logits`
                field or a `"logits"` key.
            skip: Modules, parameters or their names, to be left to AdamW.
            layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
            grad_scaler: The loop's GradScaler, if that does not call `step` itself. Only the
                natural update with the empirical Fisher needs it.
            process_group: The ranks that train this model: a group, `"all"` or `"alone"`. By
                default those of DDP or FSDP2. A job of several ranks must have one of these.
            shard: Whether each layer's curvature and update belong to one rank. It never changes
                the result. They always do where the parameters are sharded.
        """
        # Trainer gives its rate only to optimizers that it knows, and its decay only in groups.
        if (trainer := caller_named("create_optimizer", "transformers.")) is not None:
            lr = trainer.args.learning_rate if lr is DEFAULT_LR else lr
            if isinstance(params, nn.Module) and weight_decay is DEFAULT_DECAY:
                weight_decay = trainer.args.weight_decay
        if isinstance(params, nn.Module):
            model, params = params if model is None else model, params.parameters()
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
        if curvature is None and loss is None and self._family == "DiagGGN":
            raise ValueError('DiagGGN needs loss=, or else curvature="empirical".')
        settings = Settings.with_defaults(
            optimizer=self._family,
            curvature=curvature_for(loss, curvature, update),
            update="orthogonal" if update is None else update,
            sharing=sharing,
            max_factor_dim=max_factor_dim,
            max_patches=max_patches,
            factor_every=factor_every,
            eigen_every=eigen_every,
            factor_decay=factor_decay,
            kl_clip=kl_clip,
            adapts_damping=damping == "auto",
        )
        self._objective = Objective(
            settings.curvature, settings.is_natural, loss, class_dim, output, grad_scaler
        )
        self._planner = Planner(model, layer_types or {}, skip, process_group, shard)
        self._connect()
        self._is_fused = bool(fused)
        self._momenta: dict[int, float] = {}
        """Each group's momentum, as it was last seen."""
        switches = {"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable}
        check_switches(switches)
        # Only if given, as torch.distributed.checkpoint needs a checkpoint to have all our keys.
        given: dict[str, Any] = {"betas": betas, "eps": eps, "maximize": maximize or None}
        given["momentum"] = None if momentum is DEFAULT_MOMENTUM else momentum
        defaults = with_one_momentum(
            {key: value for key, value in given.items() if value is not None},
            {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
            | {"damping": settings.defaults.damping if damping in (None, "auto") else damping}
            | {"settings": asdict(settings), "format_version": migrate.FORMAT_VERSION},
        )
        # The seed is read, not drawn, so that torch's random stream stays as it was.
        super().__init__(params, {**defaults, "seed": torch.initial_seed() % 2**63, "step": 0})
        held = (p for group in self.param_groups for p in group["params"])
        if model is not None and set(model.parameters()).isdisjoint(held):
            raise ValueError("None of the parameters belongs to model. Pass the model they are in.")
        self._collector.is_closed = False
        self._start_collecting()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A closure, if given, runs first and its result is returned."""
        if self._collector.is_closed:
            raise RuntimeError("This optimizer has been closed. Build a new one to go on training.")
        planner = self._planner
        adaptive = AdaptiveDamping(planner, closure) if planner.settings.adapts_damping else None
        with torch.enable_grad():
            loss: Any = None if closure is None else closure()
        if adaptive is not None and not isinstance(loss, Tensor):
            raise ValueError(f'damping="auto" needs the closure to return the loss, not {loss!r}.')
        self._sync_options()
        plan = planner.current()
        is_new = plan.generation is not self._collector.started_with.generation
        if all(parameter.grad is None for parameter in plan.trainable):
            if is_new:
                self._start_collecting()
            return loss
        self._agree()

        try:
            sums = self._collector.finish()
            awaiting = self._reduce(sums)
            self._refresh(sums, awaiting)
            self._apply()
            if adaptive is not None:
                adaptive.adapt(loss.detach())
            for group in self.param_groups:
                group["step"] += 1
            if not is_new:
                self._collector.end_search()
        finally:
            self._collector.start(planner.plan, is_new)

        self._broadcast_bases()
        problems, planner.problems = planner.problems, []
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=1)  # the callers are torch's wrappers
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._collector.started_with.looks_outdated(self.param_groups, self.state):
            self._sync()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Those in known layers come under curvature from the next step."""
        if isinstance(param_group, dict):
            param_group.update(with_one_momentum(param_group, self.defaults))
        super().add_param_group(param_group)
        if any(nn.parameter.is_lazy(p) for p in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError(
                "The model has lazy layers. Run it once before building the optimizer."
            )
        self.param_groups[-1].update({key: self._run[key] for key in SHARED})
        self._momenta[len(self.param_groups) - 1] = param_group["momentum"]
        self._start_collecting()

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and primitives alone, which load with `weights_only=True`.

        With `shard`, it holds this rank's part. If the parameters are sharded too, all ranks must
        call it together.
        """
        self._sync_to_read()
        saved, planner = super().state_dict(), self._planner
        for group in saved["param_groups"]:  # torch.distributed.checkpoint loads into what it gets
            group["settings"] = dict(group["settings"])
        states, ranks = saved["state"], planner.placement.ranks
        spreads = any(map(is_sharded, planner.plan.trainable))
        for key, parameter in enumerate(p for group in self.param_groups for p in group["params"]):
            if key in states:
                state = planner.owners.to_save(parameter, states[key], ranks, spreads)
                states[key] = checkpoint.without_views(state)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from any release's `state_dict()`, or AdamW's. A refusal changes nothing."""
        self._sync()
        with checkpoint.failing_together(self._planner):
            state_dict, settings = checkpoint.checked(state_dict, self.param_groups)
            checkpoint.check_settings(settings, self._planner.settings)
        states = checkpoint.states_for(self._planner, state_dict)
        # torch would cast every tensor to its parameter's dtype, and garble strings.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        self._agreed_on = None
        self._momenta = dict(enumerate(group["momentum"] for group in self.param_groups))
        self._start_collecting()
        self._broadcast_bases()

    def summary(self) -> Summary:
        """Return a printable table of how each layer is trained."""
        self._sync_to_read()
        has_roles = not self._planner.settings.is_natural
        why_eager = self._collector.why_eager() if self._planner.is_compiled else None
        return summarize(self._planner.plan, why_eager, has_roles)

    def close(self) -> None:
        """Remove the hooks for good, as dropping the optimizer does. The state stays."""
        self._collector.is_closed = True
        self._collector.finish()

    def __getstate__(self) -> dict[str, Any]:
        self._sync_to_read()
        ours = {key: vars(self)[key] for key in ("_objective", "_momenta", "_is_fused")}
        ours |= {"_planner": copy.copy(self._planner), "_closed": self._collector.is_closed}
        state = defaultdict(dict, {p: checkpoint.without_views(x) for p, x in self.state.items()})
        return {**super().__getstate__(), **ours, "state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_objective" in state:  # a copy, rather than torch's own use of this in load_state_dict
            self._planner.owners.check_rank(self._planner.placement.ranks)
            self._connect()
            self._collector.is_closed = vars(self).pop("_closed")
            self._collector.start(self._planner.build(), is_new=True)

    @property
    def _run(self) -> dict[str, Any]:
        """The values that all groups share. Loading replaces the groups, so this is never kept."""
        return self.param_groups[0]

    def _connect(self) -> None:
        self._planner.serve(self)
        self._collector = Collector(self._planner, self._objective, Hook(self._agree))

    # The parts of a step

    def _reduce(self, sums: Sums | None) -> Mapping[TrainedMatrix, Averaged]:
        """Bring the step's statistics, over all ranks, into the running averages."""
        if sums is None:
            return {}
        with full_precision(self._planner.plan.devices):
            awaiting = refresh.average(self._planner, sums)
        self._planner.update_treatments()
        return awaiting

    def _refresh(self, sums: Sums | None, awaiting: Mapping[TrainedMatrix, Averaged]) -> None:
        """Decompose the factors that are due."""
        planner = self._planner
        is_scheduled = planner.settings.decomposes(self._run["step"])
        due = planner.plan.due_for_decomposition(sums is not None, is_scheduled)
        if due or awaiting:
            with full_precision(planner.plan.devices):
                refresh.decompose_matrices(planner, due)
                if sums is not None and awaiting:
                    refresh.measure_scales(planner, sums, awaiting)
            planner.update_treatments()

    def _apply(self) -> None:
        """Move the parameters."""
        plan, owners, settings = self._planner.plan, self._planner.owners, self._planner.settings
        if owners.are_used:
            owners.connect(plan.treatments, ranks := self._planner.placement.ranks)
        with full_precision(plan.devices, allow_tf32=not settings.is_natural):
            plan.apply(settings.rule, owners.exchange, self._is_fused)
        if owners.are_used:
            owners.drop_foreign_state(self.state, ranks)

    def _start_collecting(self, is_late: bool = False) -> None:
        if not self._collector.is_closed:
            self._collector.start(self._planner.current(), is_new=True, is_late=is_late)

    def _broadcast_bases(self) -> None:
        """Broadcast the eigenbases ahead of a step that collects, while all ranks are here."""
        planner = self._planner
        if self._collector.sums is not None and planner.owners.held:
            treatments = planner.plan.treatments
            measured = (matrix for matrix in treatments if treatments[matrix].is_measured)
            with torch.no_grad():
                planner.owners.broadcast_bases(measured, planner.placement.ranks)

    # Following the user's changes

    def _sync_options(self) -> None:
        for index, group in enumerate(self.param_groups):
            check_switches(group)
            sync_momentum(group, self._momenta.get(index))
            self._momenta[index] = group["momentum"]

    def _sync(self) -> None:
        """Follow what the user has changed, at any point of a step."""
        self._sync_options()
        if self._planner.current().generation is not self._collector.started_with.generation:
            self._start_collecting(is_late=True)

    def _sync_to_read(self) -> None:
        """Follow the user's changes without affecting any collective, as one rank may be alone."""
        if self._planner.placement.ranks.size == 1:
            self._sync()
        else:
            self._sync_options()
            self._planner.current()

    def _agree(self) -> None:
        """Check that all ranks' optimizers are alike, at the first step and after any change."""
        planner, plan = self._planner, self._planner.plan
        ranks = planner.placement.known_ranks()
        if self._agreed_on == (key := (ranks.size, list(map(id, plan.trainable)))):
            return
        facts = _facts(self.param_groups, plan) | {"loss": self._objective.name}
        facts = {"shard": planner.owners.are_used} | facts
        if ranks.size > 1 and self._agreed_on is None:
            weights = (parameter for parameter in plan.trainable if not is_sharded(parameter))
            facts["the fingerprint of the weights"] = fingerprint(weights)
        seed = ranks.agree(facts, self._run["seed"], plan.trainable[0].device)
        for group in self.param_groups:
            group["seed"] = seed
        self._agreed_on = key


def _facts(param_groups: list[Group], plan: Plan) -> dict[str, Any]:
    """Return what all ranks must have alike, by the names that an error gives."""
    facts = {**param_groups[0]["settings"], "step": param_groups[0]["step"]}
    for index, group in enumerate(param_groups):
        options = ("lr", "momentum", "weight_decay", "damping")
        facts |= {f"{key} of group {index}": float(group[key]) for key in options}
        facts |= {f"{key} of group {index}": group.get(key) for key in ("eps", "maximize", "role")}
        facts[f"betas of group {index}"] = list(map(float, group.get("betas", ())))
    for index, parameter in enumerate(plan.trainable):
        matrix = plan.matrices.get(parameter)
        kept = matrix and (matrix.preconditioner.describe(), matrix.owner, matrix.has_history)
        facts[f"parameter {index}"] = list(parameter.shape), kept
    return facts
