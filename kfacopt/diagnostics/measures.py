"""Computes a report's figures from gradients G, `[N, d]`, and a root R of the curvature H = RᵀR."""

import math

import torch
from torch import Tensor

from kfacopt.devices import in_float64

Measures = dict[str, float | Tensor]

QUANTILES = 0, 0.1, 0.25, 0.5, 0.75, 0.9, 1


def of_matrix(root: Tensor) -> Measures:
    """Return the eigenvalues of `RᵀR` and their summaries. `R Rᵀ` has the same nonzero ones."""
    small = root.T @ root if root.shape[1] <= len(root) else root @ root.T
    spectrum = torch.linalg.eigvalsh(in_float64(small)).flip(0).clamp_min(0)
    trace, top = float(spectrum.sum()), float(spectrum[0])
    return {
        "trace": trace,
        "top": top,
        "frobenius": float(spectrum.norm()),
        "effective_rank": ratio(trace, top),
        "spectrum": spectrum,
    }


def stable_step(values: Measures, batch_size: float) -> float:
    """Return about the longest step that keeps SGD's second moments bounded on Gaussian data."""
    trace, top = float(values["ggn/trace"]), float(values["ggn/top"])
    return ratio(2, (trace + 2 * top) / batch_size + top * (batch_size - 1) / batch_size)


def of_gradients(g: Tensor, root: Tensor, top: float, lr: float, batch_size: int) -> Measures:
    """Return measures of gradients. "other" is the previous sample; `top` is H's top eigenvalue."""
    projected = in_float64(g @ _compact_root(root).T)
    g = in_float64(g)
    squares, curvatures = g.square().sum(1), projected.square().sum(1)
    dots, others = (g * g.roll(1, 0)).sum(1), curvatures.roll(1)
    mean_square = float(g.mean(0).square().sum())
    diversity = ratio(float(squares.mean()), mean_square)
    along = ratio(float(projected.mean(0).square().sum()), mean_square)
    variance, fisher = float(g.var(0).sum()), _compact_root(g) / math.sqrt(len(g))
    return {
        "gradient/norm": math.sqrt(mean_square),
        "gradient/norms": squares.sqrt(),
        "gradient/norm_quantiles": squares.sqrt().quantile(squares.new_tensor(QUANTILES)),
        "gradient/diversity": diversity,
        "gradient/dots": dots,
        "gradient/cosines": _or_zero(dots / (squares * squares.roll(1)).sqrt()),
        "gradient/curvature": along,
        "squared_norms/zero_order": squares,
        "squared_norms/ggn_full": curvatures,
        "squared_norms/fisher_full": torch.cat(
            [(x @ fisher.T).square().sum(1) for x in g.split(256)]
        ),
        "decrease/same": lr * squares - lr**2 * curvatures / 2,
        "decrease/other": lr * dots - lr**2 * others / 2,
        "decrease/same_best": _or_zero(squares**2 / (2 * curvatures)),
        "decrease/other_best": _or_zero(dots**2 / (2 * others)),
        "noise/scale": _noise_scale(g),
        "noise/weighted_scale": _noise_scale(projected),
        "noise/band_yaida": lr * variance / (4 * batch_size),
        "noise/band_bottou": ratio(lr * top * variance, 2 * along * batch_size),
        "step/diversity": ratio(2, top * (1 + (diversity - 1) / batch_size)),
    }


def _compact_root(root: Tensor) -> Tensor:
    """Return a root of `RᵀR` with no more rows than columns, so that work is linear in the rows."""
    return root if len(root) <= root.shape[1] else torch.linalg.qr(root, mode="r").R


def _noise_scale(rows: Tensor) -> float:
    """Return `tr Σ / ‖G‖²` from unbiased estimates. It is infinite if noise may be all there is.

    That is the simple noise scale of McCandlish et al. (2018).
    """
    variance = float(rows.var(0).sum())
    return ratio(variance, max(0, float(rows.mean(0).square().sum()) - variance / len(rows)))


def lyapunov_mismatch(h: Tensor, sigma: Tensor, rank: int) -> float:
    """Return `rank H / erank X`, where `H X + X H = 2Σ`, for block-diagonal `[G, d, d]` inputs.

    X is the covariance at which SGD settles. The result is 1 where Σ is a multiple of H.
    `rank` bounds that of `H + Σ`, within whose range all of this lies.
    """
    cutoff = (1e6 if h.dtype == torch.float64 else 1e3) * torch.finfo(h.dtype).eps
    if 2 * rank < h.shape[2]:
        generator = torch.Generator(h.device).manual_seed(0)
        noise = h.new_empty(h.shape[2], rank + 8).normal_(generator=generator)
        span = torch.linalg.qr(sum((x @ noise / x.norm()).nan_to_num_() for x in (h, sigma))).Q
        h, sigma = (span.mT @ x @ span for x in (h, sigma))
    values, basis = torch.linalg.eigh(in_float64(h))
    values = values * (values > cutoff * values.max())
    sums = values.unsqueeze(1) + values.unsqueeze(2)
    x = torch.where(sums > 0, 2 * (basis.mT @ in_float64(sigma) @ basis) / sums, 0)
    spectrum = torch.linalg.eigvalsh(x)
    return ratio(int(values.count_nonzero()) * float(spectrum.abs().max()), float(spectrum.sum()))


def ratio(x: float, y: float) -> float:
    """Return `x / y` as IEEE 754 does: infinite over zero, and NaN for zero over zero."""
    return x / y if y else x * math.inf


def _or_zero(x: Tensor) -> Tensor:
    """Replace NaN by zero: a sample with no gradient has no direction, and gains nothing."""
    return x.nan_to_num(nan=0, posinf=math.inf)
