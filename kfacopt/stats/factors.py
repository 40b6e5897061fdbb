"""The Kronecker factors of each layer's block."""

import sys
from typing import Literal

from torch import Tensor

from kfacopt.arguments import check_choice
from kfacopt.layers.call import chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.preconditioners.base import Recipe, Sums
from kfacopt.preconditioners.kronecker import Kronecker
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Recorder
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
        self._recipe = Recipe(None, max_factor_dim=sys.maxsize, reduce=sharing == "reduce")
        self._sums: dict[Tensor, Sums] = {}

    def result(self) -> dict[str, tuple[Tensor, Tensor]]:
        """`(AA, BB)` under the name of each layer that was reached.

        Those of a grouped or per-channel layer have a leading group axis. An embedding's AA is its
        diagonal. Tied weights appear once, under their first dense use.
        """
        self._named()
        result = {}
        for key, kronecker in self._kroneckers.items():
            if key in self._sums:
                layer = kronecker.block.layer
                bb, aa = kronecker.mean_factors(self._sums[key], scale=1.0)
                aa = aa.flatten(1) if isinstance(layer, Embedding) else aa.squeeze(1)
                result[layer.name] = aa.squeeze(0), bb.squeeze(1).squeeze(0)
        return result

    def _bind(self, recorder: Recorder) -> None:
        super()._bind(recorder)
        kroneckers = (Kronecker(block, {}, self._recipe) for block in recorder.blocks)
        self._kroneckers = {kronecker.parameter: kronecker for kronecker in kroneckers}

    def _bytes(self, batch: Batch) -> int:
        return sum(
            kronecker.groups * side.blocks * side.width**2 * entry_bytes(key)
            for key, kronecker in self._kroneckers.items()
            for side in kronecker.sides.values()
        )

    def _absorb(self, batch: Batch) -> None:
        for key, calls in batch.by_matrix.items():
            kronecker = self._kroneckers[key]
            if key not in self._sums:
                self._sums[key] = kronecker.zeros(kronecker.factor_shapes())
            for joined in chunks(calls):
                if batch.index == 0:
                    kronecker.add_activations(self._sums[key], joined, None)
                kronecker.add_backprops(self._sums[key], joined)
