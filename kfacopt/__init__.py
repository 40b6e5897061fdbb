"""Second-order optimizers for PyTorch that drop into an ordinary training loop."""

from kfacopt.optim.family import EKFAC, KFAC, DiagGGN

__all__ = ["EKFAC", "KFAC", "DiagGGN"]
