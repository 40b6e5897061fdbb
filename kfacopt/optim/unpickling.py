"""Opens an optimizer that version 0.1.0 pickled whole. Such a file names that version's classes."""

import sys
from dataclasses import asdict
from types import ModuleType
from typing import Any

from kfacopt.curvature import losses
from kfacopt.curvature.block import CurvatureBlock
from kfacopt.distributed.placement import Placement
from kfacopt.optim.settings import Settings


class _Discarded:
    """Stands in for a class whose objects are built again from the optimizer's state."""


def register_old_names() -> None:
    sys.modules["kfacopt.engine.losses"] = losses
    gone = ModuleType(__name__)
    for name in "Recipe", "Side", "Kronecker", "Corrected", "Diagonal":
        setattr(gone, name, _Discarded)
    for name in "base", "side", "kronecker", "corrected", "diagonal":
        sys.modules[f"kfacopt.preconditioners.{name}"] = gone


def upgrade(attributes: dict[str, Any], kind: type[CurvatureBlock]) -> None:
    """Bring the optimizer's unpickled attributes up to date, in place."""
    settings = Settings(**attributes["param_groups"][0]["settings"])
    plan, objective = attributes["_plan"], attributes["_objective"]
    plan.rule, plan.placement = settings.rule(kind), Placement(plan._process_group, None)
    del plan.kind, plan.recipe, plan.preconditioners
    plan.rebuild(attributes["state"])
    objective._true_scale = plan.rule.true_scale
    attributes["_arguments"] = asdict(settings)
