"""A back end for laplace-torch (Daxberger et al., 2021), which the `laplace` extra installs."""

import math
from typing import Any

import torch
from laplace.curvature import GGNInterface
from laplace.utils import Kron
from torch import Tensor, nn

from kfacopt import stats
from kfacopt.estimation.losses import describe

__all__ = ["GGN"]


class GGN(GGNInterface):  # type: ignore[misc]
    """Pass it as `Laplace(..., backend=GGN)`. With `stochastic=True` it samples the GGN.

    Under the Kronecker structure, a vector outside linear layers and convolutions is diagonal.
    """

    def diag(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        loss, _ = self._collect(x, y, {(diagonal := stats.Diagonal()): self.params})
        by_name = diagonal.result()
        whole = self.factor * nn.utils.parameters_to_vector(by_name[k] for k in self._names)
        return loss, whole if self.subnetwork_indices is None else whole[self.subnetwork_indices]

    def kron(self, x: Any, y: Tensor, N: int, **kwargs: Any) -> tuple[Tensor, Kron]:
        """Return the loss and factors. AA is weighted by the batch's share of N, so batches add."""
        factors = stats.KroneckerFactors(kwargs.get("kfac_approx", "expand"))
        layers = self._plain_layers()
        others = [p for p in self.params if p not in layers]
        if unsupported := [
            name for name, p in self._names.items() if p not in layers and p.dim() != 1
        ]:
            raise ValueError(
                f"laplace-torch's Kronecker structure has no place for {unsupported[0]!r}. "
                'Freeze it, or use hessian_structure="diag".'
            )
        diagonal = stats.Diagonal()
        loss, rows = self._collect(x, y, {factors: list(layers), diagonal: others})
        rows = len(y) if kwargs.get("kfac_approx") == "reduce" else rows
        pairs, entries = factors.result() if layers else {}, diagonal.result() if others else {}
        blocks = []
        for name, p in self._names.items():
            if p not in layers:
                blocks.append([entries[name].diag_embed()])
                continue
            width = p[0].numel()
            aa, bb = pairs.get(layers[p]) or (p.new_zeros(n, n) for n in (width, len(p)))
            blocks.append([bb] if p.dim() == 1 else [bb, aa[:width, :width] * (rows / N)])
        return loss, Kron(blocks) * self.factor

    @property
    def _names(self) -> dict[str, Tensor]:
        wanted = set(self.params)
        return {name: p for name, p in self.model.named_parameters() if p in wanted}

    def _plain_layers(self) -> dict[Tensor, str]:
        """Return the name of each parameter's layer, if that has dense factors to itself."""
        kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
        owners: dict[Tensor, list[str | None]] = {p: [] for p in self.params}
        for name, module in self.model.named_modules():
            is_plain = type(module) in kinds and getattr(module, "groups", 1) == 1
            for p in module.parameters(recurse=False):
                owners.get(p, []).append(name if is_plain else None)
        return {p: uses[0] for p, uses in owners.items() if len(uses) == 1 and uses[0] is not None}

    def _collect(
        self, x: Any, y: Tensor, wanted: dict[stats.Statistic, list[Tensor]]
    ) -> tuple[Tensor, int]:
        """Fill the statistics. Return the loss, and how many output positions it counts."""
        samples = self.num_samples if self.stochastic else None
        for statistic, parameters in wanted.items():
            if parameters:
                with stats.collect(self.model, statistic, only=parameters):
                    self._send(f := self.model(x), y, samples)
        ignored = int((y == getattr(self.lossfunc, "ignore_index", math.nan)).sum())
        return self.factor * self.likelihood.loss(f, y).detach(), f.shape[:-1].numel() - ignored

    def _send(self, f: Tensor, y: Tensor, samples: int | None) -> None:
        """Send a root of the loss's Hessian backward. The likelihood gives an unknown one."""
        if describe(self.lossfunc) is not None:
            stats.backward_ggn(f, self.lossfunc, target=y, class_dim=-1, samples=samples)
            return
        values, basis = torch.linalg.eigh(
            self.likelihood.output_hessian(f.detach(), y) / self.factor
        )
        root = basis * values.clamp_min(0).sqrt().unsqueeze(-2)
        stats.backward_jacobian((f.unsqueeze(-2) @ root).squeeze(-2), samples=samples)
