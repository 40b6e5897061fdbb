"""Whiten the momentum half-way, orthogonalise it, and whiten it again.

With K-FAC's factors this is GO-MUON (Che, 2026), with Shampoo's it is Mousse (2026), and with none
it is Muon (Jordan et al., 2024). `step_size.py` says how far that direction is followed.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from kfacopt.estimation.block import BareBlock, CurvatureBlock, State, Visibility
from kfacopt.estimation.structure import has_vocabulary
from kfacopt.layers.discovery import Block
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role, role_by_type
from kfacopt.preconditioners import step_size, tables
from kfacopt.preconditioners.bucket import Bucket, Exchange, Subgroup
from kfacopt.preconditioners.effort import SMALL_MODEL, Effort, choose_effort
from kfacopt.preconditioners.polar import inverse_root, polar
from kfacopt.preconditioners.rule import UpdateRule

EXPONENT = 0.25
"""The power of the curvature that each whitening divides by."""

MOMENTUM_WARM_UP = 200
"""The steps over which a momentum that starts low grows to the others'."""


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
        self,
        blocks: Sequence[Block],
        state: Mapping[Tensor, State],
        given_roles: Mapping[Tensor, Role],
        adapters: Collection[Tensor],
    ) -> list[CurvatureBlock]:
        matrices = [block for block in blocks if role_by_type(block) is not Role.ADAMW]
        layers = (block.layer for block in matrices if block.layer.weight not in adapters)
        size = sum(math.prod(layer.shape) for layer in layers if not has_vocabulary(layer))
        chooses = self.max_factor_dim is None

        def kept(block: Block) -> CurvatureBlock:
            layer, weight = block.layer, block.layer.parameters[0]
            is_table = isinstance(layer, Embedding)
            choices = {
                "optional": chooses and (is_table or size > SMALL_MODEL),
                "is_adapter": weight in adapters,
            }
            if state[weight].get("offered"):
                # Both depend on what is frozen and what has been called, which a resume may change.
                choices = {key: state[weight].get(key, value) for key, value in choices.items()}
            extras: State = choices | {"rows": 0.0, "mean_rows": 0.0, "is_head": False}
            extras |= {"has_role": False, "is_flipped": False, "visibility": int(block.is_found)}
            extras |= step_size.new_state(layer)
            if chooses and is_table:
                extras |= tables.new_state(layer.shape[2])
            kind = BareBlock if chooses and choices["is_adapter"] else self.kind
            curvature = self._block(kind, block, state, extras)
            by_type = Role.HIDDEN if choices["is_adapter"] else role_by_type(block)
            curvature.fixed_role = given_roles.get(weight, by_type)
            self.adopt_role(curvature)
            return curvature

        return list(map(kept, matrices))

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        if role is Role.HEAD:
            return self.head_exponent, self.head_exponent
        if role is Role.EMBEDDING:  # both whitenings at once, as nothing comes between them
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
        if row_wise := [bucket for bucket in buckets if bucket.effort.is_row_wise]:
            tables.step(row_wise, exchange)
        others = [bucket for bucket in buckets if not bucket.effort.is_row_wise]
        betas = {x.parameters[0]: _beta(bucket) for bucket in others for x in bucket.selected}

        def momentum(subgroup: Subgroup) -> Sequence[Tensor]:
            return subgroup.nesterov(betas[subgroup.parameters[0]])

        for _, subgroup, steps in exchange.steps(others, [momentum], _step):
            subgroup.descend(steps)


def _beta(bucket: Bucket) -> float:
    """Return the momentum's coefficient: β₁², or while it warms up, as little as β₁⁴.

    A matrix does best with half of Adam's memory, so AdamW's β₁ suits both it and the vectors.
    """
    group = bucket.subgroups[0].group
    left = max(0.0, 1 - group["step"] / MOMENTUM_WARM_UP) * bucket.effort.warms_momentum
    return group["momentum"] ** (2 + 2 * left)


def _step(bucket: Bucket, momentum: Tensor) -> Tensor:
    if bucket.effort.role is Role.HIDDEN:
        direction = _orthogonalised(bucket, momentum)
    elif bucket.effort.whitens:
        direction = bucket.precondition(momentum)
    else:
        direction = _balanced(momentum, bucket.damping)
    return step_size.sized(bucket, direction, momentum, _beta(bucket))


def _balanced(momentum: Tensor, damping: float) -> Tensor:
    """`W(W(M))` for a head without factors: its rows' mean squares stand in for BB."""
    squares = momentum.square().mean(2, keepdim=True)
    relative = squares.div_(squares.mean(1, keepdim=True)).nan_to_num_(0, 0)
    return momentum * relative.add_(damping).rsqrt_()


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
