"""Whiten the momentum half-way, orthogonalise it, and whiten it again.

With K-FAC's factors this is GO-MUON (Che, 2026), with Shampoo's it is Mousse (2026), and with none
it is Muon (Jordan et al., 2024).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from kfacopt.estimation.block import BareBlock, CurvatureBlock, State, Visibility
from kfacopt.layers.discovery import Block
from kfacopt.layers.roles import Role
from kfacopt.preconditioners import tables
from kfacopt.preconditioners.bucket import Bucket, Exchange, Subgroup
from kfacopt.preconditioners.effort import SMALL_MODEL, Effort, choose_effort
from kfacopt.preconditioners.polar import bands, inverse_root, polar, scaled_inverse_root
from kfacopt.preconditioners.rule import UpdateRule

EXPONENT = 0.25
"""The power of the curvature that each whitening divides by."""

TOKEN_CAP = 3.2
"""The most that a token's embedding moves, as a root mean square over `lr`. It is about Adam's."""

MOMENTUM_WARM_UP = 200
"""The steps over which a momentum that starts low grows to the others'."""

_MEMORIES = 10, 1000
"""Those of Adam's two moments, in steps."""

_TABLES = Role.EMBEDDING, Role.TABLE


@dataclass(frozen=True)
class Orthogonal(UpdateRule):
    """`W(polar(W(M)))` for a hidden matrix, where W divides by a root of the curvature.

    The factors carry what is steady in the curvature, and `polar` mends what they miss. The rows
    of a head or an embedding are classes, whose sizes mean something, so those take no `polar`.
    Vectors take AdamW's step. Unless `max_factor_dim` is given, W has to pay for itself.
    """

    head_exponent: float

    is_approximate = finds_weights = shards = True

    def blocks(
        self, roles: Mapping[Block, Role], state: Mapping[Tensor, State]
    ) -> list[CurvatureBlock]:
        hidden = sum(math.prod(b.layer.shape) for b, role in roles.items() if role is Role.HIDDEN)
        chooses = self.max_factor_dim is None
        optional = {Role.EMBEDDING: chooses, Role.HIDDEN: chooses and hidden > SMALL_MODEL}

        def kept(block: Block, role: Role) -> CurvatureBlock:
            is_optional, own = optional.get(role, False), state[block.layer.parameters[0]]
            if own.get("offered") and "role" in own:
                # Both depend on what is frozen and what has been called, which a resume may change.
                role, is_optional = list(Role)[own["role"]], own.get("optional", False)
            extras: State = {"role": list(Role).index(role), "optional": is_optional}
            matrices = block.layer.groups if block.layer.is_stack else 1
            extras |= {"rows": 0.0, "mean_rows": 0.0, "gradient_norms": (matrices, 3)}
            extras["visibility"] = int(block.is_found)
            if chooses and role in _TABLES:
                extras |= tables.new_state(block.layer.shape[2])
            kind = BareBlock if chooses and role in (Role.ADAPTER, Role.TABLE) else self.kind
            return self._block(kind, block, role, state, extras)

        return [kept(block, role) for block, role in roles.items() if role is not Role.VECTOR]

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        if role is Role.HEAD:
            return self.head_exponent, self.head_exponent
        if role in _TABLES:  # both whitenings at once, as nothing comes between them
            return 2 * EXPONENT, 2 * EXPONENT
        # The long side is multiplied once, by the square of its root.
        _, outputs, inputs = block.layer.shape
        return (2 * EXPONENT, EXPONENT) if outputs > inputs else (EXPONENT, 2 * EXPONENT)

    def effort(self, block: CurvatureBlock) -> Effort:
        return choose_effort(block)

    def note_rows(self, block: CurvatureBlock, rows: float) -> None:
        mean, rows = block.state["mean_rows"], rows / block.separate_layers
        block.state["mean_rows"] = (mean + rows) / 2 if mean else rows

    def adopt_rows(self, block: CurvatureBlock) -> None:
        block.state["rows"] = block.state["mean_rows"]

    def seek(self, block: CurvatureBlock) -> bool:
        kinds = {type(layer).__module__ for layer in block.block.layers}
        is_ours = all(kind.startswith("kfacopt.") for kind in kinds)  # a user's reads its module
        if is_new := is_ours and block.visibility is Visibility.CALLED:
            block.state["visibility"] = int(Visibility.SOUGHT)
        return is_new

    def note_unseen(self, block: CurvatureBlock, is_fused: bool) -> None:
        is_idle = block.layer.is_bare and not is_fused
        block.state["visibility"] = int(Visibility.UNMULTIPLIED if is_idle else Visibility.OPAQUE)

    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        row_wise = [b for b in buckets if b.curvature.role in _TABLES and not b.effort.whitens]
        if row_wise:
            tables.step(row_wise, exchange)
        others = [bucket for bucket in buckets if bucket not in row_wise]
        warming = {x.parameters[0] for b in others if b.effort.warms_momentum for x in b.selected}
        for _, subgroup, steps in exchange.steps(
            others, [partial(_momentum, warming)], _sized_step
        ):
            subgroup.descend(steps)


def _sized_step(bucket: Bucket, momentum: Tensor) -> Tensor:
    is_banded = bucket.effort.height and not bucket.effort.whitens
    return _banded_step(bucket, momentum) if is_banded else _whole_step(bucket, momentum)


def _momentum(warming: set[Tensor], subgroup: Subgroup) -> Sequence[Tensor]:
    """Nesterov's momentum, with the coefficient β₁². For those `warming` it rises there from β₁⁴.

    A matrix does best with half of Adam's memory, so AdamW's β₁ suits both it and the vectors.
    """
    left = max(0.0, 1 - subgroup.group["step"] / MOMENTUM_WARM_UP)
    power = 2 + 2 * left if subgroup.parameters[0] in warming else 2
    return subgroup.nesterov(subgroup.group["momentum"] ** power)


def _whole_step(bucket: Bucket, momentum: Tensor) -> Tensor:
    """`[K·G, O, I]`: the direction that suits the bucket's role, at the size that it has earned."""
    role = bucket.curvature.role
    is_classes = role is Role.HEAD or role in _TABLES
    direction = bucket.precondition(momentum) if is_classes else _orthogonalised(bucket, momentum)
    units = len(bucket.blocks), bucket.layer.units, -1
    parts, momentum_parts = direction.unflatten(0, units), momentum.unflatten(0, units)
    lengths = (vector_norm(x, dim=(2, 3, 4)) for x in (parts, momentum_parts))
    own, plain = (x[..., None, None, None] for x in _coefficients(bucket, *lengths))
    parts.mul_(own).addcmul_(momentum_parts, plain)
    return cap_tokens(direction) if role in _TABLES else direction


def _banded_step(bucket: Bucket, momentum: Tensor) -> Tensor:
    """`_whole_step` where W is absent, with all but two products on the small Gram matrices."""
    assert bucket.effort.height
    parts = bands(momentum, bucket.effort.height)
    gram = parts.bmm(parts.mT)
    root = scaled_inverse_root(gram)
    units = len(bucket.blocks), bucket.layer.units, -1
    squares = root.bmm(gram).mul_(root), gram.diagonal(dim1=1, dim2=2)
    own, plain = _coefficients(bucket, *(x.reshape(units).sum(2).sqrt_() for x in squares))
    mixing = root.unflatten(0, units).mul_(own[..., None, None, None])
    mixing.diagonal(dim1=3, dim2=4).add_(plain[..., None, None])
    return bucket.curvature.cropped(root.bmm(parts).view(len(momentum), -1, parts.shape[2]))


def _coefficients(
    bucket: Bucket, lengths: Tensor, momentum_lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """What multiplies the direction and the momentum, given their `[K, units]` lengths."""
    norms = bucket.curvature.state["gradient_norms"]
    by_matrix = momentum_lengths.view(len(norms), -1)  # each expert slows down on its own
    shares = _mixture(norms, bucket.gradient_norms(), vector_norm(by_matrix, dim=1))
    entries = math.prod(bucket.layer.shape) / bucket.layer.units
    size = bucket.effort.step_rms * math.sqrt(entries)
    both = reciprocal_(torch.stack([lengths, momentum_lengths]))
    own, plain = both.mul_(shares.view(2, len(lengths), -1)).mul_(size)
    return own, plain


def _mixture(norms: Tensor, gradient: Tensor, momentum: Tensor) -> Tensor:
    """Slow the step down as its gradient vanishes, as Adam's slows down.

    Past a perfect fit, a step that kept its size would grow the logits without end. One that kept
    its direction would go on raising the gradient's weakest directions, which by then tell the
    training samples apart and nothing more.

    The step's size is `e = min(1, 2 · fast mean / slow mean)`. As e falls to 3/4, the step turns to
    the momentum itself, but only while that is as long as the gradient. Where the problem is
    ill-conditioned such steps oscillate, which shortens the momentum and brings the orthogonal
    direction back. A gradient of zero counts for nothing and takes no step.

    Args:
        norms: `[K, 3]`, updated in place: the count of gradients, and two means of their norms.
        gradient: Its `[K]` norms, as `momentum` holds the momentum's.

    Returns:
        `[2, K]`: the shares of the orthogonal direction and of the momentum, each at full size.
    """
    count, fast, slow = norms.unbind(1)
    seen = gradient != 0
    count += seen
    for mean, memory in zip((fast, slow), _MEMORIES, strict=True):
        mean.lerp_(gradient, seen / count.clamp(1, memory))
    size = (fast / slow).mul_(2).clamp_max_(1)
    steady = (momentum / gradient).square_().sub_(0.5).clamp_(0, 0.5)
    plain = torch.rsub(size, 1).clamp_max_(0.25).mul_(steady).mul_(8).mul_(size)
    return torch.stack([size - plain, plain]).where(seen, 0)


def _orthogonalised(bucket: Bucket, momentum: Tensor) -> Tensor:
    """The step up to its length, `[K·G, O, I]`, as a new tensor."""
    curvature, height = bucket.curvature, bucket.effort.height
    if not bucket.effort.whitens:
        return polar(momentum, height)
    if curvature.has_scales:
        # The polar factor turns with its matrix, so it can be taken in the eigenbasis.
        scales = bucket.damped_scales(momentum).pow_(-EXPONENT)
        whitened = curvature.eigenbasis().multiply(momentum) * scales
        step = curvature.eigenbasis(inverse=True).multiply(polar(whitened, height).mul_(scales))
        return curvature.cropped(step)
    # For M no taller than wide and roots S and L, the step is `S Q (S M L²)`, where Q is the
    # inverse root of `(S M L²)(S M)ᵀ`.
    tall, roots = curvature.exponents[0] > EXPONENT, bucket.roots()
    short, long = roots[::-1] if tall else roots
    padded = roots.padded(momentum)
    half = short.multiply(padded if tall else padded.mT).mT
    whole = long.multiply(half)
    if height is not None:
        step = short.multiply(polar(whole, height, partner=half).mT)
        return curvature.cropped(step if tall else step.mT)
    mixing = short.multiply(inverse_root(whole.bmm(half.mT)))
    return curvature.cropped(whole.mT.bmm(mixing) if tall else mixing.mT.bmm(whole))


def cap_tokens(direction: Tensor, size: float = 1.0) -> Tensor:
    """Clip each token's step to `TOKEN_CAP`, in place.

    Without that, a batch's few tokens would share a step that is sized for the whole table.
    """
    cap = TOKEN_CAP * math.sqrt(direction.shape[1]) / size
    tokens = torch.linalg.vector_norm(direction, dim=1, keepdim=True)
    return direction.mul_(cap / tokens.clamp_min_(cap))


def reciprocal_(lengths: Tensor) -> Tensor:
    """`1 / lengths` in place, but zero where a length is zero."""
    return lengths.reciprocal_().nan_to_num_(nan=math.nan, posinf=0)
