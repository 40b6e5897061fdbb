"""One parameter's per-sample gradients, kept as the factors that they are products of."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from kfacopt import contractions
from kfacopt.contractions import Pair
from kfacopt.layers.rows import LazyRows, OneHot, Patches, of_samples, scaled, take

_PART_ELEMENTS = 2**19
"""About the most numbers to work on at once. More would fall out of a CPU's cache."""
_ACCELERATOR_PART_ELEMENTS = 2**26


@dataclass(frozen=True, eq=False)
class Factored:
    """Sample n's gradient is the sum of `left[n]ᵀ right[n]` over the pairs, a matrix `[G, R, C]`.

    Flattened, that matrix is the flattened parameter. Every method works through a few samples at
    a time, and returns tensors of `dtype`.
    """

    pairs: Sequence[tuple[LazyRows, LazyRows]]
    dtype: torch.dtype
    is_explicit: bool = False

    @classmethod
    def explicit(cls, gradients: Tensor) -> "Factored":
        """Wrap gradients that are already formed, `[N, ...]`."""
        rows = gradients.unsqueeze(-1).flatten(1)[:, None, None]
        return cls([(rows.new_ones(len(rows), 1, 1, 1), rows)], gradients.dtype, is_explicit=True)

    @classmethod
    def sum(cls, terms: Sequence["Factored"]) -> "Factored":
        """Return the gradients of a parameter with several uses."""
        if len(terms) == 1:
            return terms[0]
        if len({term.shape for term in terms}) == 1:
            return cls([pair for term in terms for pair in term.pairs], terms[0].dtype)
        first, *others = (term.rows() for term in terms)
        return cls.explicit(sum(others, first))

    @property
    def samples(self) -> int:
        return self.pairs[0][0].shape[0]

    @property
    def device(self) -> torch.device:
        return _device(self.pairs[0][0])

    @property
    def shape(self) -> tuple[int, int, int]:
        left, right = self.pairs[0]
        return left.shape[1], left.shape[3], right.shape[3]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _positions(self) -> int:
        return sum(left.shape[2] for left, _ in self.pairs)

    @cached_property
    def _factor_size(self) -> int:
        """Return how many numbers one sample's factors hold, once they are dense."""
        return sum(_sample_numel(rows) for pair in self.pairs for rows in pair)

    @cached_property
    def _gram_cost(self) -> int:
        """Return the multiply-adds that one sample's norm takes by Gram matrices."""
        entries = self.shape[0] * self._positions**2
        return self._positions * self._factor_size + 2 * contractions.ENTRY_COST * entries

    @cached_property
    def _prefers_gram(self) -> bool:
        looks_up = any(isinstance(rows, OneHot) for rows in self.pairs[0])
        forming = self.size * ((0 if looks_up else self._positions) + contractions.ENTRY_COST)
        return self._positions == 1 or self._gram_cost < forming

    def of_samples(self, index: Tensor) -> "Factored":
        pairs = [(of_samples(left, index), of_samples(right, index)) for left, right in self.pairs]
        return replace(self, pairs=pairs)

    def compact(self) -> "Factored":
        """Return the same gradients, formed if that saves time and takes no more memory.

        It is for a caller that wants both norms and a sum. Forming then replaces the sum's product.
        """
        stored = sum(_sample_numel(rows, stored=True) for pair in self.pairs for rows in pair)
        is_quicker = 2 * contractions.ENTRY_COST * self.size < self._gram_cost
        worthwhile = self._positions > 1 and is_quicker and self.size <= stored
        return Factored.explicit(self.rows()) if worthwhile else self

    def parts(self, extra: int = 0, least: int = 1) -> Iterator[tuple[slice, list[Pair]]]:
        """Yield dense factors of a few samples, leaving room for `extra` numbers for each."""
        on_cpu = self.device.type == "cpu"
        budget = _PART_ELEMENTS if on_cpu else _ACCELERATOR_PART_ELEMENTS
        # A part that adds to a whole matrix should be no smaller than that matrix.
        length = max(least, max(budget, self.size) // max(1, self._factor_size + extra))
        for start in range(0, max(1, self.samples), length):
            part = slice(start, start + length)
            dense = partial(take, samples=part, positions=None, dtype=self.dtype)
            yield part, [(dense(x), dense(y)) for x, y in self.pairs]

    def row_parts(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield a few samples' gradients at a time, `[n, P]`."""
        for part, pairs in self.parts(self.size):
            yield part, contractions.sample_gradients(pairs).flatten(1)

    def rows(self) -> Tensor:
        """Return all the gradients, `[N, P]`."""
        out = torch.empty(self.samples, self.size, dtype=self.dtype, device=self.device)
        for part, pairs in self.parts():
            contractions.sample_gradients(pairs, out[part].unflatten(1, self.shape))
        return out

    def squared_norms(self) -> Tensor:
        """Return `‖g[n]‖²`, `[N]`."""
        if not self._prefers_gram:
            return torch.cat([rows.norm(dim=1).square() for _, rows in self.row_parts()])
        parts = self.parts(2 * self.shape[0] * self._positions**2)
        return torch.cat([contractions.inner_products(p, p) for _, p in parts]).clamp_min_(0)

    def squared_norm_bounds(self) -> Tensor:
        """Return `squared_norms`, plus the most that rounding is likely to hide or add later.

        Where positions cancel, the error of a sum follows its terms' sizes, not its own. A sum of
        k terms is allowed `√k` roundings of their total.
        """
        squared, (_, rows, columns) = self.squared_norms(), self.shape
        if self.is_explicit:
            return squared
        lengths = [
            (_norm_bounds(x, self.dtype), _norm_bounds(y, self.dtype)) for x, y in self.pairs
        ]
        # A factor's square may have underflowed, though its product with the other does not.
        floor = torch.finfo(self.dtype).tiny * self._factor_size
        squared = squared + sum(floor * x**2 + floor * y**2 for x, y in lengths) * len(lengths)
        if self._positions == 1:  # nothing can cancel
            return squared
        terms = sum(x * y for x, y in lengths)
        eps = torch.finfo(self.dtype).eps
        if self._prefers_gram:
            return squared + eps * (rows**0.5 + columns**0.5) * terms**2
        return (squared.sqrt() + 2 * eps * self._positions**0.5 * terms).square()

    def squared_sum(self, into: Tensor | None = None) -> Tensor:
        """Return `Σₙ g[n]²`, `[P]`, added to `into` if that is given."""
        for _, pairs in self.parts(0 if self._prefers_gram else self.size):
            square = contractions.squared_gradient_sum(pairs).flatten()
            into = square if into is None else into.add_(square)
        assert into is not None
        return into

    def products(self, vectors: Tensor) -> Tensor:
        """Return the inner product of each of `[Q, P]` vectors with each gradient, `[Q, N]`."""
        count, (groups, rows, columns) = len(vectors), self.shape
        looks_up = all(any(isinstance(x, OneHot) for x in pair) for pair in self.pairs)
        if looks_up:
            factored = count * self._factor_size * contractions.ENTRY_COST
        else:
            held = groups * min(rows, columns) * contractions.ENTRY_COST
            factored = count * self._positions * (self.size + held)
        formed = self.size * (self._positions + count + contractions.ENTRY_COST)
        if self.is_explicit or factored >= formed:
            # Each product reads all the vectors, so it takes as many gradients as vectors.
            parts = self.parts(self.size, least=count)
            products = [vectors @ contractions.sample_gradients(p).flatten(1).T for _, p in parts]
            return torch.cat(products, 1)
        matrices = vectors.view(count, *self.shape)
        extra = count * self._positions * groups * min(rows, columns)
        terms = ([contractions.bilinear(matrices, *x) for x in p] for _, p in self.parts(extra, 64))
        return torch.cat([sum(others, first) for first, *others in terms], dim=1)

    def weighted_sum(self, weights: Tensor, into: Tensor | None = None) -> Tensor:
        """Return `Σₙ weights[n] g[n]`, `[P]`, added to `into` if that is given."""
        fresh = into is None
        total = (
            torch.empty(self.size, dtype=self.dtype, device=self.device) if into is None else into
        )
        weights = weights.to(total).view(-1, 1, 1)
        for part, pairs in self.parts():
            for left, right in pairs:
                if _sample_numel(left) <= _sample_numel(right):
                    left = scaled(left, weights[part])
                else:
                    right = scaled(right, weights[part])
                contractions.add_gradient(total.view(self.shape), left, right, overwrite=fresh)
                fresh = False
        return total


def _device(rows: LazyRows) -> torch.device:
    if isinstance(rows, Tensor):
        return rows.device
    return (rows.ids if isinstance(rows, OneHot) else rows.source).device


def _sample_numel(rows: LazyRows, stored: bool = False) -> int:
    """Return how many numbers one sample's rows take when dense, or as they are stored."""
    if isinstance(rows, OneHot):
        return rows.shape[2]
    return math.prod((rows.source if stored and isinstance(rows, Patches) else rows).shape[1:])


def _norm_bounds(rows: LazyRows, dtype: torch.dtype) -> Tensor:
    """Return an upper bound on the Frobenius norm of each sample's rows, `[N]`."""
    if isinstance(rows, Patches):
        return _norm_bounds(rows.source, dtype) * math.sqrt(math.prod(rows.kernel))
    values = (rows.values if isinstance(rows, OneHot) else rows).to(dtype)
    return torch.linalg.vector_norm(values, dim=tuple(range(1, values.dim())))
