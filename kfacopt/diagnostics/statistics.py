"""The statistics that a diagnosis collects: rows of gradients, and moments of A and B."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt import contractions
from kfacopt.contractions import by_group, join
from kfacopt.devices import zeros
from kfacopt.estimation.estimator import Estimator, counted_rows, padding_of
from kfacopt.estimation.factor import SIDES, Structure
from kfacopt.estimation.hessian import random_signs
from kfacopt.layers.base import Layer
from kfacopt.layers.call import Call, chunks
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.rows import dense
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import GradientStatistic, entry_bytes

WIDTH = 4093
"""The longest row. It is a prime, so that folding a weight does not stack its columns."""
MAX_SIDE = 4097
"""The longest side of a layer whose factors are formed."""


class GradientRows(GradientStatistic):
    """This collects R, `[M, d]` for each layer, with a row per sample and pass: `Σ g gᵀ = RᵀR`.

    A parameter of more than `WIDTH` entries is sketched: multiplied by fixed random signs, folded
    to that width, and given back its exact norm. A cosine then has an error of about 1/64.
    """

    def __init__(self, layers: Mapping[str, Sequence[Tensor]], max_bytes: float) -> None:
        super().__init__(max_bytes=max_bytes)
        self._layers = layers
        self._parts: dict[Tensor, list[Tensor]] = {}
        self._squares: dict[Tensor, Tensor] = {}
        self._rows = 0

    def pop(self, layer: str) -> Tensor:
        return torch.cat([torch.cat(self._parts.pop(p)) for p in self._layers[layer]], dim=1)

    def diagonal(self, parameter: Tensor) -> Tensor:
        """Return `Σ g²`, exact, in the parameter's shape."""
        return self._squares[parameter].view(parameter.shape)

    def _bytes(self, batch: Batch) -> int:
        rows = self._rows + batch.samples * (batch.passes - batch.index)
        return rows * sum(min(p.numel(), WIDTH) * entry_bytes(p) for p in self._names)

    def _absorb(self, batch: Batch) -> None:
        self._rows += batch.samples
        for index, p in enumerate(self._names):
            if p not in self._parts:
                self._parts[p], self._squares[p] = [], zeros(p, p.numel())
            if (gradients := batch.gradients.get(p)) is None:
                self._parts[p].append(zeros(p, batch.samples, min(p.numel(), WIDTH)))
                continue
            gradients.squared_sum(self._squares[p])
            if p.numel() <= WIDTH:
                self._parts[p].append(gradients.rows())
            else:
                generator = torch.Generator(p.device).manual_seed(index)
                signs = random_signs(self._squares[p], generator)
                self._parts[p] += [_sketch(rows, signs) for _, rows in gradients.row_parts()]


def _sketch(rows: Tensor, signs: Tensor) -> Tensor:
    norms, whole = rows.norm(dim=1, keepdim=True), rows.shape[1] // WIDTH * WIDTH
    rows *= signs
    folded = rows[:, :whole].unflatten(1, (-1, WIDTH)).sum(1)
    folded[:, : rows.shape[1] - whole] += rows[:, whole:]
    return F.normalize(folded, eps=torch.finfo(rows.dtype).tiny) * norms


class Moments(GradientStatistic):
    """This sums moments of A and B over rows: one for each position, sample and pass."""

    def __init__(self, layers: Sequence[Layer], max_bytes: float) -> None:
        super().__init__(max_bytes=max_bytes)
        self._layers = layers
        self._sums: dict[str, dict[str, Tensor]] = {}
        self._estimators: dict[Layer, Estimator] = {}
        self.rows: dict[str, float] = {}
        self.ignored: Tensor | None = None
        """The positions that the loss leaves out of the present batch."""

    def means(self, layer: Layer) -> dict[str, Tensor]:
        """Return `E[a]`, `E[b]`, `E[a aᵀ]`, `E[b bᵀ]`, `E[b aᵀ]` and shares of zeros, by group."""
        rows = self.rows[layer.name]
        bb, aa = (factor.squeeze(1) for factor in self._estimators[layer].factors(1 / rows))
        return {"aa": aa, "bb": bb} | {key: x / rows for key, x in self._sums[layer.name].items()}

    def _bytes(self, batch: Batch) -> int:
        return sum(
            layer.groups * sum(layer.shape[1:]) ** 2 * entry_bytes(layer.parameters[0])
            for layer in self._layers
        )

    def _absorb(self, batch: Batch) -> None:
        for layer in self._layers:
            if (estimator := self._estimators.get(layer)) is None:
                whole = dict(zip(SIDES, (Structure(n, 1) for n in layer.shape[1:]), strict=True))
                estimator = self._estimators[layer] = Estimator(WeightMatrix([layer]), whole)
            for call in _calls(batch, layer):
                call.padding = padding_of(call, self.ignored, batch.masked)
            for (chunk,) in (one for call in _calls(batch, layer) for one in chunks([call])):
                estimator.add_inputs([chunk])
                estimator.add_output_grads([chunk])
                b, a = chunk.b(), dense(chunk.a())
                counted = counted_rows(chunk)
                counted = torch.ones_like(b[:, :1, :, 0]) if counted is None else counted
                b, a, counted = map(by_group, (b, a, counted.unsqueeze(-1)))
                a = a * counted
                terms = {"ba": b.mT @ a}
                for key, x in ("a", a), ("b", b):
                    terms |= {key: x.sum(1), f"{key}_zeros": ((x == 0) * counted).sum(1)}
                sums = self._sums.setdefault(layer.name, {})
                sums.update({key: sums.get(key, 0) + term for key, term in terms.items()})
                self.rows[layer.name] = self.rows.get(layer.name, 0) + float(counted.sum())


class MetricNorms(GradientStatistic):
    """This collects each sample's `vec(g)ᵀ M vec(g)`, where M approximates `E[(b ⊗ a)(b ⊗ a)ᵀ]`.

    The "kfac" metric is `BB ⊗ AA`. The "isserlis" one is exact for jointly Gaussian a and b.
    """

    def __init__(self, layers: Sequence[Layer], ggn: Moments, fisher: Moments) -> None:
        self._means = {layer: (ggn.means(layer), fisher.means(layer)) for layer in layers}
        self._parts: dict[Layer, list[Tensor]] = {layer: [] for layer in layers}

    def of(self, layer: Layer) -> dict[str, Tensor]:
        names = "ggn_kfac", "fisher_kfac", "fisher_isserlis"
        return dict(zip(names, torch.cat(self._parts[layer], dim=1), strict=True))

    def _absorb(self, batch: Batch) -> None:
        for layer, (ggn, fisher) in self._means.items():
            parts = []
            for b, a in map(_fewest_positions, _pairs(batch, layer)):
                kfac = _kfac(b, a, fisher)
                parts.append(torch.stack([_kfac(b, a, ggn), kfac, kfac + _isserlis(b, a, fisher)]))
            self._parts[layer] += parts or [ggn["a"].new_zeros(3, batch.samples)]


def _calls(batch: Batch, layer: Layer) -> Sequence[Call]:
    return batch.by_matrix.get(layer.parameters[0], ())


def _pairs(batch: Batch, layer: Layer) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield dense B and A of a few samples at a time, with all calls of the layer joined."""
    for joined in chunks(_calls(batch, layer)):
        yield join([c.b() for c in joined]), join([dense(c.a()) for c in joined])


def _fewest_positions(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return a pair with the same `Bᵀ A`, and no more positions than B has features."""
    b, a = pair
    if b.shape[2] <= b.shape[3]:
        return pair
    identity = torch.eye(b.shape[3], dtype=b.dtype, device=b.device)
    return identity.expand(*b.shape[:2], -1, -1), b.mT @ a


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("ngti,gij->ngtj", rows, matrix)


def _kfac(b: Tensor, a: Tensor, means: Mapping[str, Tensor]) -> Tensor:
    return contractions.inner_products([(_times(b, means["bb"]), _times(a, means["aa"]))], [(b, a)])


def _isserlis(b: Tensor, a: Tensor, means: Mapping[str, Tensor]) -> Tensor:
    """Return what the other two pairings of a and b add, less the means that they count twice."""
    x = _times(b, means["ba"]) @ a.mT
    along_b, along_a = (_times(r, means[key].unsqueeze(2)) for r, key in ((b, "b"), (a, "a")))
    pairings = x.diagonal(dim1=2, dim2=3).sum(2).square() + (x * x.mT).sum((2, 3))
    return (pairings - 2 * (along_b * along_a).sum((2, 3)).square()).sum(1)
