"""A block-diagonal matrix that is known by its eigendecomposition."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kfacopt.devices import full_precision
from kfacopt.estimation.factor import Factor, Identity
from kfacopt.layers.base import Layer
from kfacopt.layers.linear import Linear
from kfacopt.messages import check_count, check_number

FORMAT_VERSION = 1

Vector = TypeVar("Vector", Tensor, Mapping[str, Tensor])


class _Layout(Linear):
    """A layout packs a layer's parameters into one weight matrix, without the layer."""

    def __init__(
        self, shapes: Sequence[Sequence[int] | None], groups: int, rows: int, transposed: bool
    ) -> None:
        weight, bias = (
            None if x is None else nn.Parameter(torch.empty(x, device="meta")) for x in shapes
        )
        super().__init__("", None, weight, bias)
        self._groups, self._rows, self.transposed = groups, rows, transposed

    @property
    def groups(self) -> int:
        return self._groups

    def _stored_rows(self, weight: Tensor) -> int:
        return self._rows


@dataclass(frozen=True)
class DiagonalBlock:
    """A block is `(Q_B ⊗ Q_A) diag(spectrum) (Q_B ⊗ Q_A)ᵀ`, for the parameters of these names.

    It holds tensors and primitives alone.
    """

    names: list[str]
    layout: dict[str, Any]
    bases: list[Tensor | None]
    """Q_B and Q_A as `[G, blocks, width, width]`. None is the identity."""
    spectrum: Tensor
    """`[G, O, I]`, padded as the bases are."""

    @classmethod
    def of(
        cls, layer: Layer, names: list[str], bases: Sequence[Tensor], spectrum: Tensor
    ) -> "DiagonalBlock":
        groups, outputs, inputs = layer.shape
        layout = {
            "shapes": [None if p is None else list(p.shape) for p in (layer.weight, layer.bias)],
            "groups": groups,
            "rows": inputs - (layer.bias is not None) if layer.transposed else outputs,
            "transposed": layer.transposed,
        }
        return cls(names, layout, [q if q.shape[2] > 1 else None for q in bases], spectrum)

    @classmethod
    def diagonal(cls, name: str, entries: Tensor) -> "DiagonalBlock":
        layout = {
            "shapes": [None, list(entries.shape)],
            "groups": 1,
            "rows": 0,
            "transposed": False,
        }
        return cls([name], layout, [None, None], entries.reshape(1, -1, 1))

    def apply(self, function: Callable[[Tensor], Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
        """Return `function` of the block, times `[K, *shape]` for each parameter."""
        layer = _Layout(**self.layout)
        _, outputs, inputs = layer.shape
        scaled = self._rotated(layer.pack(parts), inverse=False) * function(self.spectrum)
        return layer.unpack(self._rotated(scaled, inverse=True)[..., :outputs, :inputs])

    def eigenvalues(self) -> Tensor:
        """Return the eigenvalues, without the zeros that padding has added."""
        values, size = self.spectrum.flatten(), math.prod(_Layout(**self.layout).shape)
        return values if len(values) == size else values.topk(size).values

    def _rotated(self, matrices: Tensor, inverse: bool) -> Tensor:
        for basis, size in zip(self.bases, self.spectrum.shape[1:], strict=True):
            side = Identity(size) if basis is None else Factor(basis.mT if inverse else basis)
            matrices = side.multiply_rows(matrices.mT)  # type: ignore[assignment]
        return matrices


class Operator:
    """This is the matrix G from `curvature.fit`. It can be saved, and loads with `weights_only`.

    A vector is `[P]` or `[P, K]`, in the order of the model's parameters; or a dict by name, of
    tensors in each parameter's shape, or with one more axis of K at the end. A result has its form.
    """

    model: nn.Module | None = None
    """This is the model that G was fitted to. It is not saved."""

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        blocks: Sequence[DiagonalBlock],
        loss: Mapping[str, Any],
    ) -> None:
        self._shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._blocks, self._loss = list(blocks), dict(loss)

    @property
    def names(self) -> list[str]:
        """Return the names of its parameters, in order."""
        return list(self._shapes)

    @property
    def shape(self) -> tuple[int, int]:
        size = sum(shape.numel() for shape in self._shapes.values())
        return size, size

    def __matmul__(self, v: Vector) -> Vector:
        return self._apply(lambda spectrum: spectrum, v)

    def solve(self, v: Vector, damping: float) -> Vector:
        """Return `(G + damping·I)⁻¹ v`."""
        return self.power(v, -1, damping)

    def power(self, v: Vector, exponent: float, damping: float = 0.0) -> Vector:
        """Return `(G + damping·I)^exponent v`."""
        check_number("damping", damping)
        if exponent < 0 and not damping:
            self._check_invertible()

        def raised(spectrum: Tensor) -> Tensor:
            damped = spectrum + damping
            return damped.pow(exponent).where((damped > 0) | (exponent >= 0), 0)  # zero is padding

        return self._apply(raised, v)

    def trace(self) -> Tensor:
        return self._total(torch.sum)

    def logdet(self, damping: float = 0.0) -> Tensor:
        """Return `log det(G + damping·I)`."""
        check_number("damping", damping)
        if not damping:
            self._check_invertible()
        return self._total(lambda values: (values + damping).log().sum())

    def sample(
        self, count: int, damping: float, generator: torch.Generator | None = None
    ) -> Tensor:
        """Return `[count, P]` draws from `N(0, (G + damping·I)⁻¹)`."""
        check_count("count", count)
        like = self._blocks[0].spectrum
        device = like.device if generator is None else generator.device
        noise = torch.randn(
            count, self.shape[0], generator=generator, dtype=like.dtype, device=device
        )
        return self.power(noise.to(like.device).T, -0.5, damping).T

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which holds only tensors and primitives."""
        return {
            "format_version": FORMAT_VERSION,
            "shapes": {name: list(shape) for name, shape in self._shapes.items()},
            "blocks": [dict(vars(block)) for block in self._blocks],
            "loss": self._loss,
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Operator":
        operator = cls.__new__(cls)
        operator.__setstate__(state)
        return operator

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if (version := state.get("format_version")) != FORMAT_VERSION:
            raise ValueError(
                f"The operator's format version is {version!r}, and this kfacopt reads "
                f"{FORMAT_VERSION}. It is no operator's state_dict(), or kfacopt needs an upgrade."
            )
        blocks = [DiagonalBlock(**block) for block in state["blocks"]]
        Operator.__init__(self, state["shapes"], blocks, state["loss"])
        if sorted(name for block in blocks for name in block.names) != sorted(self._shapes):
            raise ValueError("The operator is damaged: its blocks do not cover its parameters.")

    def _apply(self, function: Callable[[Tensor], Tensor], v: Any) -> Any:
        columns, results = self._columns(v), dict[str, Tensor]()
        grad_enabled = torch.is_grad_enabled()
        for block in self._blocks:
            parts = [columns[name].to(block.spectrum) for name in block.names]
            with full_precision([block.spectrum.device]), torch.set_grad_enabled(grad_enabled):
                results.update(zip(block.names, block.apply(function, parts), strict=True))
        if isinstance(v, Mapping):
            return {key: results[key].movedim(0, -1).reshape(x.shape) for key, x in v.items()}
        rows = [
            results[name].reshape(len(results[name]), x.numel()).to(v.device)
            for name, x in self._shapes.items()
        ]
        return torch.cat(rows, dim=1).T.reshape(v.shape)

    def _columns(self, v: object) -> dict[str, Tensor]:
        """Return the vector as `[K, *shape]` tensors by name. Raise if it has another form."""
        shapes, (size, _) = self._shapes, self.shape
        if isinstance(v, Tensor) and v.dim() in (1, 2) and len(v) == size:
            sizes = [shape.numel() for shape in shapes.values()]
            parts = zip(shapes, (v[None] if v.dim() == 1 else v.T).split(sizes, 1), strict=True)
            return {key: x.reshape(len(x), *shapes[key]) for key, x in parts}
        if not isinstance(v, Mapping):
            given = f"shape {list(v.shape)}" if isinstance(v, Tensor) else f"a {type(v).__name__}"
            raise ValueError(f"v must be [{size}], [{size}, K] or a dict by name, not {given}.")
        if wrong := v.keys() ^ shapes.keys():
            raise ValueError(
                f"v must have just the operator's names, and differs in {min(wrong)!r}."
            )
        last = next(x.shape[len(shapes[key]) :][:1] for key, x in v.items())
        for key, x in v.items():
            if x.shape != shapes[key] + last:
                raise ValueError(
                    f"v[{key!r}] has shape {list(x.shape)}, not {[*shapes[key], *last]}."
                )
        return {key: x.movedim(-1, 0) if last else x[None] for key, x in v.items()}

    def _total(self, of_eigenvalues: Callable[[Tensor], Tensor]) -> Tensor:
        terms = [of_eigenvalues(block.eigenvalues()) for block in self._blocks]
        return torch.stack([term.to(terms[0]) for term in terms]).sum()

    def _check_invertible(self) -> None:
        for block in self._blocks:
            values = block.eigenvalues()
            if values.min() <= 16 * torch.finfo(values.dtype).eps * values.max():
                raise ValueError(f"The block of {block.names[0]!r} is singular. Pass damping > 0.")


torch.serialization.add_safe_globals([Operator])
