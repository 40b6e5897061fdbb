"""The three optimizers. They take the same arguments."""

from kfacopt.optim.base import CurvatureOptimizer


class KFAC(CurvatureOptimizer):
    """Each layer's curvature is `BB ⊗ AA`: the covariances of its output gradients and inputs.

    That is K-FAC (Martens and Grosse, 2015).
    """

    _family = "KFAC"


class EKFAC(CurvatureOptimizer):
    """KFAC's eigenbasis, with the per-sample gradients' second moments in it as eigenvalues.

    That is EKFAC (George et al., 2018).
    """

    _family = "EKFAC"


class DiagGGN(CurvatureOptimizer):
    """The diagonal of the generalized Gauss-Newton matrix. It needs `loss`, or an empirical one."""

    _family = "DiagGGN"
