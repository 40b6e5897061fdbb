"""How a module's tensors become A and B, and its parameters one matrix.

Subclass `Layer`, or `Linear`, to teach the optimizers a module of your own.
"""

from kfacopt.layers.base import Layer
from kfacopt.layers.linear import Linear

__all__ = ["Layer", "Linear"]
