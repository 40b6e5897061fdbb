"""What a rule may ask of the mode that it runs in."""

from typing import Protocol

from torch import Tensor

from kfacopt.layers.base import Layer


class Products(Protocol):
    def may_rewrite(self, *weights: Tensor | None) -> bool:
        """Whether a function of these weights should be run as simpler ones, to show them."""

    def product(self, x: Tensor, y: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """What to use in place of `y = x matrixᵀ + bias`, which is y itself for any other matrix.

        x is `[..., I]` and y `[..., O]`. A matrix of `[S, O, I]` goes with a first axis of S.
        """


class Taps(Products, Protocol):
    def is_weight(self, tensor: Tensor) -> bool:
        """Whether it is a matrix or a stack that is looked for, or is made of one."""

    def routed_product(self, x: Tensor, y: Tensor, stack: Tensor, experts: Tensor) -> Tensor:
        """`product`, where row r of x, `[R, I]`, met matrix `experts[r]` of the stack, if any."""

    def note_gathered(self, result: Tensor, stack: Tensor, experts: Tensor) -> None:
        """The result is `stack[experts]`, and may yet be multiplied."""

    def later_product(self, x: Tensor, y: Tensor, matrix: Tensor) -> Tensor:
        """`product`, for an x that is yet to be filled in."""

    def layer_of(self, weight: Tensor, kind: type[Layer]) -> Layer | None:
        """A copy to describe this one use with, if the weight is all of such a layer's."""

    def tap(self, use: Layer, x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
        """What to use in place of y, for a layer from `layer_of`."""
