"""Puts an optimizer's hooks on for the steps that need them, and takes them off again."""

import weakref
from collections.abc import Callable

from torch import nn
from torch.optim import Optimizer

from kfacopt.engine import internals
from kfacopt.engine.eager import Eagerly
from kfacopt.engine.engine import Engine
from kfacopt.engine.uses import Uses
from kfacopt.optim import schedule
from kfacopt.optim.collector import Collector
from kfacopt.optim.plan import Plan
from kfacopt.optim.settings import settings_of


class Watcher:
    """Hooks are on for a step that collects, or must find parameters' modules or the other ranks.

    It does not keep the optimizer alive, so dropping that removes the hooks.

    Args:
        new_collector: Makes the coming step's.
        is_closed: Whether no hook may go on.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        plan: Plan,
        new_collector: Callable[[], Collector],
        has_heads: bool,
        is_closed: bool,
    ) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._plan, self._new_collector, self.is_closed = plan, new_collector, is_closed
        self.collector: Collector | None = None
        self._engine: Engine | None = None
        self._has_heads = has_heads
        self._obstacle = None if internals.TRACES_HOOKS else Eagerly("torch is before 2.11")
        """What has kept hooks from being compiled."""
        self._is_searching = self._saw_forward = self._search_failed = False
        self._may_break: bool | None = None
        """As the last engine that saw compiled code gave it."""

    def prepare(self, changed: bool = True) -> None:
        """Put on what the coming step needs. `changed` if the parameters may have."""
        self.stop()
        plan, groups = self._plan, self._optimizer.param_groups
        self._is_searching, self._saw_forward = False, bool(plan.models)
        if self.is_closed:
            return
        if changed:
            plan.sync_parameters(groups, self._optimizer.state)
        if plan.is_private:
            return
        settings, step = settings_of(**groups[0]["settings"]), groups[0]["step"]
        has_new = any(not block.state["offered"] for block in plan.blocks.values())
        if changed:  # a checkpoint may hold such blocks before their modules are known
            has_new |= any(self._optimizer.state[p].get("offered") is False for p in plan.unplaced)
        collects = schedule.collects(settings, step) or has_new
        self._is_searching = bool(plan.unplaced) and (collects or changed)
        watches = collects or plan.placement.is_open
        if not (watches or self._is_searching):
            return
        collector = self._new_collector()
        self.collector = collector if collects else None
        # Even with no layer to hook, a forward shows the DDP wrapper and its group.
        if not (has_new or self._is_searching or any(plan.layers) or plan.placement.ranks.size > 1):
            return
        engine = self._engine = Engine(collector, self.why_eager())
        may_seek = plan.rule.finds_weights and any(b.is_unknown for b in plan.blocks.values())
        if collects and (has_new or self._is_searching or may_seek):
            engine.uses, engine.searched = Uses(plan.trainable), collector.missed
        if collects and plan.lacks_roles(self._optimizer.state):
            engine.flow = collector.flow
        for model in plan.models if watches else ():
            engine.watch(model, plan.layers if collects else ())
        if self._is_searching:
            engine.search(self._adopt)

    def stop(self) -> Collector | None:
        """Take the hooks off. Returns the collector, if its sums are for the present blocks."""
        engine, collector, self._engine, self.collector = self._engine, self.collector, None, None
        if engine is not None:
            engine.close()
            if engine.may_break is not None:
                self._may_break = engine.may_break
            if collector is not None:
                collector.is_incomplete = engine.is_incomplete or engine.obstacle is not None
                self._obstacle = engine.obstacle or self._obstacle
        return None if collector is None or collector.outdated else collector

    def mark_incomplete(self) -> None:
        """The hooks may have gone on after the step's forward."""
        if self._engine is not None:
            self._engine.is_incomplete = True

    def end_search(self) -> None:
        """Give up on the parameters whose modules are still unknown after a second, eager search.

        The first may have missed them only because compiled code hid their modules.
        """
        if self._is_searching:
            missed = {p for p in self._plan.unplaced if p.grad is not None}
            if is_final := self._search_failed and self._saw_forward:
                self._plan.note_bare(missed)
            self._search_failed = bool(missed) and not is_final

    def why_eager(self) -> Eagerly | None:
        """Why steps that collect cannot stay compiled."""
        if self._search_failed:
            return Eagerly(
                "some parameters are in no module that has been seen, or given as model="
            )
        if not (self._plan.is_private or all(layer.compiles for layer in self._plan.layers)):
            return Eagerly("some weights are found by their operations")
        if self._has_heads:
            return Eagerly("loss= has several heads")
        undecided = (b for b in self._plan.blocks.values() if b.lacks_role and b.state["mean_rows"])
        if self._obstacle is None and self._may_break is not None and any(undecided):
            return Eagerly("its compiled graph hid which matrices are heads", not self._may_break)
        return self._obstacle

    def never_collect(self, model: nn.Module) -> None:
        """Take no statistics from now on, so that each step follows from the gradients alone."""
        plan, state = self._plan, self._optimizer.state
        plan.is_private = True
        plan.placement.take_as_known()
        plan.adopt(model, state)
        plan.rebuild(state)
        self.prepare()

    def _adopt(self, module: nn.Module) -> None:
        """Runs before each module, for as long as some parameters' are not known."""
        state = self._optimizer.state
        if self._plan.looks_outdated(self._optimizer.param_groups, state):
            self.prepare()
        elif self._engine is not None and self._engine.watches(module):
            return
        self._saw_forward = True
        layers = self._plan.adopt(module, state)
        if self._engine is not None:
            if layers is not None and self.collector is not None:
                self._engine.watch(module, layers)
            self._engine.catch_up(module)
