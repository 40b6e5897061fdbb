"""Opens an optimizer that version 0.1.0 pickled whole. Such a file names that version's classes."""

import sys
from types import ModuleType
from typing import Any

from kfacopt.distributed.placement import Placement
from kfacopt.estimation import losses


class _Discarded:
    """Stands in for a class whose objects are built again from the optimizer's state."""


def register_old_names() -> None:
    sys.modules["kfacopt.engine.losses"] = losses
    gone = ModuleType(__name__)
    for name in "Recipe", "Side", "Kronecker", "Corrected", "Diagonal":
        setattr(gone, name, _Discarded)
    for name in "base", "side", "kronecker", "corrected", "diagonal":
        sys.modules[f"kfacopt.preconditioners.{name}"] = gone


def upgrade(attributes: dict[str, Any]) -> None:
    """Bring the optimizer's unpickled attributes up to date, in place."""
    settings, plan = attributes["param_groups"][0]["settings"], attributes["_plan"]
    plan.placement = Placement(plan._process_group, None)
    del plan.kind, plan.recipe, plan.preconditioners
    attributes["_objective"]._true_scale = settings["update"] == "natural"
    attributes["_momenta"] = {}
    attributes["_arguments"] = dict(settings)
