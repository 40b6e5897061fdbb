"""Defines `Layer`, the base class of every layer type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from kfacopt.containers import tensors_in
from kfacopt.layers.rows import LazyRows

CallPart = tuple[Sequence[Tensor], Tensor, int | None]
"""A call's captured tensors, its output gradient, and its one group, or None for all groups."""

Attach = Callable[["Layer", Sequence[Tensor], Tensor], Tensor]
"""A function of one use of a layer, its inputs and its output that returns the tapped output."""


class Layer(ABC):
    """A layer is a module whose gradient for sample n is `B[n]ᵀ A[n]`, a matrix `[G, O, I]`.

    A, `[N, G, T, I]`, is what the weight multiplied, and B, `[N, G, T, O]`, the gradient at the
    product. The T positions share the weight and the G groups do not. The bias is the matrix's
    last column; its column of ones is appended to A by the caller. `weight` or `bias` is None
    where the module lacks it or it is not being trained.
    """

    transposed = False
    """Whether the weight is stored as `[G, I, O]`."""

    sliding: ClassVar[bool] = False
    """Whether positions are pixels, which are many and alike, so that a subset will do."""

    is_stack: ClassVar[bool] = False
    """Whether the groups are separate layers that meet different rows, as experts are."""

    by_operator = False
    """Whether it is tapped at a torch function, rather than at its module's input and output."""

    is_found = False
    """Whether that function is looked for in every module that holds the weight."""

    is_bare = False
    """Whether the weight is a plain `nn.Parameter`, taken for a matrix only by its shape."""

    held: Sequence[Tensor] = ()
    """What `capture` returned for this use, where autograd cannot be asked to save it."""

    in_derivative = is_adjoint = False
    """Whether this use is in a derivative's graph, and whether it maps outputs to inputs."""

    call_id: object = None
    """An object that all outputs of one call share, if this use covers a whole module."""

    def __init__(
        self, name: str, module: Any, weight: nn.Parameter | None, bias: nn.Parameter | None
    ) -> None:
        self.name, self.module, self.weight, self.bias = name, module, weight, bias
        self.sample_axis = 0

    @classmethod
    def of(cls, name: str, module: Any) -> list["Layer"]:
        """Return a layer for each of the module's matrices. Most modules have one."""
        if not hasattr(module, "weight"):
            raise TypeError(f"{name!r} has no .weight. Override {cls.__name__}.of to name it.")
        return [cls(name, module, module.weight, getattr(module, "bias", None))]

    @classmethod
    def objection(cls, module: Any) -> str | None:
        """Return why `BᵀA` is not this module's gradient, or None if it is."""
        return None

    @property
    def groups(self) -> int:
        """The number of groups, G."""
        return 1

    @property
    def units(self) -> int:
        """The number of parts that are normalized separately: G, but 1 for a norm's channels."""
        return self.groups

    @property
    def separate_layers(self) -> int:
        """How many groups receive different rows: G for a stack of experts, and otherwise 1."""
        return self.groups if self.is_stack else 1

    def capture(self, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        """Return what `activations` will need from a call with input x and output y.

        Where autograd keeps a copy of x, the model is free to overwrite x. So this must copy in
        the same cases, which for most layers is under autocast.
        """
        return (x.to(y.dtype),)

    def tap_output(self, inputs: Any, output: Any, attach: Attach) -> Any:
        """Return the module's output, with `attach(layer, [x], y)` in place of the product y."""
        x = next(tensors_in(inputs))
        is_dense = x.layout == torch.strided and not x.is_nested
        return attach(self, [x], output) if is_dense and isinstance(output, Tensor) else output

    def to_save(self, inputs: Sequence[Tensor], y: Tensor) -> tuple[Tensor, ...]:
        """Return what autograd is to save for the tap."""
        if self.is_adjoint:
            return (inputs[0].detach(),)
        return () if self.weight is None or self.held else self.capture(inputs[0].detach(), y)

    def parts(self, captured: Sequence[Tensor], grad: Tensor) -> Iterator[CallPart]:
        """Yield one use as the calls that `activations` and `backprops` are to read."""
        if self.is_adjoint:
            captured, grad = self.capture(grad, captured[0]), captured[0]
        yield captured, grad, None

    @abstractmethod
    def activations(self, x: Tensor, /) -> LazyRows:
        """Return A without the bias's column, from what `capture` returned."""

    @abstractmethod
    def backprops(self, grad: Tensor, /) -> LazyRows:
        """Return B, from the gradient at the module's output."""

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [p for p in (self.weight, self.bias) if p is not None]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The matrix's shape, `(G, O, I)`."""
        first = self.parameters[0]
        if self.weight is None:
            return self.groups, first.numel() // self.groups, 1
        rows = self._stored_rows(first)
        columns = first.numel() // (self.groups * rows)
        outputs, inputs = (columns, rows) if self.transposed else (rows, columns)
        return self.groups, outputs, inputs + (self.bias is not None)

    def _stored_rows(self, weight: Tensor) -> int:
        return weight.shape[0] // self.groups

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join one tensor `[..., *shape]` for each parameter into the matrix `[..., G, O, I]`."""
        leading = *tensors[0].shape[: tensors[0].dim() - self.parameters[0].dim()], self.groups
        columns = []
        if self.weight is not None:
            stored = tensors[0].reshape(*leading, self._stored_rows(self.weight), -1)
            columns.append(stored.mT if self.transposed else stored)
        if self.bias is not None:
            columns.append(tensors[-1].reshape(*leading, -1, 1))
        return torch.cat(columns, dim=-1) if len(columns) > 1 else columns[0]

    def unpack(self, matrix: Tensor) -> list[Tensor]:
        """Split the matrix into one tensor for each parameter. This is the inverse of `pack`."""
        tensors, leading = [], matrix.shape[:-3]
        if self.weight is not None:
            columns = matrix if self.bias is None else matrix[..., :-1]
            stored = columns.mT if self.transposed else columns
            tensors.append(stored.reshape(leading + self.weight.shape))
        if self.bias is not None:
            tensors.append(matrix[..., -1].reshape(leading + self.bias.shape))
        return tensors


def forward_with(module: nn.Module, x: Tensor, **attributes: Any) -> Tensor:
    """Run the class's `forward` with these attributes replaced. No hook runs; nothing changes."""
    stand_in = object.__new__(type(module))  # `copy.copy` fails on a module that FSDP2 has wrapped
    vars(stand_in).update(vars(module), **attributes)
    return type(module).forward(stand_in, x)
