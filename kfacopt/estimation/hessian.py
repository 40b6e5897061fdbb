"""Losses, described by a square root of their Hessian in the logits.

The root R has `H = R Rᵀ`. The optimizer never sees the targets. What it needs of them, the ignored
positions and each position's weight, is read off the loss's gradient.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from kfacopt.devices import traits, working_dtype

SATURATED = 60.0  # a logit whose probability is 1, even in float64

MAX_EXACT_PASSES = 1024


class MismatchError(ValueError):
    """The loss that was differentiated is not the one that was named. `args[1]` says how."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Hessian:
    """This is the Hessian of the summed loss at some logits."""

    logits: Tensor
    root: Callable[[Tensor], Tensor]
    """A function that multiplies a tensor shaped like the logits by R, and may overwrite it."""
    divisor: Tensor | float
    """What a mean reduction divides the sum by."""
    terms: Tensor | float
    """How many positions a mean is over, each with a loss of its own."""
    ignored: Tensor | None
    """For each position, whether the loss leaves it out."""


def in_slices(
    of_slice: Callable[[Tensor, Tensor], Hessian], logits: Tensor, grad: Tensor, axes: Sequence[int]
) -> Hessian:
    """Return a Hessian that works in slices, as the logits can be a model's largest tensor.

    Args:
        of_slice: Takes logits and their gradient, and keeps no tensor of their size.
        axes: The axes along which the loss may be sliced, which are also the axes of `ignored`.
    """
    most, size = traits(logits.device).chunk_elements, logits.numel()
    if size <= most or not axes:
        return of_slice(logits, grad)
    fitting = (axis for axis in axes if size <= most * logits.shape[axis])
    axis = next(fitting, max(axes, key=logits.size))
    length = max(1, most * logits.shape[axis] // size)
    cut = partial(torch.split, split_size_or_sections=length, dim=axis)
    parts = list(map(of_slice, cut(logits), cut(grad)))

    def root(vector: Tensor) -> Tensor:
        for part, piece in zip(parts, cut(vector), strict=True):
            piece.copy_(part.root(piece))
        return vector

    masks = [part.ignored for part in parts if part.ignored is not None]
    ignored = torch.cat(masks, axes.index(axis)) if masks else None
    divisor, terms = sum(x.divisor for x in parts), sum(x.terms for x in parts)
    return Hessian(logits, root, divisor, terms, ignored)


class Loss(ABC):
    """A loss wraps a torch loss module whose Hessian is known.

    With `literal`, the user's loss is taken to be that module and no more. Without it, the user may
    also have masked or weighted it by hand.
    """

    is_exact: ClassVar[bool] = True
    """Whether `hessian`, which has no target, is the Hessian itself and not a bound on it."""

    def __init__(self, module: Any, class_dim: int | None, literal: bool) -> None:
        self.module, self.class_dim, self.literal = module, class_dim, literal
        self._axes: dict[object, int | None] = {}

    @abstractmethod
    def hessian(self, logits: Tensor, grad: Tensor, source: object) -> Hessian:
        """Return the Hessian where the loss has gradient `grad`. `source` made the logits."""

    @abstractmethod
    def root(self, logits: Tensor, target: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies by R, reduction included, given the target."""

    def settle_axis(self, logits: Tensor, target: Tensor | None) -> None:  # noqa: B027
        """Choose `class_dim` for `root`, if the loss has classes and it was not given."""

    def ignored(self, target: Tensor | None) -> Tensor | None:
        """Return which positions the loss leaves out, if the target says."""
        return None

    def _gradient_change(self, low: Tensor, high: Tensor, target: Tensor) -> Tensor:
        """Return how the gradient, `w · prediction − constant`, changes between two logits.

        Where the prediction goes from 0 to 1 this is w: torch's own account of the reduction,
        weights, smoothing and ignored positions.
        """
        module = copy.deepcopy(self.module).to(low.dtype)
        target = target.to(low.dtype) if target.is_floating_point() else target
        with torch.enable_grad():
            ends = [x.clone().requires_grad_() for x in (low, high)]
            below, above = (torch.autograd.grad(module(x, target).sum(), x)[0] for x in ends)
        return (above - below).nan_to_num_(nan=0).clamp_min_(0)

    def _needs_target(self, option: str, target: Tensor | None) -> None:
        if target is None and getattr(self.module, option) is not None:
            raise ValueError(
                f"With the loss's {option}=, its Hessian depends on the labels. Pass target=."
            )

    def _weights(self, name: str, logits: Tensor) -> Tensor | None:
        weights = getattr(self.module, name)
        return None if weights is None else weights.to(logits)

    def _check_labels(self, implied: Tensor, grad: Tensor, option: str) -> None:
        """Raise unless the labels that were inferred explain `grad`, as weights depend on them."""
        if not self.literal:
            return
        grad = (grad / grad.abs().amax()).to(implied.dtype)
        if torch.cosine_similarity(implied.flatten(), grad.flatten(), dim=0) < 0.995:
            raise ValueError(
                f'With {option}, update="natural" needs hard labels, but the loss\'s gradient is '
                'not that of loss= on hard labels. Use update="normalized", or leave out loss=.'
            )


def curvature_vectors(
    logits: Tensor,
    samples: int | None,
    generator: torch.Generator | None,
    signed: bool = True,
    dtype: torch.dtype | None = None,
) -> Iterator[Tensor]:
    """Yield vectors v like the logits, with `Σ v vᵀ = I` in each sample. `R v` gives the GGN.

    Args:
        samples: The number of random sign vectors, for which that holds in expectation. None is
            exact: a unit vector for each of a sample's outputs, in all samples at once.
        signed: Whether each sample's unit vector gets a random sign. That changes nothing while
            samples stay apart, and cancels their cross terms on average where they mix.
        dtype: By default, the logits' working precision.
    """
    like = logits.new_empty((), dtype=dtype or working_dtype(logits)).expand(logits.shape)
    for _ in range(samples or 0):
        yield random_signs(like, generator).div_(math.sqrt(samples or 1))
    outputs = math.prod(like.shape[1:])
    for index in range(0 if samples else outputs):
        unit = like.new_zeros(len(like), outputs)
        unit[:, index] = random_signs(unit[:, 0], generator) if signed else 1
        yield unit.view(like.shape)


def check_exact_passes(logits: Tensor, what: str, instead: str) -> None:
    if (outputs := math.prod(logits.shape[1:])) > MAX_EXACT_PASSES:
        raise ValueError(
            f"{what} takes a backward pass for each of a sample's {outputs:,} outputs, and the "
            f"limit is {MAX_EXACT_PASSES:,}. {instead}"
        )


def random_signs(like: Tensor, generator: torch.Generator | None) -> Tensor:
    device = like.device if generator is None else generator.device
    bits = torch.randint(2, like.shape, generator=generator, dtype=like.dtype, device=device)
    return bits.to(like).mul_(2).sub_(1)
