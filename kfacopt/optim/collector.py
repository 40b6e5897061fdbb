"""Puts an optimizer's engine on the model for the steps that need it, and takes it off again."""

from collections.abc import Callable
from itertools import chain

from torch import nn

from kfacopt.distributed.placement import Placement
from kfacopt.engine import compiled
from kfacopt.engine.engine import Engine
from kfacopt.engine.flow import Flow
from kfacopt.engine.uses import Uses
from kfacopt.layers.found import is_vector
from kfacopt.optim.objective import Objective
from kfacopt.optim.plan import Plan
from kfacopt.optim.planner import Planner, watched_layers
from kfacopt.optim.sums import Sums
from kfacopt.preconditioners.matrix import TrainedMatrix


class Collector:
    """The collector attaches an engine for each step that collects, or must find modules or ranks.

    Args:
        agree: Checks that the ranks are alike.
    """

    def __init__(self, planner: Planner, objective: Objective, agree: Callable[[], None]) -> None:
        self._planner, self._objective, self._agree = planner, objective, agree
        self.is_closed = True
        """Whether attaching an engine is forbidden, as during construction and after `close()`."""
        self.started_with = planner.plan
        """The plan at the last `start`. A call that one rank makes alone may have built another."""
        self.sums: Sums | None = None
        self._engine: Engine | None = None
        self._is_searching = self._saw_forward = self._search_failed = self._seeks_ranks = False

    def start(self, plan: Plan, is_new: bool, is_late: bool = False) -> None:
        """Attach an engine to the model if the coming step needs one.

        Args:
            is_new: Whether the parameters may have changed.
            is_late: Whether the step's forward may be over.
        """
        self.finish()
        planner, run = self._planner, self._planner.optimizer.param_groups[0]
        self.started_with = plan
        self._is_searching, self._saw_forward = False, bool(planner.models)
        if self.is_closed or planner.is_private:
            return
        # A checkpoint may hold such matrices before their modules are known.
        unplaced = planner.unplaced if is_new else ()
        states = chain((x.state for x in plan.treatments), map(plan.states.__getitem__, unplaced))
        has_unoffered = any(state.get("offered") is False for state in states)
        collects = has_unoffered or planner.settings.collects(run["step"])
        self._is_searching = bool(planner.unplaced) and (collects or is_new)
        # Even with no layer to tap, a forward shows the DDP wrapper and its group.
        seeks_ranks = (collects or is_new or self._seeks_ranks) and planner.placement.is_unknown
        self._seeks_ranks = seeks_ranks
        if not (collects or seeks_ranks or self._is_searching):
            return
        sums = Sums(planner, self._objective, self._agree)
        self.sums, layers = (sums, watched_layers(plan)) if collects else (None, [])
        if not (has_unoffered or layers or self._is_searching or planner.placement.ranks.size > 1):
            return
        if collects:
            self._choose_checks(sums, plan, has_unoffered)
        engine = self._engine = Engine(sums, is_eager=self.why_eager() is not None)
        engine.is_incomplete = is_late
        for model in planner.models if collects or seeks_ranks else ():
            engine.watch(model, layers)
        if self._is_searching:
            engine.search(self._adopt)

    def finish(self) -> Sums | None:
        """Take the engine off. Return the step's sums, if they are for the present parameters."""
        engine, sums, self._engine, self.sums = self._engine, self.sums, None, None
        if engine is not None:
            engine.close()
            self._planner.is_compiled |= engine.backward.met_compiled_code
        if engine is not None and sums is not None:
            sums.was_compiled = engine.backward.met_compiled_code
            sums.is_incomplete = engine.is_incomplete
        return None if sums is None or sums.is_outdated else sums

    def end_search(self) -> None:
        """Give up on the parameters whose modules are still unknown after a second, eager search.

        The first may have missed them only because compiled code hid their modules.
        """
        if self._is_searching:
            missed = {p for p in self._planner.unplaced if p.grad is not None}
            if is_final := self._search_failed and self._saw_forward:
                self._planner.bare |= missed
                self._planner.unplaced -= missed
            self._search_failed = bool(missed) and not is_final

    def why_eager(self) -> str | None:
        """Return why all compiled code runs eagerly on steps that collect, if it does."""
        planner = self._planner
        if planner.is_private:
            return None
        if not compiled.CAN_TAP:
            return "torch is too old to compile the taps"
        if self._search_failed:
            return "some parameters are in no module that has been seen, or given as model="
        if any(layer.by_operator for layer in watched_layers(planner.plan)):
            return "some weights are found by their operations"
        if planner.settings.sends or planner.settings.joins_calls or planner.settings.is_natural:
            return "a compiled graph reports only what the default KFAC needs"
        if planner.placement.is_unknown:
            return "a compiled graph hides the DDP wrapper"
        if planner.is_compiled and any(map(_may_show_role, planner.plan.treatments)):
            return "a compiled graph hides which matrices are heads"
        return None

    def never_collect(self, model: nn.Module, placement: Placement) -> None:
        """Take no statistics from now on, and share the ranks of a `PrivateOptimizer`."""
        self._planner.is_private, self._planner.placement = True, placement
        self._planner.adopt(model)
        self.start(self._planner.build(), is_new=True)

    def _choose_checks(self, sums: Sums, plan: Plan, has_unoffered: bool) -> None:
        """Have the graph searched for unseen uses, and for roles, while any may turn up."""
        planner, is_natural = self._planner, self._planner.settings.is_natural
        may_seek = not is_natural and any(matrix.is_unknown for matrix in plan.treatments)
        unplaced = (p for p in planner.unplaced if p not in plan.roles and not is_vector(p))
        has_unplaced = not is_natural and any(not plan.states[p].get("offered") for p in unplaced)
        if has_unplaced or any(matrix.lacks_role for matrix in plan.treatments):
            sums.flow = Flow()
        if has_unoffered or self._is_searching or may_seek or sums.flow:
            sums.uses = Uses(plan.trainable)

    def _adopt(self, module: nn.Module) -> None:
        """Watch a module that is about to run, if it holds parameters whose module was unknown."""
        planner, optimizer = self._planner, self._planner.optimizer
        if self.started_with.looks_outdated(optimizer.param_groups, optimizer.state):
            self.start(planner.current(), is_new=True)
        elif self._engine is not None and self._engine.watches(module):
            return
        self._saw_forward = True
        layers = planner.adopt(module)
        if self._engine is not None:
            if layers is not None and (self.sums is not None or planner.placement.is_unknown):
                self._engine.watch(module, layers if self.sums is not None else ())
            self._engine.join_call(module)


def _may_show_role(matrix: TrainedMatrix) -> bool:
    """Return whether an eager step could show the role. A matrix unused so far may stay unused."""
    return matrix.lacks_role and bool(matrix.state["rows"] or not matrix.state["offered"])
