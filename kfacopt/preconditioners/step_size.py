"""How far a matrix steps: further while its gradient agrees with itself, less as that vanishes.

    share = clamp(share + RATE · (sign⟨g, m⟩ − THRESHOLD), 0, 1)
    step  = lr · min(1, SLACK · ‖M‖ / √v) · (size · D / rms(D) + LONGER · share · M / rms(M))

for the gradient g, the momentum m before it, Nesterov's momentum M, the running mean v of ‖g‖², and
the update's direction D. The manual's "The orthogonal update" gives each constant's reason.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kfacopt.estimation.block import State
from kfacopt.layers.base import Layer
from kfacopt.layers.embedding import Embedding
from kfacopt.preconditioners.bucket import Bucket

RATE, THRESHOLD = 0.05, 0.5
"""The share grows while three steps in four agree, as in delta-bar-delta (Jacobs, 1988).

Only the sign counts, because noise makes the cosine small even where a direction lasts.
"""

LONGER = 1.5
SLACK = 16
MEMORY = 1000
"""That of v, in steps, as for Adam's second moment."""

TOKEN_CAP = 3.2
"""The most that a token's embedding moves, as a root mean square over `lr`. It is about Adam's."""

NEGLIGIBLE = 1e-6
"""An entry of M below this share of M's root mean square is no more than rounding error."""


def new_state(layer: Layer) -> State:
    """Return a block's `extras`: for each matrix or expert, its count of gradients, v and share."""
    return {"history": (layer.groups if layer.is_stack else 1, 3)}


def sized(bucket: Bucket, direction: Tensor, momentum: Tensor, beta: float) -> Tensor:
    """Turn the direction into the step over `lr`, in place. Both are `[K·G, O, I]`, as M is."""
    units = len(bucket.blocks) * bucket.layer.units, -1
    parts, momentum_parts = direction.unflatten(0, units), momentum.unflatten(0, units)
    momentum_lengths = lengths(momentum_parts)
    free_entries = keep_masked_entries(parts, momentum_parts, momentum_lengths)
    history = bucket.curvature.state["history"]
    # A matrix's units have one history, and lengths of their own.
    of_units = momentum_lengths.view(len(history), -1)
    whole = of_units if of_units.shape[1] == 1 else vector_norm(of_units, dim=1)
    squared_scale, share = _scale_and_share(history, bucket.norms, whole.flatten(), beta)
    wanted = free_entries.view_as(of_units).mul_(squared_scale.unsqueeze(1)).sqrt_()
    of_momentum = (wanted * share.unsqueeze(1)).div_(of_units).nan_to_num_(0, 0)
    of_direction = wanted.view_as(free_entries).div_(lengths(parts)).nan_to_num_(0, 0)
    parts.mul_(of_direction.mul_(SLACK * bucket.effort.step_rms))
    parts.addcmul_(momentum_parts, of_momentum.view_as(free_entries), value=SLACK * LONGER)
    return cap_tokens(direction) if isinstance(bucket.layer, Embedding) else direction


def lengths(parts: Tensor) -> Tensor:
    """Return the norms of `[units, G, O, I]` as `[units, 1, 1, 1]`."""
    return vector_norm(parts, dim=(1, 2, 3), keepdim=True)


def keep_masked_entries(parts: Tensor, momentum: Tensor, momentum_lengths: Tensor) -> Tensor:
    """Zero the step's entries that have no momentum, in place, and count the others.

    People prune and freeze by masking gradients, but whitening and `polar` fill every entry. The
    cut is gradual, so that the result does not depend on whether rounding left an exact zero.
    """
    least = momentum_lengths * (NEGLIGIBLE / math.sqrt(math.prod(momentum.shape[1:])))
    least.clamp_min_(torch.finfo(least.dtype).tiny)
    is_free = momentum.abs().div_(least).clamp_max_(1)
    parts.mul_(is_free)
    return is_free.sum((1, 2, 3), keepdim=True)


def _scale_and_share(
    history: Tensor, norms: Sequence[Tensor], nesterov: Tensor, beta: float
) -> tuple[Tensor, Tensor]:
    """Update the `[K, 3]` history from the `[K]` norms of g, m and M.

    A gradient of zero, or one whose square overflows, counts for nothing and takes no step.

    Returns:
        `min(1 / SLACK, ‖M‖ / √v)²`, and the share.
    """
    (gradient, before), (count, mean_square, share) = norms, history.unbind(1)
    of_gradient, of_nesterov = gradient.square().nan_to_num_(0, 0), nesterov.square()
    seen = of_gradient.sign()
    mean_square.lerp_(of_gradient, seen / count.add_(seen).clamp(1, MEMORY))
    # M = (1 − β²) g + β² m, so the law of cosines gives ⟨g, m⟩ without a pass over them.
    cross = of_nesterov.sub(of_gradient, alpha=(1 - beta**2) ** 2)
    cross.addcmul_(before, before, value=-(beta**4))
    agreement = cross.div_(before).nan_to_num_(0, 0, 0).sign_()
    share.addcmul_(agreement.sub_(THRESHOLD), seen, value=RATE * (beta > 0)).clamp_(0, 1)
    return of_nesterov.div_(mean_square).clamp_max_(SLACK**-2).mul_(seen), share


def cap_tokens(direction: Tensor) -> Tensor:
    """Clip each token's step to `TOKEN_CAP`, in place.

    Without that, a batch's few tokens would share a step that is sized for the whole table.
    """
    cap = TOKEN_CAP * math.sqrt(direction.shape[1])
    return direction.mul_(cap / vector_norm(direction, dim=1, keepdim=True).clamp_min_(cap))
