"""The curvature of a trained model as an operator, for Laplace approximations and influence."""

from kfacopt.curvature.fitting import fit
from kfacopt.curvature.operator import Operator
from kfacopt.curvature.scores import influence, self_influence

__all__ = ["Operator", "fit", "influence", "self_influence"]
