"""A diagnosis, as a table, a dict, TensorBoard entries or a figure."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kfacopt.diagnostics import measures
from kfacopt.diagnostics.measures import Measures
from kfacopt.messages import aligned, check_number

_WHOLE = "whole model"
_COLUMNS = {
    "GGN trace": "ggn/trace",
    "top": "ggn/top",
    "rank": "ggn/effective_rank",
    "stable step": "step/stable",
    "gradient": "gradient/norm",
    "diversity": "gradient/diversity",
    "noise scale": "noise/scale",
    "weighted": "noise/weighted_scale",
    "K-FAC error": "ggn/kronecker_error",
    "mismatch": "mismatch",
}
_LABELS = {"ggn": "GGN", "jacobian": "JᵀJ", "fisher": "empirical Fisher"}
_FLOOR = 1e-6
"""Eigenvalues below this share of the largest are rounding error in float32."""


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A report holds a diagnosis. Print it for the main figures; docs/diagnostics.md has all keys.

    Attributes:
        layers: Each layer's numbers and tensors, under keys such as `"ggn/trace"`.
        total: The same for the whole model.
        examples: How many samples the batches held.
        passes: How many random passes estimated the GGN and JᵀJ; None if they are exact.
    """

    layers: dict[str, Measures]
    total: Measures
    lr: float
    batch_size: int
    examples: int
    passes: int | None

    def stable_step(self, batch_size: float, layer: str | None = None) -> float:
        """Return about the longest stable step of SGD on the mean loss, for Gaussian inputs."""
        check_number("batch_size", batch_size, positive=True)
        return measures.stable_step(self.total if layer is None else self.layers[layer], batch_size)

    def to_dict(self) -> dict[str, Any]:
        """Return everything as plain numbers and lists."""

        def plain(figures: Measures) -> dict[str, Any]:
            return {key: x.tolist() if isinstance(x, Tensor) else x for key, x in figures.items()}

        layers = {name: plain(figures) for name, figures in self.layers.items()}
        return vars(self) | {"layers": layers, "total": plain(self.total)}

    def log(self, writer: Any, step: int | None = None) -> None:
        """Write what is finite to a TensorBoard `SummaryWriter`, as scalars and histograms."""
        for name, figures in self._named():
            for key, x in figures.items():
                tag = f"{key.replace('/', '_')}/{name.replace(' ', '_')}"
                if isinstance(x, Tensor) and x.isfinite().any():
                    writer.add_histogram(tag, x[x.isfinite()], step)
                elif not isinstance(x, Tensor) and math.isfinite(x):
                    writer.add_scalar(tag, x, step)

    def plot(self, *layers: str) -> Any:
        """Return a figure of spectra and gradient norms, for the whole model and these layers.

        It needs matplotlib. By default it shows the three layers with the shortest stable step.
        """
        stiffest = sorted(self.layers, key=lambda name: float(self.layers[name]["step/stable"]))
        chosen = {name: self.layers[name] for name in layers or stiffest[:3]}
        return _figure({_WHOLE: self.total} | chosen)

    def __repr__(self) -> str:
        table = [["layer", *_COLUMNS]] + [
            [name, *(f"{figures[key]:.3g}" if key in figures else "" for key in _COLUMNS.values())]
            for name, figures in self._named()
        ]
        total = self.total
        lines = aligned(table, "<" + ">" * len(_COLUMNS))
        lines.append(
            f"Over {self.examples:,} samples the loss is {total['loss']:.4g}. At batch size "
            f"{self.batch_size:,}, plain SGD is stable up to about lr={total['step/stable']:.3g}."
        )
        if self.passes is not None:
            lines.append(
                f"The GGN is estimated from samples={self.passes} passes, so top is too high and "
                "the rank too low: far so if the spectrum is flat."
            )
        return "\n".join(lines)

    def _named(self) -> Iterator[tuple[str, Measures]]:
        yield from ((name or "root", figures) for name, figures in self.layers.items())
        yield _WHOLE, self.total


def _figure(layers: Mapping[str, Measures]) -> Any:
    """Return a figure with a column for each layer: spectra above, gradient norms below."""
    from matplotlib.figure import Figure  # from the plots extra

    figure = Figure(figsize=(3.2 * len(layers), 5.6), layout="constrained")
    columns = figure.subplots(2, len(layers), squeeze=False).T
    for (above, below), (name, figures) in zip(columns, layers.items(), strict=True):
        for matrix, label in _LABELS.items():
            spectrum = torch.as_tensor(figures[f"{matrix}/spectrum"])
            values = spectrum[spectrum > _FLOOR * spectrum[0]].tolist()
            above.plot(range(1, len(values) + 1), values, label=label)
        scale = "log" if any(len(line.get_ydata()) for line in above.lines) else "linear"
        above.set(title=name, xlabel="index", xscale=scale, yscale=scale)
        norms = torch.as_tensor(figures["gradient/norms"])
        below.hist(norms[norms > 0].log10().tolist(), bins=30, color="0.4")
        below.set(xlabel="log₁₀ of a sample's gradient norm")
    columns[0, 0].set_ylabel("eigenvalue")
    columns[0, 1].set_ylabel("samples")
    figure.legend(handles=columns[0, 0].lines, loc="outside upper center", ncols=len(_LABELS))
    return figure
