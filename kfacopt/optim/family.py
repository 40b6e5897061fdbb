"""The three optimizers. They take the same arguments."""

from kfacopt.curvature.block import CurvatureBlock
from kfacopt.curvature.scales import CorrectedBlock, DiagonalBlock
from kfacopt.optim.base import CurvatureOptimizer, Tuning


class KFAC(CurvatureOptimizer):
    """Each layer's curvature is `BB ⊗ AA`: the covariances of its output gradients and inputs."""

    _block = CurvatureBlock
    _ggn_tuning = Tuning(exponent=0.75, damping=0.03)
    _empirical_tuning = Tuning(exponent=0.5, damping=0.001)


class EKFAC(CurvatureOptimizer):
    """KFAC's eigenbasis, with the per-sample gradients' second moments in it as eigenvalues."""

    _block = CorrectedBlock
    _ggn_tuning = Tuning(exponent=0.75, damping=0.01)
    _empirical_tuning = Tuning(exponent=0.5, damping=0.001)


class DiagGGN(CurvatureOptimizer):
    """The diagonal of the generalized Gauss-Newton matrix. It needs `loss`, or an empirical one."""

    _block = DiagonalBlock
    _ggn_tuning = Tuning(exponent=0.75, damping=1e-4)
    _empirical_tuning = Tuning(exponent=0.5, damping=1e-4)
    # A diagonal goes out of date much sooner than a basis does.
    _factor_every = 5
    _factor_decay = 0.6
    _estimates = False
