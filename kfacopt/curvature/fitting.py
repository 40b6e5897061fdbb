"""Estimates the GGN over a whole data set, at true scale."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from kfacopt import stats
from kfacopt.curvature.data import Peeked, Reader, evaluating
from kfacopt.curvature.loss import DatasetLoss
from kfacopt.curvature.operator import DiagonalBlock, Operator
from kfacopt.devices import full_precision, zeros
from kfacopt.distributed.placement import ranks_sharing
from kfacopt.distributed.ranks import ProcessGroup, Ranks
from kfacopt.estimation.estimator import Estimator, sum_over_ranks
from kfacopt.estimation.factor import VOCABULARY_SIZE, Kronecker, choose_structures
from kfacopt.estimation.hessian import MAX_EXACT_PASSES
from kfacopt.layers.call import chunks
from kfacopt.layers.discovery import LayerTypes, Selection, WeightMatrix, unwrap
from kfacopt.layers.embedding import Embedding
from kfacopt.messages import check_choice, check_count
from kfacopt.preconditioners.curvature import Eigenbasis, Power, refresh_together
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Recorder
from kfacopt.stats.collection import collection_of
from kfacopt.stats.factors import KroneckerFactors
from kfacopt.stats.statistic import GradientStatistic

Estimators = Mapping[WeightMatrix, Estimator]


def fit(
    model: nn.Module,
    batches: Iterable[Any],
    loss: str | nn.Module,
    *,
    structure: Literal["kfac", "ekfac", "diagonal"] = "ekfac",
    samples: int | None = None,
    only: Selection | None = None,
    class_dim: int | None = None,
    max_factor_dim: int = VOCABULARY_SIZE,
    layer_types: LayerTypes | None = None,
    process_group: ProcessGroup | None = None,
    progress: bool = True,
) -> Operator:
    """Return an approximation of the GGN of the loss over all the batches, in eval mode.

    A weight and its bias share a block. A parameter that has no Kronecker form is diagonal.

    Args:
        batches: This rank's `(inputs, targets)` pairs, or Hugging Face dicts with `labels`. EKFAC
            reads them twice.
        loss: As `stats.backward_ggn` takes it. A mean is over the whole data set.
        structure: K-FAC (Martens and Grosse, 2015), EKFAC (George et al., 2018), or the diagonal.
        samples: Random passes for each batch. None is exact, with one for each of a sample's
            outputs, where those are at most 1,024, and otherwise takes one.
        only: Modules, parameters or their names, if not all trainable parameters are wanted.
        class_dim: The axis of cross-entropy's classes. None is the one that fits the targets.
        max_factor_dim: A longer side is split into diagonal blocks. One that is also longer than
            8,192, as a vocabulary is, keeps its diagonal.
        process_group: The ranks that share the data set, as for `KFAC`.
        progress: Whether the first rank shows it on the standard error, after some seconds.
    """
    check_choice("structure", structure, "kfac", "ekfac", "diagonal")
    check_count("samples", samples, optional=True)
    check_count("max_factor_dim", max_factor_dim)
    if structure == "ekfac" and isinstance(batches, Iterator):
        raise ValueError(
            "EKFAC reads the batches twice, and these can be read only once. Pass a list or a "
            'DataLoader, or use structure="kfac".'
        )
    dataset_loss = DatasetLoss.of(loss, class_dim)
    with stats.collect(model, only=only, layer_types=layer_types), evaluating(model):
        recorder = collection_of(model)
        settings: dict[str, object] = {
            "structure": structure,
            "max_factor_dim": max_factor_dim,
            "loss": dataset_loss.name,
        }
        settings["the list of parameters"] = list(recorder.names.values())
        ranks = ranks_sharing(model, process_group, settings)
        reader = _DatasetReader(
            recorder, dataset_loss, samples, ranks, progress and ranks.rank == 0
        )
        batches = Peeked(batches)
        factored = [] if structure == "diagonal" else reader.factored_matrices(batches.first)
        covered = {p for matrix in factored for p in matrix.layer.parameters}
        rest = _Squares({}, [p for p in recorder.names if p not in covered])
        factors = {b: Estimator(b, choose_structures(b.layer, max_factor_dim)) for b in factored}
        divisor, count = reader.read(batches, "Factors", rest, factors)
        if not divisor:
            raise ValueError("batches holds no example that the loss counts.")
        scale = 1 / divisor if dataset_loss.is_mean else 1.0
        dataset_loss.unit = 1 / (scale * count) if dataset_loss.is_mean else 1.0
        eigens = _decomposed(factors, ranks)
        spectra = {matrix: x.spectrum() for matrix, x in eigens.items() if structure == "kfac"}
        del factors
        if structure == "ekfac" and factored:
            scales = _Squares({matrix: x.basis() for matrix, x in eigens.items()}, [])
            if (second := reader.read(batches, "Scales", scales, {})[1]) != count:
                raise ValueError(
                    f"batches gave {count:,} examples, and then {second:,}. EKFAC reads them "
                    'twice, and needs the same ones. Pass a list, or use structure="kfac".'
                )
            spectra = {m: x.squares for m, x in scales.estimators.items() if x.squares is not None}
    names = recorder.names
    blocks = [DiagonalBlock.diagonal(names[p], x.mul_(scale)) for p, x in rest.diagonals.items()]
    for matrix, spectrum in spectra.items():
        block_names = [names[p] for p in matrix.layer.parameters]
        bases = [x.basis for x in eigens[matrix].eigens()]
        blocks.append(DiagonalBlock.of(matrix.layer, block_names, bases, spectrum.mul_(scale)))
    if broken := next((b for b in blocks if not b.spectrum.sum().isfinite()), None):
        raise _not_finite(broken.names[0])
    operator = Operator({name: p.shape for p, name in names.items()}, blocks, vars(dataset_loss))
    operator.model = unwrap(model)
    return operator


class _Factors(KroneckerFactors):
    """This sums Kronecker factors into the given estimators."""

    def __init__(self, estimators: Estimators) -> None:
        super().__init__()
        self._matrices = list(estimators)
        self._estimators = {matrix.layer.parameters[0]: x for matrix, x in estimators.items()}

    def _bind(self, recorder: Recorder) -> None:
        """Keep the given matrices, in place of all the recorder's."""

    def _bytes(self, batch: Batch) -> int:
        return 0


class _Squares(GradientStatistic):
    """This sums `g²`: for weight matrices in the given bases, and for other parameters as is."""

    def __init__(self, bases: Mapping[WeightMatrix, Kronecker], others: Iterable[Tensor]) -> None:
        self._bases = bases
        self.estimators = {matrix: Estimator(matrix, {}, basis=x) for matrix, x in bases.items()}
        self.diagonals = {p: zeros(p, *p.shape) for p in others}

    def _absorb(self, batch: Batch) -> None:
        for p, total in self.diagonals.items():
            if p in batch.gradients:
                batch.gradients[p].squared_sum(total.view(-1))
        for matrix, estimator in self.estimators.items():
            if batch.has_rows and not matrix.layer.is_stack:
                for joined in chunks(batch.by_matrix.get(matrix.layer.parameters[0], ())):
                    estimator.add_output_grads(joined)
            elif estimator.squares is not None:
                left, right = self._bases[matrix]
                rows = right.multiply_rows(batch.matrices(matrix.layer))
                estimator.squares += left.multiply_rows(rows.mT).mT.square().sum(0)  # type: ignore[union-attr]


class _DatasetReader:
    """This sends the GGN's backward passes over a data set, and sums over the ranks."""

    def __init__(
        self,
        recorder: Recorder,
        dataset_loss: DatasetLoss,
        samples: int | None,
        ranks: Ranks,
        progress: bool,
    ) -> None:
        self._recorder, self._loss, self._samples = recorder, dataset_loss, samples
        self._reader = Reader(recorder.model)
        self._ranks, self._progress, self._like = ranks, progress, next(iter(recorder.names))

    def factored_matrices(self, batches: Iterable[Any]) -> list[WeightMatrix]:
        """Return the matrices whose layers see every use and every sample in these batches."""
        recorder, unfactored = self._recorder, set[Tensor]()
        stacks = recorder.watch_stacks()
        unseen = {matrix.layer.parameters[0] for matrix in stacks}
        for logits in (x for x, _ in self._reader.outputs(batches, self._loss) if x.requires_grad):
            unfactored.update(recorder.checked_graph([logits], allows_strays=True).strays)
            for call in recorder.send([logits], [torch.ones_like(logits)], retain_graph=False):
                unseen.difference_update(call.layer.parameters if call.layer.is_stack else ())
                is_broadcast = call.samples == 1 and call.group is None
                if call.samples != len(logits) and (
                    is_broadcast or isinstance(call.layer, Embedding)
                ):
                    unfactored.update(call.layer.parameters)
        # A stack's scales come from its whole gradients, so it only has to be seen.
        unfactored = unfactored.difference(*(m.layer.parameters for m in stacks)) | unseen
        matrices = recorder.complete_matrices + stacks
        marks = self._like.new_tensor(
            [not unfactored.isdisjoint(m.layer.parameters) for m in matrices]
        )
        self._ranks.all_reduce_sum([marks])
        return [matrix for matrix, mark in zip(matrices, marks.tolist(), strict=True) if not mark]

    def read(
        self, batches: Iterable[Any], label: str, squares: _Squares, factors: Estimators
    ) -> tuple[float, int]:
        """Fill the sums over all ranks. Return a mean's divisor and the number of examples."""
        model, dataset_loss, totals = self._recorder.model, self._loss, [0.0, 0.0]
        wanted: list[stats.Statistic] = [_Factors(factors)] if factors else []
        if squares.estimators or squares.diagonals:
            wanted.append(squares)
        with stats.collect(model, *wanted):
            for logits, target in self._reader.outputs(
                batches, dataset_loss, label if self._progress else None
            ):
                is_small = logits[0].numel() <= MAX_EXACT_PASSES
                if logits.requires_grad:  # a batch may reach no trainable parameter
                    stats.backward_ggn(
                        logits,
                        dataset_loss.module("sum", logits),
                        target=target,
                        class_dim=dataset_loss.class_dim,
                        samples=self._samples or (None if is_small else 1),
                    )
                totals[0] += dataset_loss.divisor(target)
                totals[1] += len(logits)
        both = self._like.new_tensor(
            totals, dtype=torch.float32 if self._like.is_mps else torch.float64
        )
        estimators = [*factors.values(), *squares.estimators.values()]
        sum_over_ranks(estimators, self._ranks, [both, *squares.diagonals.values()])
        return float(both[0]), int(both[1])


def _decomposed(estimators: Estimators, ranks: Ranks) -> dict[WeightMatrix, Eigenbasis]:
    with full_precision(matrix.layer.parameters[0].device for matrix in estimators):
        bases = {matrix: Eigenbasis.of(estimator) for matrix, estimator in estimators.items()}
        succeeded = refresh_together(dict.fromkeys(bases.values(), Power()), ranks)
    if not all(succeeded):
        raise _not_finite(list(bases)[succeeded.index(False)].layer.name)
    for basis in bases.values():
        del basis.state["output_factor"], basis.state["input_factor"]
    return bases


def _not_finite(name: str) -> ValueError:
    return ValueError(f"The curvature of {name!r} is not finite. Check the inputs and the weights.")
