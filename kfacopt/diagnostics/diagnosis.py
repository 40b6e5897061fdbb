"""Runs the backward passes that a report needs, and puts it together."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt import stats
from kfacopt.curvature.data import Reader
from kfacopt.devices import full_precision, in_float64
from kfacopt.diagnostics import measures
from kfacopt.diagnostics.measures import Measures
from kfacopt.diagnostics.report import Report
from kfacopt.diagnostics.statistics import MAX_SIDE, GradientRows, MetricNorms, Moments
from kfacopt.estimation.cross_entropy import CrossEntropy
from kfacopt.estimation.hessian import Loss
from kfacopt.estimation.losses import known_loss
from kfacopt.isolation import buffers_kept, seeded_streams
from kfacopt.layers.base import Layer
from kfacopt.layers.discovery import LayerTypes, Selection, unwrap
from kfacopt.messages import check_count, check_number
from kfacopt.stats.collection import Collection, collection_of
from kfacopt.stats.mean import mean_divisor
from kfacopt.stats.statistic import MAX_BYTES

MATRICES = "ggn", "jacobian", "fisher"
_EXACT_ROWS = 2048


def diagnose(
    model: nn.Module,
    batches: Iterable[Any],
    loss: str | nn.Module,
    *,
    lr: float | None = None,
    batch_size: int | None = None,
    samples: int | None = None,
    class_dim: int | None = None,
    only: Selection | None = None,
    layer_types: LayerTypes | None = None,
    max_bytes: float = MAX_BYTES,
) -> Report:
    """Describe the mean loss over these batches, layer by layer and as a whole.

    The model, its `.grad` and torch's random stream are left as they were.

    Args:
        batches: A few, as `curvature.fit` takes them: some hundred samples in all.
        loss: `"cross_entropy"`, `"mse"`, `"bce_with_logits"` or torch's module for one of them.
        lr: The SGD step for the noise bands and the predicted decreases. By default half of the
            model's stable step.
        batch_size: The batch size for those and for the step sizes. By default the first batch's.
        samples: How many random passes estimate the GGN and JᵀJ. By default they are exact if
            samples times outputs is at most 2,048, or there is one output.
        class_dim: The axis of cross-entropy's classes, as for `stats.backward_ggn`.
        only: Modules, parameters or their names, if not all trainable parameters are wanted.
        layer_types: More module types, each with the `kfacopt.layers.Layer` that describes it.
        max_bytes: The most memory that the rows or the factors of one matrix may take.
    """
    if lr is not None:
        check_number("lr", lr, positive=True)
    check_count("batch_size", batch_size, optional=True)
    check_count("samples", samples, optional=True)
    reader = Reader(unwrap(model))
    with seeded_streams(0, [p.device for p in model.parameters()]), buffers_kept([model]):
        pairs = [(x, y) for x, y in map(reader.pair, batches) if len(y)]
    known = known_loss(loss, class_dim or reader.class_dim)
    if (count := sum(len(y) for _, y in pairs)) < 2:
        raise ValueError("batches must hold at least two samples.")
    batch_size = batch_size or len(pairs[0][1])

    with stats.collect(model, only=only, layer_types=layer_types), buffers_kept([model]):
        diagnosis = _Diagnosis(collection_of(model), known, count, max_bytes)
        with torch.enable_grad():
            diagnosis.run(pairs, samples)
    with full_precision(diagnosis.devices):
        return diagnosis.report(lr, batch_size)


class _Diagnosis:
    """This runs the passes, scaled so that `Σ g gᵀ` is N times the matrix of the mean loss."""

    def __init__(self, collection: Collection, loss: Loss, count: int, max_bytes: float) -> None:
        self._collection, self._loss, self._count = collection, loss, count
        self._reader = Reader(collection.model)
        self.devices = [parameter.device for parameter in collection.names]
        matrices = collection.complete_matrices
        owners: dict[Tensor, str] = {
            p: matrix.layer.name for matrix in matrices for p in matrix.layer.parameters
        }
        self._layers: dict[str, list[Tensor]] = {}
        for parameter, name in collection.names.items():
            self._layers.setdefault(owners.get(parameter, name), []).append(parameter)
        self._factored = [
            matrix.layer
            for matrix in matrices
            if not any(map(matrix.flips, matrix.layers)) and max(matrix.layer.shape[1:]) <= MAX_SIDE
        ]
        self._rows = {matrix: GradientRows(self._layers, max_bytes) for matrix in MATRICES}
        self._moments = {matrix: Moments(self._factored, max_bytes) for matrix in MATRICES}
        self._total_loss = 0.0
        self._passes: int | None = None

    def run(self, pairs: Sequence[tuple[Any, Tensor]], samples: int | None) -> None:
        """Read the batches twice, with the same dropout masks, as the metrics need all moments."""
        weighted = list(zip(pairs, self._weights(pairs), strict=True))
        for index, ((x, y), weight) in enumerate(weighted):
            with seeded_streams(index, self.devices):
                self._send_all(self._reader.logits(x, y), y, weight, samples)
        reached = self._moments["fisher"].rows
        self._factored = [layer for layer in self._factored if reached.get(layer.name)]
        self._norms = MetricNorms(self._factored, self._moments["ggn"], self._moments["fisher"])
        for index, ((x, y), weight) in enumerate(weighted):
            with (
                seeded_streams(index, self.devices),
                stats.collect(self._collection.model, self._norms),
            ):
                self._send_loss(self._reader.logits(x, y), y, weight)

    def _weights(self, pairs: Sequence[tuple[Any, Tensor]]) -> list[float]:
        """Return the factors that make the batches' losses add up to N times the overall loss."""
        if self._loss.module.reduction != "mean":
            return [1.0] * len(pairs)
        divisors = [mean_divisor(self._loss.module, y) for _, y in pairs]
        if not any(divisors):
            raise ValueError("batches holds no sample that the loss counts.")
        return [self._count * divisor / sum(divisors) for divisor in divisors]

    def _send_all(self, logits: Tensor, y: Tensor, weight: float, samples: int | None) -> None:
        rows = self._count * (outputs := math.prod(logits.shape[1:]))
        if samples is None and rows > _EXACT_ROWS and outputs > 1:
            samples = max(1, _EXACT_ROWS // self._count)
        self._passes = self._passes or samples
        self._loss.settle_axis(logits, y)
        axis, counted = self._loss.class_dim or 1, logits.new_ones(())
        if (ignored := self._loss.ignored(y)) is not None:
            counted = (~ignored).unsqueeze(axis).to(logits)
            for moments in self._moments.values():
                moments.ignored = ignored if ignored.any() else None
        options: dict[str, Any] = {"samples": samples, "retain_graph": True}
        with self._collecting("ggn"):
            scaled = _with_gradient_scaled(logits, math.sqrt(weight))
            stats.backward_ggn(scaled, self._loss.module, target=y, class_dim=axis, **options)
        with self._collecting("jacobian"):
            stats.backward_jacobian(_with_gradient_scaled(logits, counted), **options)
        with self._collecting("fisher"):
            self._total_loss += self._send_loss(logits, y, weight)

    def _collecting(self, matrix: str) -> Any:
        return stats.collect(self._collection.model, self._rows[matrix], self._moments[matrix])

    def _send_loss(self, logits: Tensor, y: Tensor, weight: float) -> float:
        z = logits
        if isinstance(self._loss, CrossEntropy) and (axis := self._loss.class_dim) is not None:
            z, y = z.movedim(axis, 1), y.movedim(axis, 1) if y.is_floating_point() else y
        # The mean of a batch whose labels are all ignored is NaN. Its samples count, as zeros.
        total = (self._loss.module(z, y) if weight else z.nan_to_num().tanh()).sum() * weight
        if not total.isfinite():
            raise ValueError(
                f"The loss of a batch is {total.item()}, so there is nothing to report."
            )
        stats.backward_loss(total)
        return total.item()

    def report(self, lr: float | None, batch_size: int) -> Report:
        by_layer: dict[str | None, Measures] = {name: {} for name in (*self._layers, None)}
        roots: dict[str, dict[str | None, Tensor]] = {}
        for matrix, rows in self._rows.items():
            parts = [rows.pop(name).to(self.devices[0]) for name in self._layers]
            whole = torch.cat(parts, dim=1).div_(math.sqrt(self._count))
            views = (*whole.split([part.shape[1] for part in parts], dim=1), whole)
            roots[matrix] = dict(zip(by_layer, views, strict=True))
            for name, root in roots[matrix].items():
                by_layer[name] |= {f"{matrix}/{k}": x for k, x in measures.of_matrix(root).items()}
        lr = lr or measures.stable_step(by_layer[None], batch_size) / 2
        for name, values in by_layer.items():
            g, top = roots["fisher"][name] * math.sqrt(self._count), float(values["ggn/top"])
            values |= measures.of_gradients(g, roots["ggn"][name], top, lr, batch_size)
            values["step/stable"] = measures.stable_step(values, batch_size)
        for layer in self._factored:
            by_layer[layer.name] |= self._kronecker_measures(layer)
        on_host = {
            name: {key: x.cpu() if isinstance(x, Tensor) else x for key, x in values.items()}
            for name, values in by_layer.items()
        }
        total = on_host.pop(None) | {"loss": self._total_loss / self._count}
        layers = {name: values for name, values in on_host.items() if name is not None}
        return Report(layers, total, lr, batch_size, self._count, self._passes)

    def _kronecker_measures(self, layer: Layer) -> Measures:
        means = {matrix: moments.means(layer) for matrix, moments in self._moments.items()}
        per_sample = {m: x.rows[layer.name] / self._count for m, x in self._moments.items()}
        values: Measures = {}
        for matrix, mean in means.items():
            exact = layer.pack([self._rows[matrix].diagonal(p) for p in layer.parameters])
            bb, aa = (mean[key].diagonal(dim1=1, dim2=2) for key in ("bb", "aa"))
            product = bb.unsqueeze(2) * aa.unsqueeze(1) * per_sample[matrix] * self._count
            error, size = (float(in_float64(x).norm()) for x in (product - exact, exact))
            values[f"{matrix}/kronecker_error"] = measures.ratio(error, size)
        for key, norms in self._norms.of(layer).items():
            values[f"squared_norms/{key}"] = in_float64(norms) * per_sample[key.partition("_")[0]]
        fisher = means["fisher"]
        inputs = slice(None, -1 if layer.bias is not None and layer.weight is not None else None)
        for name, key, features in ("activations", "a", inputs), ("backprops", "b", slice(None)):
            values[f"{name}/mean"] = float(fisher[key][:, features].mean())
            values[f"{name}/sparsity"] = float(fisher[f"{key}_zeros"][:, features].mean())
        rank = round(sum(self._moments[matrix].rows[layer.name] for matrix in ("ggn", "fisher")))
        values["mismatch"] = measures.lyapunov_mismatch(means["ggn"]["bb"], fisher["bb"], rank)
        return values


def _with_gradient_scaled(x: Tensor, factor: float | Tensor) -> Tensor:
    """Return the same values, with `factor` times the derivative."""
    return x.detach() + factor * (x - x.detach()).nan_to_num()  # masked logits are infinite
