"""What learning rate and batch size a model can take, and whether K-FAC fits it."""

from kfacopt.diagnostics.diagnosis import diagnose
from kfacopt.diagnostics.report import Report

__all__ = ["Report", "diagnose"]
