"""Contracts B with A, both `[N, G, T, ·]`, in the same way for every layer type.

A list of pairs (B, A) holds the calls that share one weight, on the same samples. Sample n's
gradient is the sum of `B[n]ᵀ A[n]` over the list.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kfacopt.devices import traits
from kfacopt.layers.call import CHUNK_ELEMENTS
from kfacopt.layers.rows import OneHot, Rows, dense

Pair = tuple[Rows, Rows]

# Writing, squaring and adding an entry of a per-sample gradient takes about as long as this many
# multiply-adds inside a matrix product.
ENTRY_COST = 16


def sample_gradients(pairs: Sequence[Pair], out: Tensor | None = None) -> Tensor:
    """Return every sample's gradient, `[N, G, O, I]`."""
    # Short calls are joined, as adding up their matrices would take longer than making them.
    if _are_dense(pairs) and all(b.shape[2] < ENTRY_COST and b.shape[3] > 1 for b, _ in pairs):
        return _product(*_joined(pairs), out)
    (b, a), *others = pairs
    total = _product(b, a, out)
    for b, a in others:
        total += _product(b, a)
    return total


def add_gradient(total: Tensor, b: Rows, a: Rows, overwrite: bool = False) -> None:
    """Add `Σₙ g[n]` of one pair to `total`, `[G, O, I]`, or overwrite `total` with it."""
    if isinstance(b, OneHot):
        rows = (dense(a) * b.values.unsqueeze(-1)).flatten(0, 2)
        (total.zero_() if overwrite else total)[0].index_add_(0, b.ids.flatten(), rows)
    else:
        total.baddbmm_(by_group(b).mT, by_group(dense(a)), beta=0 if overwrite else 1)


def inner_products(first: Sequence[Pair], second: Sequence[Pair]) -> Tensor:
    """Return `⟨g[n], h[n]⟩ = Σₜₛ (bₜ · b'ₛ)(aₜ · a'ₛ)`, `[N]`, without forming either gradient.

    For norms it is the rule of Goodfellow (2015), taken over positions as in Li et al. (2022).
    """
    term, *terms = (
        (_between_positions(b, other_b) * _between_positions(a, other_a)).sum((1, 2, 3))
        for b, a in first
        for other_b, other_a in second
    )
    return sum(terms, term)


def squared_gradient_sum(pairs: Sequence[Pair]) -> Tensor:
    """Return `Σₙ g[n]²`, `[G, O, I]`, by the cheapest method, never forming all N gradients."""
    if all(isinstance(a, OneHot) for _, a in pairs):
        return _by_merging_ids(pairs)
    positions = sum(a.shape[2] for _, a in pairs)
    if _are_dense(pairs) and positions * (positions + 1) // 2 <= positions + ENTRY_COST:
        return _by_gram(*_joined(pairs))
    samples, groups, _, outputs = pairs[0][0].shape
    device = next(x.device for x in pairs[0] if isinstance(x, Tensor))
    # On a CPU, each larger piece is mapped afresh, and its page faults would take most of the time.
    most = min(CHUNK_ELEMENTS, 4 * traits(device).chunk_elements)
    length = max(1, most // (groups * outputs * pairs[0][1].shape[3]))
    parts = (slice(start, start + length) for start in range(0, samples, length))
    squares = (sample_gradients([(b[n], a[n]) for b, a in pairs]).square_().sum(0) for n in parts)
    total = next(squares)
    for square in squares:
        total += square
    return total


def bilinear(matrices: Tensor, b: Rows, a: Rows) -> Tensor:
    """Return `Σₜ bₜᵀ M aₜ`, `[Q, N]`, for each M of `[Q, G, O, I]`, without forming a gradient."""
    if isinstance(b, OneHot):
        rows = matrices[:, 0, b.ids[:, 0]]
        return (rows * (dense(a) * b.values.unsqueeze(-1))[:, 0]).sum((2, 3))
    if isinstance(a, OneHot):
        return bilinear(matrices.mT, a, b)
    # The longer side goes first, so that the intermediate result is smaller.
    if b.shape[3] > a.shape[3]:
        by_row = ((by_group(b) @ matrices) * by_group(a)).sum((1, 3))
    else:
        by_row = (matrices @ by_group(a).mT).mul_(by_group(b).mT).sum((1, 2))
    return by_row.unflatten(1, (len(b), -1)).sum(2)


def join(rows: Sequence[Tensor]) -> Tensor:
    """Concatenate the rows of several calls along the positions."""
    return rows[0] if len(rows) == 1 else torch.cat(list(rows), dim=2)


def by_group(rows: Tensor) -> Tensor:
    """Reshape `[N, G, T, F]` to `[G, N·T, F]`."""
    return rows.transpose(0, 1).flatten(1, 2)


def _are_dense(pairs: Sequence[Pair]) -> bool:
    return all(isinstance(rows, Tensor) for pair in pairs for rows in pair)


def _joined(pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
    return join([dense(b) for b, _ in pairs]), join([dense(a) for _, a in pairs])


def _product(b: Rows, a: Rows, out: Tensor | None = None) -> Tensor:
    if isinstance(a, OneHot):
        return _product(a, dense(b), None if out is None else out.mT).mT
    if isinstance(b, OneHot):
        gradients = a.new_zeros(*a.shape[:2], b.size, a.shape[3]) if out is None else out.zero_()
        return gradients.scatter_add_(
            2, b.ids.unsqueeze(-1).expand_as(a), a * b.values.unsqueeze(-1)
        )
    # A norm's many tiny products, and outer products, are slow as matrix products.
    if b.shape[2] == 1:
        return torch.mul(b.mT, a, out=out)
    if b.shape[3] == 1:
        return torch.sum(b * a, 2, keepdim=True, out=out)
    return torch.matmul(b.mT, a, out=out)


def _between_positions(x: Rows, y: Rows) -> Tensor:
    """Return `xₜ · yₛ` for all pairs of positions, `[N, G, T, S]`."""
    if isinstance(y, OneHot):
        ids, values = y.ids.unsqueeze(2), y.values.unsqueeze(2)
        if isinstance(x, OneHot):
            return (x.ids.unsqueeze(3) == ids) * x.values.unsqueeze(3) * values
        return x.gather(3, ids.expand(-1, -1, x.shape[2], -1)) * values
    if isinstance(x, OneHot):
        return _between_positions(y, x).mT
    if x is y and x.shape[2] == 1:
        return torch.linalg.vector_norm(x, dim=3, keepdim=True).square_()
    return x @ y.mT


def _by_gram(b: Tensor, a: Tensor) -> Tensor:
    """Sum `g² = Σₜₛ (bₜ ⊙ bₛ)(aₜ ⊙ aₛ)ᵀ`, with one product for each distance between t and s."""
    total = by_group(b.square()).mT @ by_group(a.square())
    for shift in range(1, b.shape[2]):
        left, right = (by_group(x[:, :, shift:] * x[:, :, :-shift]) for x in (b, a))
        total.baddbmm_(left.mT, right, alpha=2)
    return total.clamp_min_(0)


def _by_merging_ids(pairs: Sequence[Pair]) -> Tensor:
    """Return `Σₙ g[n]²` for one-hot inputs: add each sample's rows of equal id, then square."""
    one_hots = [a for _, a in pairs if isinstance(a, OneHot)]
    size = one_hots[0].size
    ids = join([a.ids for a in one_hots]).squeeze(1)
    b = join([dense(b) for b, _ in pairs]) * join([a.values for a in one_hots]).unsqueeze(-1)
    b = b.flatten(0, 2)
    keys = ids + size * torch.arange(len(ids), device=ids.device).unsqueeze(1)
    # Equal keys are added at their first sorted index, as `unique` would wait for the device.
    ordered = keys.flatten().sort().values
    merged = torch.zeros_like(b).index_add_(0, torch.searchsorted(ordered, keys.flatten()), b)
    return b.new_zeros(size, b.shape[1]).index_add_(0, ordered % size, merged.square_()).T[None]
