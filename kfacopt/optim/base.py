"""The optimizer that KFAC, EKFAC and DiagGGN all are."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from kfacopt.distributed.ranks import ProcessGroup, fingerprint
from kfacopt.distributed.sharding import is_sharded
from kfacopt.engine.hook import Hook
from kfacopt.estimation.block import CurvatureBlock
from kfacopt.layers.discovery import LayerTypes, Selection
from kfacopt.optim import checkpoint, groups, migrate, schedule
from kfacopt.optim.collector import Collector
from kfacopt.optim.damping import AdaptiveDamping
from kfacopt.optim.objective import Losses, Objective, curvature_for
from kfacopt.optim.plan import Plan
from kfacopt.optim.refresh import Refresh
from kfacopt.optim.settings import Settings, settings_of
from kfacopt.optim.summary import Summary, summarize
from kfacopt.optim.watcher import Watcher
from kfacopt.precision import full_precision
from kfacopt.preconditioners.bucket import gradient

DEFAULT_LR, DEFAULT_MOMENTUM = 3e-3, 0.9


class CurvatureOptimizer(Optimizer):
    """Preconditions each layer's gradient by its curvature. Other parameters take AdamW steps."""

    _block: ClassVar[type[CurvatureBlock]]
    _needs_loss: ClassVar[bool] = False
    """Whether the empirical Fisher has to be asked for by name."""

    _agreed_on: tuple[int, int] | None = None

    def __init__(
        self,
        params: nn.Module
        | Iterable[Tensor]
        | Iterable[dict[str, Any]]
        | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = DEFAULT_LR,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float = 0.0,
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
        """Under the defaults, the training loop needs no other change.

        Args:
            params: The model, or its parameters or parameter groups as for any optimizer. Without a
                model, layers are found at the first forward.
            lr: The learning rate. Under the default update, start from what suits AdamW.
            betas: The first is `momentum`. The second is for AdamW's steps, by default 0.999.
            eps: For AdamW's steps. The default, 1e-16, keeps them blind to the loss's scale.
            weight_decay: Decoupled, as in AdamW.
            amsgrad: Refused if true, as are `capturable` and `differentiable`.
            maximize: As in AdamW.
            foreach: This and `fused` choose among AdamW's kernels, and so change nothing here.
            model: The model, when `params` is not.
            loss: `"cross_entropy"`, `"mse"`, `"bce_with_logits"`, `"nll"`, `"huber"`,
                `"smooth_l1"`, or torch's module or function for one of them. For several heads, a
                tuple or dict of these, arranged as the model's output. Where no Hessian is known,
                the empirical Fisher stands in, with a warning.
            curvature: `"empirical"` (the default without `loss`) uses the loss's own gradient.
                `"sampled"` (the default with it) estimates the GGN with one more backward pass, and
                `"exact"` takes one for each of a sample's outputs, up to 1,024.
            update: `"orthogonal"` whitens a layer's momentum half-way, sets its singular values
                near 1, and whitens it again. `"normalized"` divides it by a power of the curvature.
                Both take a step of set size, whatever the loss's scale. `"natural"` is the
                textbook's `(F + damping)⁻¹ g`. None is `"orthogonal"`.
            momentum: As AdamW's β₁. The orthogonal update takes Nesterov's momentum at its square,
                and the normalized one at this value. The natural one's is heavy-ball, on the step.
            damping: Relative to the mean eigenvalue, but absolute if natural. A layer uses that of
                its weight's group. `"auto"` adapts the natural update's, and needs a
                closure.
            kl_clip: For the natural update, a bound on `lr² Σ ⟨step, gradient⟩`.
            factor_every: Steps between statistics. By default it starts at 1 and settles at 37,
                or under the other updates at 19 (DiagGGN: 5).
            eigen_every: Steps between eigendecompositions. By default it starts at 1 and settles
                at 37 (the other updates: 38), or at the nearest multiple of a given `factor_every`.
                A default round is spread over four steps, unless the update is natural.
            factor_decay: The weight that the running average keeps at each collection. By default
                0.65, or under the other updates 0.8 (DiagGGN: 0.6).
            max_factor_dim: A longer side of a layer is split into diagonal blocks. One that is also
                longer than 8,192 keeps only its diagonal. By default half the layer's shorter side,
                within 128 (convolutions: 288) and 1,024, and a layer whose curvature cannot pay for
                itself goes without. A number turns that choice off. The other updates use 1,024.
            max_patches: About how many pixels of a batch a convolution's or image norm's statistics
                use; None for all. `"auto"` is all where exactness is asked for (the natural update,
                `sharing="reduce"`, a normalized DiagGGN) and 1,024 otherwise. Under the orthogonal
                update, other layers but embeddings use four times as many rows of a call at most.
            sharing: How the factors treat positions that share a weight: `"expand"` as rows of
                their own, `"reduce"` as one row for each sample.
            class_dim: The axis of cross-entropy's classes, if it is neither the last nor axis 1.
            output: Picks the logits from the model's output, if they are not a tensor, a `.logits`
                field or a `"logits"` key.
            skip: Modules, parameters or their names, to be left to AdamW.
            layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
            grad_scaler: The loop's GradScaler. Only the natural update with the empirical Fisher
                needs it.
            process_group: The ranks that train this model. By default those of DDP or FSDP2.
                Without either: all if they hold the same gradients, and otherwise this one alone.
            shard: Whether each layer's curvature and update belong to one rank. It never changes
                the result. By default they do if the parameters are sharded and the update is
                orthogonal.
        """
        if isinstance(params, nn.Module):
            model, params = params if model is None else model, params.parameters()
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
        if curvature is None and loss is None and self._needs_loss:
            raise ValueError(f'{self._family()} needs loss=, or else curvature="empirical".')
        chosen = curvature_for(loss, curvature, update)
        arguments = {
            "optimizer": self._family(),
            "curvature": chosen,
            "update": "orthogonal" if update is None else update,
            "sharing": sharing,
            "max_factor_dim": max_factor_dim,
            "max_patches": max_patches,
            "factor_every": factor_every,
            "eigen_every": eigen_every,
            "factor_decay": factor_decay,
            "kl_clip": kl_clip,
            "adapts_damping": damping == "auto",
        }
        settings = Settings.of(arguments)
        rule = settings.rule(self._block)
        self._objective = Objective(chosen, rule.true_scale, loss, class_dim, output, grad_scaler)
        self._plan = Plan(model, rule, layer_types or {}, skip, process_group, shard)
        if shard and settings.adapts_damping:
            raise ValueError('damping="auto" needs all curvature on every rank. Leave out shard=.')
        self._watcher = self._new_watcher(is_closed=True)  # until every argument has passed
        self._momenta: dict[int, float] = {}
        """Each group's momentum, as it was last seen."""
        switches = {"amsgrad": amsgrad, "capturable": capturable, "differentiable": differentiable}
        groups.check_switches(switches)
        # Only if given, as torch.distributed.checkpoint needs a checkpoint to have all our keys.
        given: dict[str, Any] = {"betas": betas, "eps": eps, "maximize": maximize or None}
        given["momentum"] = None if momentum is DEFAULT_MOMENTUM else momentum
        defaults = groups.with_one_momentum(
            {key: value for key, value in given.items() if value is not None},
            {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
            | {"damping": settings.defaults.damping if damping in (None, "auto") else damping}
            | {"settings": asdict(settings), "format_version": migrate.FORMAT_VERSION},
        )
        if lr is DEFAULT_LR:
            groups.warn_if_built_by_trainer(DEFAULT_LR)
        # The seed is read, not drawn, so that torch's random stream stays as it was.
        super().__init__(params, {**defaults, "seed": torch.initial_seed() % 2**63, "step": 0})
        held = (p for group in self.param_groups for p in group["params"])
        if model is not None and set(model.parameters()).isdisjoint(held):
            raise ValueError("None of the parameters belongs to model. Pass the model they are in.")
        self._watcher.is_closed = False
        self._watcher.prepare()

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. A closure, if given, runs first and its result is returned."""
        if self._watcher.is_closed:
            raise RuntimeError("This optimizer has been closed. Build a new one to go on training.")
        settings, adaptive = self._settings, None
        if settings.adapts_damping:
            if closure is None:
                raise ValueError(
                    'damping="auto" needs step(closure), with one that returns the loss.'
                )
            adaptive = AdaptiveDamping(self._plan, closure)
        with torch.enable_grad():
            loss: Any = None if closure is None else closure()
        if adaptive is not None and not isinstance(loss, Tensor):
            raise ValueError(f'damping="auto" needs the closure to return the loss, not {loss!r}.')
        self._sync_options()
        plan = self._plan
        changed = plan.sync_parameters(self.param_groups, self.state)
        if all(parameter.grad is None for parameter in plan.trainable):
            if changed:
                self._watcher.prepare()
            return loss

        grads = (gradient(p) for p in plan.trainable if p.grad is not None)
        if goes_alone := plan.placement.settle(grads):
            plan.backlog.problems.append(goes_alone)
            plan.sync_parameters(self.param_groups, self.state)  # it owns every block now
        self._agree()
        try:
            self._update(settings)
            if adaptive is not None:
                with torch.no_grad():
                    adaptive.adapt(loss.detach(), self.param_groups, self.state)
            for group in self.param_groups:
                group["step"] += 1
            if not changed:
                self._watcher.end_search()
        finally:
            self._watcher.prepare(changed)
        self._lend_bases()
        problems, plan.backlog.problems = plan.backlog.problems, []
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=2)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._plan.looks_outdated(self.param_groups, self.state):
            self._sync()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Those in known layers come under curvature from the next step."""
        if isinstance(param_group, dict):
            param_group.update(groups.with_one_momentum(param_group, self.defaults))
        super().add_param_group(param_group)
        if any(nn.parameter.is_lazy(p) for p in self.param_groups[-1]["params"]):
            self.param_groups.pop()
            raise ValueError(
                "The model has lazy layers. Run it once before building the optimizer."
            )
        self.param_groups[-1].update({key: self._run[key] for key in groups.SHARED})
        self._momenta[len(self.param_groups) - 1] = param_group["momentum"]
        self._watcher.prepare()

    def state_dict(self) -> dict[str, Any]:
        """Tensors and primitives alone, which load with `weights_only=True`.

        With `shard`, it holds this rank's part. If the parameters are sharded too, all ranks must
        call it together.
        """
        self._sync_to_read()
        self._plan.allocate_ahead(self.state)
        self._plan.backlog.read()
        saved = super().state_dict()
        for group in saved["param_groups"]:  # torch.distributed.checkpoint loads into what it gets
            group["settings"] = dict(group["settings"])
        plan, states = self._plan, saved["state"]
        parameters = (p for group in self.param_groups for p in group["params"])
        spreads = any(map(is_sharded, plan.trainable))
        for key, parameter in enumerate(parameters):
            if key in states:
                own = plan.owners.to_save(parameter, states[key], plan.placement.ranks, spreads)
                states[key] = checkpoint.unshared(own)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from any release's `state_dict()`, or AdamW's. A refusal changes nothing."""
        self._sync()
        with checkpoint.together(plan := self._plan):
            state_dict, saved = checkpoint.checked(state_dict, self.param_groups)
            checkpoint.check_settings(saved, self._settings)
        states = checkpoint.states_for(plan, self.state, state_dict, self.param_groups)
        # torch would cast every tensor to its parameter's dtype, and garble strings.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)
        plan.rule, plan.given_roles = saved.rule(self._block), groups.given_roles(self.param_groups)
        self._plan.rebuild(self.state)
        self._agreed_on = None
        self._momenta = dict(enumerate(group["momentum"] for group in self.param_groups))
        self._watcher.prepare()
        self._lend_bases()

    def summary(self) -> Summary:
        """A printable table of each layer's treatment. `.coverage` is the share not on AdamW."""
        self._sync_to_read()
        return summarize(self._plan, self.state, self._watcher.why_eager())

    def close(self) -> None:
        """Remove the hooks for good, as dropping the optimizer does. The state stays."""
        self._watcher.is_closed = True
        self._watcher.stop()

    def __getstate__(self) -> dict[str, Any]:
        self._sync_to_read()
        self._plan.backlog.read()
        own = {key: vars(self)[key] for key in ("_objective", "_momenta")}
        own["_closed"] = self._watcher.is_closed
        state = defaultdict(dict, {p: checkpoint.unshared(x) for p, x in self.state.items()})
        return {**super().__getstate__(), **own, "state": state, "_plan": copy.copy(self._plan)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_plan" in state:  # a copy, rather than torch's own use of this in load_state_dict
            migrate.refuse_old_pickle(self._run)
            self._watcher = self._new_watcher(vars(self).pop("_closed"))
            self._plan.owners.check_rank(self._plan.placement.ranks)
            self._plan.rule = self._settings.rule(self._block)
            self._plan.rebuild(self.state)
            self._watcher.prepare()

    @classmethod
    def _family(cls) -> str:
        """The name of the class of ours that this is, or derives from."""
        return next(base.__name__ for base in cls.__mro__ if "_block" in vars(base))

    @property
    def _run(self) -> dict[str, Any]:
        """The values that all groups share. Loading replaces the groups, so this is never kept."""
        return self.param_groups[0]

    @property
    def _settings(self) -> Settings:
        return settings_of(**self._run["settings"])

    def _update(self, settings: Settings) -> None:
        """Bring the curvature up to date, if anything is due, and then move the parameters."""
        plan, step, collector = self._plan, self._run["step"], self._watcher.stop()
        if plan.update.needs_roots() or collector or schedule.may_decompose(settings, step):
            with full_precision(plan.update.devices):
                reviews = Refresh(plan, settings).run(collector, self._objective, step)
                if reviews and plan.review_efforts():
                    plan.sync_parameters(self.param_groups, self.state)
        with full_precision(plan.update.devices, allow_tf32=plan.rule.is_approximate):
            plan.update.apply(plan.rule, plan.exchange())
        if plan.owners.held:
            plan.owners.recall(self.state, plan.placement.ranks)

    def _lend_bases(self) -> None:
        """Ahead of a step that collects, while all ranks are here."""
        plan, collector = self._plan, self._watcher.collector
        if collector is not None and plan.owners.held:
            with torch.no_grad():
                blocks = filter(collector.measures, plan.blocks.values())
                plan.owners.lend(blocks, plan.placement.ranks)

    def _sync_options(self) -> None:
        for index, group in enumerate(self.param_groups):
            groups.check_switches(group)
            groups.sync_momentum(group, self._momenta.get(index))
            self._momenta[index] = group["momentum"]

    def _sync(self) -> None:
        """Follow what the user has changed, at any point of a step."""
        self._sync_options()
        if self._plan.sync_parameters(self.param_groups, self.state):
            self._watcher.prepare()
            self._watcher.mark_incomplete()

    def _sync_to_read(self) -> None:
        """For a call that one rank may make alone, which must not change its collectives."""
        if self._plan.placement.ranks.size == 1:
            self._sync()
        else:
            self._sync_options()
            self._plan.sync_early(self.param_groups, self.state)

    def _agree(self) -> None:
        """Check that all ranks' optimizers are alike, at the first step and after any change."""
        plan, ranks = self._plan, self._plan.placement.ranks
        if self._agreed_on == (plan.changes, ranks.size):
            return
        facts = _facts(self.param_groups, plan) | {"loss": self._objective.name}
        seed = ranks.agree(facts, self._run["seed"], plan.trainable[0].device)
        for group in self.param_groups:
            group["seed"] = seed
        self._agreed_on = plan.changes, ranks.size

    def _new_watcher(self, is_closed: bool) -> Watcher:
        has_heads = bool(self._objective.heads)
        return Watcher(self, self._plan, Hook(self._new_collector), has_heads, is_closed)

    def _new_collector(self) -> Collector:
        seed, step, agree = self._run["seed"], self._run["step"], Hook(self._agree)
        return Collector(self._plan, self._settings, self._objective, seed, step, agree)


def _facts(param_groups: list[groups.Group], plan: Plan) -> dict[str, Any]:
    """What all ranks must have alike, by the names that an error gives."""
    step = param_groups[0]["step"]
    facts = {**param_groups[0]["settings"], "step": step, "shard": plan.shards}
    for index, group in enumerate(param_groups):
        options = ("lr", "momentum", "weight_decay", "damping")
        facts |= {f"{key} of group {index}": float(group[key]) for key in options}
        facts |= {f"{key} of group {index}": group.get(key) for key in ("eps", "maximize", "role")}
        facts[f"betas of group {index}"] = list(map(float, group.get("betas", ())))
    for index, parameter in enumerate(plan.trainable):
        block = plan.blocks.get(parameter)
        kept = block and (block.describe(), block.owner)
        facts[f"parameter {index}"] = list(parameter.shape), kept
    if plan.placement.ranks.size > 1 and not step:
        weights = (parameter for parameter in plan.trainable if not is_sharded(parameter))
        facts["the fingerprint of the weights"] = fingerprint(weights)
    return facts
