"""How far a matrix steps: further while its gradient agrees with itself, less as that vanishes.

    share = clamp(share + RATE · (sign⟨g, m⟩ − THRESHOLD), 0, 1)
    P     = M / (its column's mean square / that of all columns + FLOOR)^BALANCE
    step  = lr · min(1, SLACK · ‖M‖ / √v) · (size · D / rms(D) + LONGER · share · P / rms(P))

for the gradient g, the momentum m before it, Nesterov's momentum M, the running mean v of ‖g‖², and
the update's direction D. The manual's "The orthogonal update" gives each constant's reason.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket
from kfacopt.preconditioners.curvature import State
from kfacopt.preconditioners.policy import STEP_RMS

RATE, THRESHOLD = 0.05, 0.5
"""The share grows if over three steps in four agree, as in delta-bar-delta (Jacobs, 1988).

Only the sign counts, because noise makes the cosine small even where a direction lasts.
"""

LONGER = 1.5
BALANCE, FLOOR = 0.75, 1e-4
"""Without these, the inputs of the largest scale would take all of the longer step."""

SLACK = 16
MEMORY = 1000
"""The number of steps that v averages over, as Adam's second moment does."""

TOKEN_CAP = 3.2
"""The most that a token's embedding moves, as a root mean square over `lr`. It is about Adam's."""

NEGLIGIBLE = 1e-6
"""An entry of M below this share of M's root mean square is no more than rounding error."""


def new_state(layer: Layer) -> State:
    """Return a matrix's `extras`: for each matrix or expert, a count of gradients, v and share."""
    return {"history": (layer.separate_layers, 3)}


def sized(bucket: Bucket, direction: Tensor, momentum: Tensor) -> Tensor:
    """Turn the direction into the step over `lr`, in place. Both are `[K·G, O, I]`, as M is."""
    units = len(bucket.members) * bucket.layer.units, -1
    parts, momentum_parts = direction.unflatten(0, units), momentum.unflatten(0, units)
    if bucket.treatment.is_flipped:
        parts, momentum_parts = parts.mT, momentum_parts.mT
    squares = momentum_parts.square()
    columns = squares.sum(2, keepdim=True)
    totals = _total(columns)
    free_entries = _keep_masked_entries(parts, squares, totals)
    history = bucket.state["history"]
    # A matrix's units, such as a convolution's groups, have one history and lengths of their own.
    by_matrix = totals.view(len(history), -1)
    whole = by_matrix if by_matrix.shape[1] == 1 else by_matrix.sum(1)
    squared_scale, share = _scale_and_share(history, bucket.norms, whole.flatten(), bucket.beta)
    # The length of a step whose free entries have a root mean square of `scale / SLACK`.
    wanted = free_entries.view_as(by_matrix).mul_(squared_scale.unsqueeze(1)).sqrt_()
    of_momentum = _balance(columns, totals).mul_((wanted * share.unsqueeze(1)).view_as(totals))
    of_direction = wanted.view_as(totals).div_(vector_norm(parts, dim=(1, 2, 3), keepdim=True))
    parts.mul_(of_direction.nan_to_num_(0, 0).mul_(SLACK * bucket.treatment.step_rms))
    parts.addcmul_(momentum_parts, of_momentum.nan_to_num_(0, 0), value=SLACK * LONGER)
    if isinstance(bucket.layer, Embedding):
        _cap_tokens(direction, max(1, bucket.treatment.step_rms / STEP_RMS[Role.EMBEDDING]))
    return direction


def _balance(columns: Tensor, totals: Tensor) -> Tensor:
    """Return what multiplies M's columns to give `P / ‖P‖`, from their sums of squares."""
    scales = (columns / totals).add_(FLOOR / columns.shape[3]).pow_(-BALANCE)
    return scales.mul_(_total(columns.mul_(scales).mul_(scales)).rsqrt_())


def _total(parts: Tensor) -> Tensor:
    return parts.sum((1, 2, 3), keepdim=True)


def _keep_masked_entries(parts: Tensor, squares: Tensor, totals: Tensor) -> Tensor:
    """Zero the step's entries that have no momentum, in place, and count the others.

    People prune and freeze by masking gradients, but whitening and `polar` fill every entry. The
    cut is gradual, so that the result does not depend on whether rounding left an exact zero.

    Args:
        squares: Those of M's entries, which this overwrites. `totals` has each unit's sum of them.
    """
    limits = torch.finfo(totals.dtype)
    least = totals * (NEGLIGIBLE**2 / math.prod(squares.shape[1:]))
    is_free = squares.div_(least.clamp_(limits.tiny, limits.max)).clamp_max_(1)
    parts.mul_(is_free)
    return _total(is_free)


def _scale_and_share(
    history: Tensor, norms: Sequence[Tensor], nesterov_square: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Update the `[K, 3]` history from the `[K]` norms of g and m, and M's squared norms.

    A gradient of zero, or one whose square overflows, counts for nothing and takes no step.

    Returns:
        `min(1 / SLACK, ‖M‖ / √v)²`, and the share.
    """
    (gradient, before), (count, mean_square, share) = norms, history.unbind(1)
    gradient_square = gradient.square().nan_to_num_(0, 0)
    seen = gradient_square.sign()
    mean_square.lerp_(gradient_square, seen / count.add_(seen).clamp(1, MEMORY))
    # M = (1 − β²) g + β² m, so the law of cosines gives ⟨g, m⟩ without a pass over them.
    rest = nesterov_square - (1 - beta**2) ** 2 * gradient_square
    # Where there is no momentum, the division leaves a sign of 0.
    agreement = rest.div_(beta**4 * before).sub_(before).nan_to_num_(0, 0, 0).sign_()
    share.addcmul_(agreement.sub_(THRESHOLD), seen, value=RATE).clamp_(0, 1)
    return (nesterov_square / mean_square).clamp_max_(SLACK**-2).mul_(seen), share


def _cap_tokens(direction: Tensor, gain: float) -> None:
    """Clip each token's step to `TOKEN_CAP` times the gain that its table has, in place.

    Without that, a batch's few tokens would share a step that is sized for the whole table.
    """
    cap = TOKEN_CAP * gain * math.sqrt(direction.shape[1])
    direction.mul_(cap / vector_norm(direction, dim=1, keepdim=True).clamp_min_(cap))
