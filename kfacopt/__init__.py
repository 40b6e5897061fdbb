"""Second-order optimizers for PyTorch that drop into an ordinary training loop."""

from kfacopt.optim.family import EKFAC, KFAC, DiagGGN
from kfacopt.optim.migrate import load_old_pickle

__all__ = ["EKFAC", "KFAC", "DiagGGN", "load_old_pickle"]
