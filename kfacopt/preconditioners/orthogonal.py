"""The main rule: whiten the momentum half-way, orthogonalise it, and whiten it again.

With K-FAC's factors this is GO-MUON (Che, 2026), with Shampoo's it is Mousse (2026), and with none
it is Muon (Jordan et al., 2024). `step_size.py` says how far that direction is followed.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from kfacopt.devices import traits
from kfacopt.estimation.factor import has_vocabulary
from kfacopt.layers.discovery import WeightMatrix
from kfacopt.layers.embedding import Embedding
from kfacopt.layers.roles import Role, role_by_type
from kfacopt.preconditioners import fused, step_size, tables
from kfacopt.preconditioners.bucket import Bucket, Exchange
from kfacopt.preconditioners.curvature import Eigenbasis, Preconditioner, Roots, State
from kfacopt.preconditioners.matrix import TrainedMatrix
from kfacopt.preconditioners.polar import in_polar_dtype, inverse_root, polar
from kfacopt.preconditioners.policy import SMALL_MODEL, Treatment, choose_treatment
from kfacopt.preconditioners.rule import UpdateRule
from kfacopt.preconditioners.subgroup import Subgroup

EXPONENT = 0.25
"""The power of the curvature that each whitening divides by."""

GGN_EXPONENT = 0.75
"""A head's power of the GGN. So high a power of the empirical Fisher would be unstable."""

MOMENTUM_WARM_UP = 200
"""The number of steps over which a momentum that warms up grows to its full value."""


@dataclass(frozen=True)
class Orthogonal(UpdateRule):
    """A hidden matrix steps along `W(polar(W(M)))`, where W divides by a root of the curvature.

    The factors carry what is steady in the curvature, and `polar` mends what they miss. The rows
    of a head or an embedding are classes, whose sizes mean something, so those take `W(W(M))`.
    Vectors take AdamW's step. Unless `max_factor_dim` is given, W has to pay for itself.
    """

    takes_polar: ClassVar[bool] = True

    def matrices(
        self,
        candidates: Sequence[WeightMatrix],
        state: Mapping[Tensor, State],
        given_roles: Mapping[Tensor, Role],
        adapters: Collection[Tensor],
    ) -> list[TrainedMatrix]:
        candidates = [x for x in candidates if role_by_type(x) is not Role.ADAMW]
        layers = (x.layer for x in candidates if x.layer.weight not in adapters)
        size = sum(math.prod(layer.shape) for layer in layers if not has_vocabulary(layer))
        chooses = self.max_factor_dim is None

        def trained_matrix(weights: WeightMatrix) -> TrainedMatrix:
            layer, weight = weights.layer, weights.layer.parameters[0]
            saved, is_table = state[weight], isinstance(layer, Embedding)
            is_costly = size > SMALL_MODEL and traits(weight.device).limits_update_cost
            is_optional, is_adapter = chooses and (is_table or is_costly), weight in adapters
            if saved.get("offered"):
                # A resume may change the device, what is frozen, and what has been called.
                is_optional = saved.get("optional", is_optional)
                is_adapter = saved.get("is_adapter", is_adapter)
            extras = step_size.new_state(layer)
            if chooses and is_table:
                extras |= tables.new_state(layer.shape[2])
            if chooses and is_adapter:
                preconditioner = Preconditioner(layer, {}, saved, False)
            elif self.optimizer == "KFAC":
                preconditioner = Roots(layer, self.sides(layer), saved, False)
            else:
                preconditioner = Eigenbasis(layer, self.sides(layer), saved, False, has_scales=True)
            role = given_roles.get(weight, Role.HIDDEN if is_adapter else role_by_type(weights))
            return TrainedMatrix(weights, preconditioner, role, is_optional, is_adapter, extras)

        return list(map(trained_matrix, candidates))

    def treatment(self, matrix: TrainedMatrix) -> Treatment:
        return choose_treatment(matrix)._replace(exponents=self.exponents(matrix))

    def exponents(self, matrix: TrainedMatrix) -> tuple[float, float]:
        """Return the powers of BB and of AA that `bucket.preconditioner.apply` divides by."""
        if matrix.role is Role.HIDDEN and self.takes_polar:
            # The long side is multiplied once, by the square of its root.
            _, outputs, inputs = matrix.layer.shape
            return (2 * EXPONENT, EXPONENT) if outputs > inputs else (EXPONENT, 2 * EXPONENT)
        # Both whitenings are done at once, as nothing comes between them.
        is_high = self.has_ggn and matrix.role is not Role.EMBEDDING
        exponent = GGN_EXPONENT if is_high else 2 * EXPONENT
        return exponent, exponent

    def step(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        if row_wise := [bucket for bucket in buckets if bucket.treatment.is_row_wise]:
            tables.step(row_wise, exchange)
        others = [bucket for bucket in buckets if not bucket.treatment.is_row_wise]
        for bucket in others:
            bucket.beta = _beta(bucket)
        whole = [bucket for bucket in others if bucket.is_fused and fused.can_move(bucket)]
        for bucket in whole:
            fused.call(self._move_alone, bucket, moves=True)
        self._move([bucket for bucket in others if bucket not in whole], exchange)

    def direction(self, bucket: Bucket, momentum: Tensor) -> Tensor:
        """Return the step up to its length, as a new tensor. Both are `[K·G, O, I]`."""
        if bucket.treatment.role is Role.HIDDEN and self.takes_polar:
            return _orthogonalised(bucket, momentum)
        if bucket.treatment.whitens:
            return bucket.preconditioner.apply(momentum, bucket.power)
        return _balanced(momentum, bucket.power.damping)

    def _move(self, buckets: Sequence[Bucket], exchange: Exchange) -> None:
        for _, subgroup, steps in exchange.steps(buckets, _momentum, self._sized_step):
            subgroup.descend(steps)

    def _move_alone(self, bucket: Bucket) -> None:
        self._move([bucket], Exchange())

    def _sized_step(self, bucket: Bucket, momentum: Tensor) -> Tensor:
        if bucket.is_fused:
            return fused.call(self._sized_step, bucket, momentum)
        return step_size.sized(bucket, self.direction(bucket, momentum), momentum)


class Normalized(Orthogonal):
    """This is the main rule without `polar`, so a hidden matrix takes a head's direction."""

    takes_polar = False


def _momentum(bucket: Bucket, subgroup: Subgroup) -> Sequence[Tensor]:
    return subgroup.nesterov(bucket.beta)


def _beta(bucket: Bucket) -> float:
    """Return the momentum's coefficient: β₁², or while it warms up, as little as β₁⁴.

    A matrix does best with half of Adam's memory, so AdamW's β₁ suits both it and the vectors.
    """
    left = max(0.0, 1 - bucket.group["step"] / MOMENTUM_WARM_UP) * bucket.treatment.warms_momentum
    return bucket.group["momentum"] ** (2 + 2 * left)


def _balanced(momentum: Tensor, damping: float) -> Tensor:
    """Return `W(W(M))` for a matrix without factors. Its rows' mean squares stand in for BB."""
    squares = momentum.square().mean(2, keepdim=True)
    relative = squares.div_(squares.mean(1, keepdim=True)).nan_to_num_(0, 0)
    return momentum * relative.add_(damping).rsqrt_()


def _orthogonalised(bucket: Bucket, momentum: Tensor) -> Tensor:
    curvature, treatment, height = bucket.preconditioner, bucket.treatment, bucket.treatment.height
    if not treatment.whitens:
        return polar(momentum, height)
    if isinstance(curvature, Eigenbasis):
        # The polar factor turns with its matrix, so it can be taken in the eigenbasis.
        scales = curvature.damped(momentum, bucket.power.damping).pow_(-EXPONENT)
        whitened = curvature.basis().multiply(momentum) * scales
        step = curvature.basis(inverse=True).multiply(polar(whitened, height).mul_(scales))
        return curvature.cropped(step)
    # For M no taller than wide and roots S and L, the step is `S Q (S M L²)`, where Q is the
    # inverse root of `(S M L²)(S M)ᵀ`.
    assert isinstance(curvature, Roots)
    tall, roots = treatment.exponents[0] > EXPONENT, curvature.roots
    short, long = roots[::-1] if tall else roots
    padded = roots.padded(momentum)
    half = short.multiply(padded if tall else padded.mT).mT
    whole = long.multiply(half)
    if height is not None:
        step = short.multiply(polar(whole, height, partner=half).mT)
        return curvature.cropped(step if tall else step.mT)
    whole, half = in_polar_dtype(whole), in_polar_dtype(half)
    mixing = in_polar_dtype(short.multiply(inverse_root(whole.bmm(half.mT)).to(momentum.dtype)))
    step = whole.mT.bmm(mixing) if tall else mixing.mT.bmm(whole)
    return curvature.cropped(step).to(momentum.dtype)
