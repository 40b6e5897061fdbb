"""Influence functions (Koh and Liang, 2017), with EKFAC as in Grosse et al. (2023)."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import stats
from kfacopt.arguments import check_number
from kfacopt.curvature.data import Objective, evaluating, outputs
from kfacopt.curvature.operator import Operator
from kfacopt.layers.discovery import LayerTypes, unwrap
from kfacopt.precision import zeros
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import MAX_BYTES, GradientStatistic, entry_bytes


def influence(
    G: Operator,
    train_batches: Iterable[tuple[Any, Tensor]],
    query_batches: Iterable[tuple[Any, Tensor]],
    damping: float,
    *,
    model: nn.Module | None = None,
    layer_types: LayerTypes | None = None,
    max_bytes: float = MAX_BYTES,
    progress: bool = True,
) -> Tensor:
    """`[queries, examples]` of `∇ℓ_qᵀ (G + damping·I)⁻¹ ∇ℓ_n`, where ℓ is one example's own loss.

    A positive score says that without the example, the query's loss would be higher.

    Args:
        train_batches: `(inputs, targets)` pairs, like the queries. Scores keep their order.
        model: For an operator that was loaded, the model that it was fitted to.
        max_bytes: The queries' gradients are held about so many bytes at a time, and the training
            set is read once for each such part.
    """
    check_number("damping", damping)
    if (model := G.model if model is None else unwrap(model)) is None:
        raise ValueError("A loaded operator does not hold its model. Pass model=.")
    named, objective = dict(model.named_parameters()), Objective(**G._loss)
    for name, shape in G._shapes.items():
        if name not in named or named[name].shape != shape or not named[name].requires_grad:
            raise ValueError(f"The model has no trainable {name!r} of shape {list(shape)}.")
    parameters = {name: named[name] for name in G.names}
    most = max_bytes / sum(p.numel() * entry_bytes(p) for p in parameters.values())

    def read(
        batches: Iterable[Any], label: str | None, of_batch: Callable[[Batch], Any]
    ) -> Iterator[Any]:
        assert model is not None
        for logits, target in outputs(model, batches, label if progress else None):
            reader.of_batch, reader.results = of_batch, []
            stats.backward_loss(objective.each(logits, target).sum())
            yield from reader.results

    def solved(batch: Batch) -> dict[str, Tensor]:
        rows = {name: batch.rows(p).movedim(0, -1) for name, p in parameters.items()}
        return {
            key: x.movedim(-1, 0).reshape(batch.samples, -1)
            for key, x in G.solve(rows, damping).items()
        }

    def scored(queries: dict[str, Tensor], batch: Batch) -> Tensor:
        first = next(iter(queries.values()))
        total = zeros(first, len(first), batch.samples)
        for name, p in parameters.items():
            if p in batch.gradients:
                total += batch.gradients[p].products(queries[name]).to(total)
        return total

    reader, found = _Reader(), []
    with stats.collect(model, reader, only=G.names, layer_types=layer_types), evaluating(model):
        for queries in _in_parts(read(query_batches, None, solved), most):
            columns = list(read(train_batches, "Influence", lambda x, q=queries: scored(q, x)))  # type: ignore[misc]
            found.append(
                torch.cat(columns, dim=1)
                if columns
                else zeros(named[G.names[0]], len(next(iter(queries.values()))), 0)
            )
            if found[-1].shape[1] != found[0].shape[1]:
                raise ValueError(
                    "The queries' gradients exceed max_bytes, so train_batches is read several "
                    "times, but it gave other examples the second time. Pass a list or a "
                    "DataLoader, raise max_bytes, or use fewer queries."
                )
    if not found:
        raise ValueError("query_batches holds no example.")
    return torch.cat(found)


class _Reader(GradientStatistic):
    of_batch: Callable[[Batch], Any]
    results: list[Any]

    def _absorb(self, batch: Batch) -> None:
        self.results.append(self.of_batch(batch))


def _in_parts(batches: Iterable[dict[str, Tensor]], most: float) -> Iterator[dict[str, Tensor]]:
    """Joined until they have `most` rows."""
    held: dict[str, list[Tensor]] = {}
    for batch in batches:
        for key, rows in batch.items():
            held.setdefault(key, []).append(rows)
        del batch
        if sum(map(len, next(iter(held.values())))) >= most:
            yield {key: torch.cat(held.pop(key)) for key in list(held)}
    if held:
        yield {key: torch.cat(held.pop(key)) for key in list(held)}
