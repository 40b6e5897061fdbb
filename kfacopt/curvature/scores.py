"""Influence functions (Koh and Liang, 2017), with EKFAC as in Grosse et al. (2023)."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import stats
from kfacopt.curvature.data import DatasetLoss, evaluating, outputs
from kfacopt.curvature.operator import Operator
from kfacopt.devices import zeros
from kfacopt.layers.discovery import LayerTypes, unwrap
from kfacopt.messages import check_number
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
    """Return `∇ℓ_qᵀ (G + damping·I)⁻¹ ∇ℓ_n` for the examples' losses ℓ, `[queries, examples]`.

    Each ℓ is that example's term of the loss that G was fitted to, so that their sum or mean is
    that loss. A positive score says that without the example, the query's loss would be higher.

    Args:
        train_batches: `(inputs, targets)` pairs, like the queries. Scores keep their order.
        model: For an operator that was loaded, the model that it was fitted to.
        max_bytes: The queries' gradients are held about so many bytes at a time, and the training
            set is read once for each such part.
    """
    check_number("damping", damping)
    check_number("max_bytes", max_bytes, positive=True)
    if (model := G.model if model is None else unwrap(model)) is None:
        raise ValueError("A loaded operator does not hold its model. Pass model=.")
    named, dataset_loss = dict(model.named_parameters()), DatasetLoss(**G._loss)
    for name, shape in G._shapes.items():
        if name not in named or named[name].shape != shape or not named[name].requires_grad:
            raise ValueError(f"The model has no trainable {name!r} of shape {list(shape)}.")
    parameters = {name: named[name] for name in G.names}
    max_rows = max_bytes / sum(p.numel() * entry_bytes(p) for p in parameters.values())

    def read(
        batches: Iterable[Any], label: str | None, of_batch: Callable[[Batch], Any]
    ) -> Iterator[tuple[Any, Tensor]]:
        """Yield `of_batch` of each batch, with its losses."""
        assert model is not None
        for logits, target in outputs(model, batches, label if progress else None):
            callback.of_batch, callback.results = of_batch, []
            if not (losses := dataset_loss.sample_losses(logits, target)).isfinite().all():
                raise ValueError("An example's loss is not finite. Check the inputs and weights.")
            if losses.requires_grad:
                stats.backward_loss(losses.sum())
            (result,) = callback.results or [of_batch(Batch([], len(losses)))]  # no layer reached
            yield result, losses.detach()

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

    def score_all(queries: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return these queries' scores, and the examples' losses, which reveal their order."""
        first = next(iter(queries.values()))
        none = zeros(first, len(first), 0), zeros(first, 0)
        columns, losses = zip(
            none, *read(train_batches, "Influence", partial(scored, queries)), strict=True
        )
        return torch.cat(columns, dim=1), torch.cat([x.to(first) for x in losses])

    callback, score_rows, order = _Callback(), [], None
    with stats.collect(model, callback, only=G.names, layer_types=layer_types), evaluating(model):
        solutions = (x for x, _ in read(query_batches, None, solved))
        for scores, losses in map(score_all, _in_parts(solutions, max_rows)):
            order = losses if order is None else order
            if losses.shape != order.shape or not losses.allclose(order, rtol=1e-3, atol=1e-6):
                raise ValueError(
                    "The queries' gradients exceed max_bytes, so train_batches is read several "
                    "times, but it gave other examples, or in another order. Pass a list or a "
                    "DataLoader with shuffle=False, raise max_bytes, or use fewer queries."
                )
            score_rows.append(scores)
    if not score_rows:
        raise ValueError("query_batches holds no example.")
    return torch.cat(score_rows)


class _Callback(GradientStatistic):
    """This statistic calls a function on each batch, and keeps the results."""

    of_batch: Callable[[Batch], Any]
    results: list[Any]

    def _absorb(self, batch: Batch) -> None:
        self.results.append(self.of_batch(batch))


def _in_parts(batches: Iterable[dict[str, Tensor]], max_rows: float) -> Iterator[dict[str, Tensor]]:
    """Yield the batches, concatenated until they have at least `max_rows` rows."""
    held: dict[str, list[Tensor]] = {}
    for batch in batches:
        for key, rows in batch.items():
            held.setdefault(key, []).append(rows)
        del batch
        if sum(map(len, next(iter(held.values())))) >= max_rows:
            yield {key: torch.cat(held.pop(key)) for key in list(held)}
    if held:
        yield {key: torch.cat(held.pop(key)) for key in list(held)}
