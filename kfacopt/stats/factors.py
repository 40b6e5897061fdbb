"""The Kronecker factors of each layer's block."""

import math
import sys
from typing import Literal

from torch import Tensor

from kfacopt.arguments import check_choice
from kfacopt.curvature.estimator import Estimator
from kfacopt.curvature.structure import choose_structures
from kfacopt.layers.call import chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.samples.batch import Batch
from kfacopt.stats.statistic import MAX_BYTES, Statistic, entry_bytes


class KroneckerFactors(Statistic):
    """AA, the mean of `a aᵀ` over rows, and BB, the sum of `b bᵀ` over rows and passes.

    `kron(BB, AA)` approximates the block of `[weight | bias]`. Only known layers have factors.
    Rows need not be samples, so BatchNorm may be in training mode, except under exact passes.

    Args:
        sharing: `"expand"` makes a row of each position; `"reduce"` averages a sample's A and sums
            its B over the positions.
    """

    _needs_samples = False

    def __init__(
        self, sharing: Literal["expand", "reduce"] = "expand", *, max_bytes: float = MAX_BYTES
    ) -> None:
        check_choice("sharing", sharing, "expand", "reduce")
        super().__init__(max_bytes=max_bytes)
        self._reduce = sharing == "reduce"
        self._estimators: dict[Tensor, Estimator] = {}

    def result(self) -> dict[str, tuple[Tensor, Tensor]]:
        """`(AA, BB)` under the name of each layer that was reached.

        Those of a grouped or per-channel layer have a leading group axis. An embedding's AA is its
        diagonal. Tied weights appear once, under their first dense use.
        """
        self._named()
        result = {}
        for layer in (block.layer for block in self._blocks):
            if estimator := self._estimators.get(layer.parameters[0]):
                bb, aa = estimator.factors()
                aa = aa.flatten(1) if isinstance(layer, Embedding) else aa.squeeze(1)
                result[layer.name] = aa.squeeze(0), bb.squeeze(1).squeeze(0)
        return result

    def _bytes(self, batch: Batch) -> int:
        return sum(
            math.prod(side.shape(block.layer.groups)) * entry_bytes(block.layer.parameters[0])
            for block in self._blocks
            for side in choose_structures(block.layer, sys.maxsize).values()
        )

    def _absorb(self, batch: Batch) -> None:
        for block in self._blocks:
            key = block.layer.parameters[0]
            if key in batch.by_matrix and key not in self._estimators:
                structures = choose_structures(block.layer, sys.maxsize)
                self._estimators[key] = Estimator(block, structures, self._reduce)
            for joined in chunks(batch.by_matrix.get(key, ())):
                if batch.index == 0:
                    self._estimators[key].add_inputs(joined)
                self._estimators[key].add_output_grads(joined)
