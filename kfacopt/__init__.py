"""Second-order optimizers for PyTorch that drop into an ordinary training loop."""

from kfacopt.least_squares.optimizer import GaussNewton
from kfacopt.optim.family import EKFAC, KFAC, DiagGGN
from kfacopt.optim.migrate import load_old_pickle

__all__ = ["EKFAC", "KFAC", "DiagGGN", "GaussNewton", "load_old_pickle"]
