"""Whiten the momentum half-way, orthogonalise it, and whiten it again.

With K-FAC's factors this is GO-MUON (Che, 2026), with Shampoo's it is Mousse (2026), and with none
it is Muon (Jordan et al., 2024).
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kfacopt.curvature.block import CurvatureBlock, State
from kfacopt.layers.discovery import Block
from kfacopt.layers.roles import Role
from kfacopt.preconditioners.bucket import Bucket
from kfacopt.preconditioners.normalized import Normalized, damped_scales
from kfacopt.preconditioners.polar import inverse_root, polar

EXPONENT = 0.25
"""The power of the curvature that each whitening divides by."""

STEP_RMS = {Role.HIDDEN: 0.7, Role.HEAD: 0.7, Role.EMBEDDING: 2.8}
"""The root mean square of a step, in units of `lr`, set so that AdamW's `lr` suits."""


@dataclass(frozen=True)
class Orthogonal(Normalized):
    """`W(polar(W(M)))` for a hidden matrix, where W divides by a root of the curvature.

    The factors carry what is steady in the curvature, and `polar` mends what they miss. The rows
    of a head or an embedding are classes, whose sizes mean something, so those take the normalized
    step. Vectors take AdamW's.
    """

    momentum_power = 2
    """It does best with half of Adam's memory, so that AdamW's β₁ suits both it and the vectors."""

    @property
    def grafted(self) -> bool:
        return False

    def curvature(self, block: Block, role: Role, state: State) -> CurvatureBlock | None:
        return None if role is Role.VECTOR else super().curvature(block, role, state)

    def exponents(self, block: Block, role: Role) -> Sequence[float]:
        if role is Role.HEAD:
            return super().exponents(block, role)
        if role is Role.EMBEDDING:  # both whitenings at once, as nothing comes between them
            return 2 * EXPONENT, 2 * EXPONENT
        # The long side is multiplied once, by the square of its root.
        _, outputs, inputs = block.layer.shape
        return (2 * EXPONENT, EXPONENT) if outputs > inputs else (EXPONENT, 2 * EXPONENT)

    def step_rms(self, role: Role) -> float:
        return STEP_RMS[role]

    def direction(self, bucket: Bucket, momentum: Tensor) -> Tensor:
        curvature = bucket.curvature
        if curvature.role is not Role.HIDDEN:
            return super().direction(bucket, momentum)
        if curvature.has_scales:
            # The polar factor turns with its matrix, so it can be taken in the eigenbasis.
            scales = damped_scales(bucket, momentum).pow_(-EXPONENT)
            whitened = curvature.eigenbasis().multiply(momentum) * scales
            step = curvature.eigenbasis(inverse=True).multiply(polar(whitened).mul_(scales))
            return curvature.cropped(step)
        # For M no taller than wide and roots S and L, the step is `S Q (S M L²)`, where Q is the
        # inverse root of `(S M L²)(S M)ᵀ`.
        tall, roots = curvature.exponents[0] > EXPONENT, bucket.roots()
        short, long = roots[::-1] if tall else roots
        half = short.multiply(momentum if tall else momentum.mT).mT
        whole = long.multiply(half)[..., : half.shape[2]]
        mixing = short.multiply(inverse_root(whole.bmm(half.mT)))
        return curvature.cropped(whole.mT.bmm(mixing) if tall else mixing.mT.bmm(whole))
