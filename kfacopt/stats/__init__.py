"""Per-sample gradients and curvature matrices of any model, from its ordinary backward pass.

A statistic describes exactly what was sent backward, summed over every pass and batch within
`collect`. Per-sample results are concatenated over the batches.
"""

from kfacopt.stats.backward import backward_ggn, backward_jacobian, backward_loss
from kfacopt.stats.collection import collect
from kfacopt.stats.factors import KroneckerFactors, kfra
from kfacopt.stats.gradients import DotProducts, Jacobian, SampleGradients, SampleNorms
from kfacopt.stats.hessian import hessian_diagonal
from kfacopt.stats.mean import mean_gradient
from kfacopt.stats.moments import Blocks, Diagonal, SecondMoment, Variance
from kfacopt.stats.statistic import Statistic

__all__ = [
    "Blocks",
    "Diagonal",
    "DotProducts",
    "Jacobian",
    "KroneckerFactors",
    "SampleGradients",
    "SampleNorms",
    "SecondMoment",
    "Statistic",
    "Variance",
    "backward_ggn",
    "backward_jacobian",
    "backward_loss",
    "collect",
    "hessian_diagonal",
    "kfra",
    "mean_gradient",
]
