"""The sums that a matrix's curvature is estimated from, for every caller that needs AA and BB."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import repeat
from types import MappingProxyType

import torch
from torch import Tensor

from kfacopt.contractions import Pair, join, squared_gradient_sum
from kfacopt.devices import traits, zeros
from kfacopt.distributed.ranks import Ranks
from kfacopt.estimation.factor import Factor, Kronecker, Structures, divide, of_group, trace
from kfacopt.layers.call import Call, Chunk
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.rows import Patches, Rows, dense, scaled, widened

_Sums = tuple[Factor, Factor, Tensor]  # BB, AA and the count of rows
_Entry = tuple[Rows, Tensor | None, float]
"""Rows of A, which of them count, and how many rows each stands for."""


class Estimator:
    """An estimator keeps plain sums over passes, micro-batches and ranks, at true scale.

    AA is the mean of `a aᵀ` over rows, and BB the sum of `b bᵀ` (Martens and Grosse, 2015). A row
    is one position of one sample, or with `reduce` one sample, with A averaged and B summed over
    its positions (Eschenhagen et al., 2023). Embeddings are never reduced, so AA stays diagonal.

    Args:
        sides: The factors to sum. May be empty.
        basis: If given, `Σₙ (Q_Bᵀ g[n] Q_A)²` is summed too (George et al., 2018).
    """

    def __init__(
        self,
        matrix: WeightMatrix,
        sides: Structures,
        reduce: bool = False,
        basis: Kronecker | None = None,
    ) -> None:
        self._matrix, self._reduce, self._basis = matrix, reduce, basis
        self.sides, self._like, groups = sides, matrix.layer.parameters[0], matrix.layer.groups
        self.layer = matrix.layer
        self._counts = (groups,) if matrix.layer.is_stack else ()
        self._sums: dict[bool, _Sums] = {}
        """Layers that use the matrix transposed have sums of their own, made when first needed."""
        self.squares = basis and zeros(self._like, groups, basis.left.size, basis.right.size)
        self.rows = zeros(self._like, *self._counts)
        """The number of rows really summed, where some stand for others. A stack has G counts."""

    @property
    def symmetric(self) -> list[Tensor]:
        return [x.data for _, (bb, aa, _) in sorted(self._sums.items()) for x in (bb, aa)]

    @property
    def sums(self) -> list[Tensor]:
        counts = (rows for _, (_, _, rows) in sorted(self._sums.items()))
        squares = [] if self.squares is None else [self.squares]
        return [*self.symmetric, self.rows, *counts, *squares]

    def allocate(self) -> None:
        """Make every sum that another rank may have."""
        for layer in self._matrix.layers if self.sides else ():
            self._sums_for(self._matrix.flips(layer))

    def add_inputs(self, chunks: Sequence[Chunk]) -> None:
        """Add what the layer saw, once for each forward. Padding is left out."""
        group = chunks[0].call.group
        for (_, aa, rows), part in self._by_orientation(chunks):
            entries = [(c.a(), counted_rows(c), c.weight) for c in part]
            if self._reduces(part):
                entries = [_mean_over_positions(entries, aa.size)]
            for a, counted, weight in entries:
                aa.part(group).add_rows(a if counted is None else scaled(a, counted), weight)
                count = a.shape[0] * a.shape[2] if counted is None else counted.sum()
                of_group(rows, group).add_(weight * count)
                of_group(self.rows, group).add_(count)

    def add_output_grads(self, chunks: Sequence[Chunk]) -> None:
        """Add what one curvature pass brought back."""
        group = chunks[0].call.group
        for (bb, _, _), part in self._by_orientation(chunks):
            rows = [chunk.b() for chunk in part]
            for b in [join(rows).sum(2, keepdim=True)] if self._reduces(part) else rows:
                bb.part(group).add_rows(b)
        if self._basis is not None and self.squares is not None:
            left, right = (side.part(group) for side in self._basis)
            pairs = oriented_pairs(self._matrix, chunks)
            rotated = [(left.multiply_rows(b), right.multiply_rows(a)) for b, a in pairs]
            of_group(self.squares, group).add_(squared_gradient_sum(rotated))

    def factors(self, scale: float = 1.0) -> Sequence[Tensor]:
        """Return BB times `scale`, and AA."""
        if not self._sums:
            self.allocate()
        products = [
            (bb.data * scale, aa.data / rows.clamp_min(1).view(-1, 1, 1, 1))[:: -1 if flips else 1]
            for flips, (bb, aa, rows) in sorted(self._sums.items())
        ]
        return _merged_product(*products) if len(products) > 1 else next(iter(products), ())

    def _sums_for(self, flipped: bool) -> _Sums:
        if flipped not in self._sums:
            shapes = (side.shape(self._matrix.layer.groups) for side in self.sides.values())
            both = [Factor.of(zeros(self._like, *shape)) for shape in shapes]
            bb, aa = both[::-1] if flipped else both
            self._sums[flipped] = bb, aa, zeros(self._like, *self._counts)
        return self._sums[flipped]

    def _by_orientation(self, chunks: Sequence[Chunk]) -> Iterator[tuple[_Sums, list[Chunk]]]:
        for flipped in (False, True) if self.sides else ():
            if part := [c for c in chunks if self._matrix.flips(c.call.layer) == flipped]:
                yield self._sums_for(flipped), part

    def _reduces(self, chunks: Sequence[Chunk]) -> bool:
        return self._reduce and not any(isinstance(c.call.layer, Embedding) for c in chunks)


def sum_over_ranks(
    estimators: Collection[Estimator],
    ranks: Ranks,
    others: Sequence[Tensor] = (),
    owners: Mapping[Estimator, int | None] = MappingProxyType({}),
) -> None:
    """Sum the estimators and other tensors over the ranks. An owned one goes to its owner alone."""
    if ranks.size > 1:
        for estimator in estimators:
            estimator.allocate()
        sums = [(owners.get(estimator), x) for estimator in estimators for x in estimator.sums]
        symmetric = {x for estimator in estimators for x in estimator.symmetric}
        ranks.sum_to_owners([*zip(repeat(None), others), *sums], symmetric)


def oriented_pairs(matrix: WeightMatrix, chunks: Sequence[Chunk]) -> list[Pair]:
    """Return each call's B and A, swapped where the call uses the matrix transposed."""
    return [(c.a(), c.b()) if matrix.flips(c.call.layer) else (c.b(), c.a()) for c in chunks]


def _merged_product(*products: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the Kronecker product that has the same two partial traces as the sum of these."""
    left = torch.stack([b * trace(a).view(-1, 1, 1, 1) for b, a in products]).sum(0)
    right = torch.stack([a * trace(b).view(-1, 1, 1, 1) for b, a in products]).sum(0)
    return left, divide(right, trace(right))


def _mean_over_positions(entries: Sequence[_Entry], size: int) -> _Entry:
    rows = join([dense(widened(a, size)) for a, _, _ in entries])
    masks = [rows.new_ones(len(rows), 1, a.shape[2]) if x is None else x for a, x, _ in entries]
    counted = join(masks)
    total = counted.sum(2, keepdim=True)
    return (counted / total.clamp_min(1)).unsqueeze(2) @ rows, total.clamp_max(1), 1.0


def ignored_positions(last: Call, output_shape: Sequence[int]) -> Tensor | None:
    """Return the positions, `[N, T]`, that an unknown loss ignores, from the model's last call.

    Its zero gradients show that only if its rows are the output's positions. Those of a sample
    without positions may be a hinge's, and those of a whole batch a zero weight's.
    """
    rows, entries = last.samples * last.positions, math.prod(output_shape)
    if last.positions == 1 or all(rows * width != entries for width in (1, *output_shape[1:])):
        return None
    unreached = _unreached(last)
    return unreached & ~unreached.all()


def _unreached(call: Call) -> Tensor:
    """Return a mask, `[N, T]`, of the rows that got no gradient."""
    rows = call.backprops
    if isinstance(rows, Patches):
        return ~rows.source.flatten(1).any(1, keepdim=True).expand(-1, call.positions)
    return ~dense(rows).any(dim=(1, 3))


def padding_of(call: Call, *ignored: Tensor | None) -> Tensor | None:
    """Return `Call.padding`, `[N, T]`: the rows that one of the masks marks and no gradient hit."""
    marked = None
    for mask in ignored:
        if mask is not None and call.group is not None:  # any routed row may be any position
            mask = mask.any().expand(call.samples, 1)
        if mask is None or not (call.samples and mask.numel()) or mask.numel() % call.samples:
            continue
        if not (traits(mask.device).is_asynchronous or mask.any()):
            continue
        if call.layer.sample_axis and mask.shape == (call.positions, call.samples):
            mask = mask.T
        mask = mask.to(call.grad.device).reshape(call.samples, -1)
        mask = mask if mask.shape[1] == call.positions else mask.all(1, keepdim=True)
        marked = mask if marked is None else marked | mask
    return None if marked is None else marked & _unreached(call)


def counted_rows(chunk: Chunk) -> Tensor | None:
    """Return `[n, 1, t]`, zero for padding and otherwise one, or None if there is no padding."""
    if (padding := chunk.call.padding) is None:
        return None
    return 1 - dense(chunk.select(padding[:, None, :, None])).squeeze(3)
