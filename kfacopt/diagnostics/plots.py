"""The figure of a report. It needs matplotlib, from the plots extra."""

from collections.abc import Mapping

import torch
from matplotlib.figure import Figure

from kfacopt.diagnostics.measures import Measures

_LABELS = {"ggn": "GGN", "jacobian": "JᵀJ", "fisher": "empirical Fisher"}
_FLOOR = 1e-6
"""Eigenvalues below this share of the largest are rounding error in float32."""


def figure_of(layers: Mapping[str, Measures]) -> Figure:
    """A column for each layer: its spectra above, and its per-sample gradient norms below."""
    figure = Figure(figsize=(3.2 * len(layers), 5.6), layout="constrained")
    columns = figure.subplots(2, len(layers), squeeze=False).T
    for (above, below), (name, own) in zip(columns, layers.items(), strict=True):
        for matrix, label in _LABELS.items():
            spectrum = torch.as_tensor(own[f"{matrix}/spectrum"])
            values = spectrum[spectrum > _FLOOR * spectrum[0]].tolist()
            above.plot(range(1, len(values) + 1), values, label=label)
        scale = "log" if any(len(line.get_ydata()) for line in above.lines) else "linear"
        above.set(title=name, xlabel="index", xscale=scale, yscale=scale)
        norms = torch.as_tensor(own["gradient/norms"])
        below.hist(norms[norms > 0].log10().tolist(), bins=30, color="0.4")
        below.set(xlabel="log₁₀ of a sample's gradient norm")
    columns[0, 0].set_ylabel("eigenvalue")
    columns[0, 1].set_ylabel("samples")
    figure.legend(handles=columns[0, 0].lines, loc="outside upper center", ncols=len(_LABELS))
    return figure
