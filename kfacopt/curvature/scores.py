"""Influence functions (Koh and Liang, 2017), with EKFAC as in Grosse et al. (2023)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.curvature.data import in_order, split
from kfacopt.curvature.gradients import GradientReader
from kfacopt.curvature.operator import Operator
from kfacopt.devices import full_precision, in_float64
from kfacopt.layers.discovery import LayerTypes
from kfacopt.messages import check_count, check_number
from kfacopt.stats.statistic import MAX_BYTES, entry_bytes

Measure = Callable[[Tensor, Tensor], Tensor]

_SLICES = 16
"""Gradients are formed and solved in slices of `max_bytes` over this, as that makes copies."""

_REFINING_COPIES = 8
"""Refining holds about so many vectors for each query."""

_CHANGED = (
    "The training batches are read several times, but gave other examples, or in another order. "
    "Pass a list or a DataLoader; or raise max_bytes, and leave out refine=."
)


def influence(
    G: Operator,
    train_batches: Iterable[Any],
    query_batches: Iterable[Any],
    damping: float | None = None,
    *,
    measure: Measure | None = None,
    refine: int = 0,
    top_k: int | None = None,
    model: nn.Module | None = None,
    layer_types: LayerTypes | None = None,
    max_bytes: float = MAX_BYTES,
    progress: bool = True,
) -> Any:
    """Return `∇ℓ_qᵀ (G + damping·I)⁻¹ ∇ℓ_n` for the examples' losses ℓ, `[queries, examples]`.

    Each ℓ is that example's term of the loss that G was fitted to, so that their sum or mean is
    that loss. A positive score says that without the example, the query's loss would be higher.

    Args:
        train_batches: Batches as `fit` takes them, like the queries. Scores keep their order. A
            `DataLoader` that shuffles is read in its data set's order.
        damping: None is a tenth of G's mean eigenvalue.
        measure: `measure(logits, targets)` gives one number for each query, in place of its loss.
        refine: The most passes over the training set to spend on solving with the true GGN, for
            which G is then only the preconditioner.
        top_k: If given, each query's highest scores are returned with their columns, as `values`
            and `indices`, and no others are held.
        model: For an operator that was loaded, the model that it was fitted to.
        max_bytes: The queries' gradients take at most about so many bytes at a time, and the
            training set is read once for each such part.
    """
    check_count("refine", refine or None, optional=True)
    check_count("top_k", top_k, optional=True)
    damping = _damping(G, damping)
    train, queries = in_order(train_batches), [*in_order(query_batches)]
    if not (count := sum(len(split(batch)[1]) for batch in queries)):
        raise ValueError("query_batches holds no example.")
    with GradientReader.open(G, model, layer_types, progress) as reader:
        budget = _rows_within(max_bytes, reader) // (_REFINING_COPIES if refine else 1)
        step, results, marks = max(1, budget // _SLICES), [], list[Tensor]()
        for span in torch.arange(count, device="cpu").split(max(1, budget * 2 // 3)):
            vectors = reader.zeros(len(span))
            for part, rows in reader.rows(queries, step, measure, range(span[0], span[-1] + 1)):
                vectors[part] = rows if refine else G.solve(rows.T, damping).T
            if refine:
                vectors = _refined(G, damping, vectors, partial(reader.ggn_times, train), refine)
            result, mark = _scores(reader, train, vectors, top_k)
            del vectors
            if (mark - (marks or [mark])[0]).norm() > 1e-4 * mark[0].sqrt():
                raise ValueError(_CHANGED)
            results.append(result)
            marks.append(mark)
    values, indices = (torch.cat(parts) for parts in zip(*results, strict=True))
    return values if top_k is None else torch.return_types.topk((values, indices))


def self_influence(
    G: Operator,
    batches: Iterable[Any],
    damping: float | None = None,
    *,
    model: nn.Module | None = None,
    layer_types: LayerTypes | None = None,
    max_bytes: float = MAX_BYTES,
    progress: bool = True,
) -> Tensor:
    """Return each example's influence on its own loss, `[examples]`. See `influence`."""
    damping = _damping(G, damping)
    with GradientReader.open(G, model, layer_types, progress) as reader:
        step = max(1, _rows_within(max_bytes, reader) // _SLICES)
        slices = (rows.T for _, rows in reader.rows(in_order(batches), step, label="Influence"))
        scores = [(columns * G.solve(columns, damping)).sum(0) for columns in slices]
        return torch.cat([reader.zeros(0).flatten(), *scores])


def _damping(G: Operator, damping: float | None) -> float:
    damping = float(G.trace()) / G.shape[0] / 10 if damping is None else damping
    check_number("damping", damping)
    return damping


def _rows_within(max_bytes: float, reader: GradientReader) -> int:
    check_number("max_bytes", max_bytes, positive=True)
    return int(max_bytes // sum(p.numel() * entry_bytes(p) for p in reader.parameters))


def _scores(
    reader: GradientReader, train: Iterable[Any], vectors: Tensor, top_k: int | None
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return the scores with their columns, and sums of the losses that reveal their order."""
    held, columns = [vectors[:, :0].clone()], vectors.new_zeros(len(vectors), 0, dtype=torch.long)
    count, mark = 0, in_float64(vectors.new_zeros(2))
    for batch, losses in reader.batches(train, label="Influence"):
        held.append(reader.products(vectors, batch))
        places = torch.arange(count, count := count + len(losses), device=vectors.device)
        losses = in_float64(losses).to(mark)
        mark += torch.stack([losses @ losses, losses @ places.to(mark.device).to(mark).sin()])
        if top_k is not None:
            values, best = torch.cat(held, dim=1).topk(min(top_k, count))
            held = [values]
            columns = torch.cat([columns, places.expand(len(best), -1)], 1).gather(1, best)
    if not count:
        raise ValueError(f"train_batches holds no example, or was used up. {_CHANGED}")
    return (torch.cat(held, dim=1), columns), mark


def _refined(
    G: Operator,
    damping: float,
    residuals: Tensor,
    ggn_times: Callable[[Tensor], Tensor],
    passes: int,
) -> Tensor:
    """Solve `(GGN + damping·I) x = b` for each row b of `residuals`, which is overwritten.

    ASTRA (Wang et al., 2025) preconditions such a solve with EKFAC too. This is block conjugate
    gradients (O'Leary, 1980), so there is no step size, and every query gains from the others'
    directions. Keeping those orthonormal prevents a breakdown (Ji and Li, 2017).
    """
    solutions, directions = torch.zeros_like(residuals), G.solve(residuals.T, damping).T
    enough = torch.finfo(residuals.dtype).eps ** 0.5 * residuals.norm(dim=1)
    for _ in range(passes):
        directions = torch.linalg.qr(directions.T).Q.T.contiguous()
        products = ggn_times(directions).add_(directions, alpha=damping)
        with full_precision([residuals.device]):
            inverse = torch.linalg.pinv(directions @ products.T, hermitian=True)
            lengths = residuals @ directions.T @ inverse
            solutions.addmm_(lengths, directions)
            if (residuals.addmm_(lengths, products, alpha=-1).norm(dim=1) <= enough).all():
                break
            solved = G.solve(residuals.T, damping).T
            directions = solved.addmm_(solved @ products.T @ inverse, directions, alpha=-1)
    return solutions
