"""Parameters and blocks that are alike take their step together, in one set of operations."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kfacopt.distributed.sharding import (
    chunk_of,
    gather_full,
    laid_out_as,
    local_part,
    sharded_like,
)
from kfacopt.estimation.block import CurvatureBlock, State
from kfacopt.estimation.factor import Kronecker
from kfacopt.estimation.scaling import to_unit_mean
from kfacopt.precision import working_dtype, zeros
from kfacopt.preconditioners.effort import Effort
from kfacopt.preconditioners.rounding import round_into

_OWN_SHARE = 0.01


class Subgroup(NamedTuple):
    """Parameters of one group, dtype and device, each with its state, for foreach operations.

    Of sharded parameters, its methods give and take this rank's parts.
    """

    parameters: list[Tensor]
    states: list[State]
    group: dict[str, Any]
    places: Sequence[int]
    """Where each parameter is in the subgroup that this one was selected from."""
    numbers: Sequence[int]
    """Where each is among all of the optimizer's."""
    is_sharded: bool

    def with_gradients(self, wanted: Iterable[bool]) -> "Subgroup":
        """Those of the wanted parameters that have a gradient."""
        at = [i for i, ok in enumerate(wanted) if ok and self.parameters[i].grad is not None]
        states, numbers = [self.states[i] for i in at], [self.numbers[i] for i in at]
        parameters = [self.parameters[i] for i in at]
        return Subgroup(parameters, states, self.group, at, numbers, self.is_sharded)

    def gradients(self) -> list[Tensor]:
        """Those of what is minimised."""
        grads = self.local(self.raw_gradients())
        return list(torch._foreach_neg(grads)) if self.group.get("maximize") else grads

    def raw_gradients(self) -> list[Tensor]:
        """Each `.grad`, laid out as its parameter is."""
        grads = list(map(gradient, self.parameters))
        return list(map(laid_out_as, grads, self.parameters)) if self.is_sharded else grads

    def momenta(self) -> list[Tensor]:
        return self.local([state["momentum"] for state in self.states])

    def nesterov(self, momentum: float, is_updated: bool = False) -> Sequence[Tensor]:
        """Update the running means, unless Adam's step has. The look-ahead is in new tensors."""
        grads, averages = self.gradients(), self.momenta()
        if not is_updated:
            torch._foreach_lerp_(averages, grads, 1 - momentum)
        return torch._foreach_lerp(grads, averages, momentum)

    def local(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(local_part, tensors)) if self.is_sharded else tensors

    def descend(
        self, directions: Sequence[Tensor], size: float = 1.0, scales: Sequence[Tensor] = ()
    ) -> None:
        """Apply decoupled weight decay, then subtract `lr · size · directions · scales`."""
        lr, decay = self.group["lr"], self.group["weight_decay"]
        weights = targets = self.local(self.parameters)
        dtype = working_dtype(weights[0])
        if is_narrow := weights[0].is_floating_point() and weights[0].dtype != dtype:
            weights = [parameter.to(dtype) for parameter in weights]
        if decay:
            torch._foreach_mul_(weights, 1 - lr * decay)
        if scales:
            torch._foreach_addcmul_(weights, list(directions), list(scales), -float(lr) * size)
        else:
            torch._foreach_sub_(weights, list(directions), alpha=lr * size)
        for index, parameter in enumerate(targets if is_narrow else ()):
            keys = self.group["seed"], self.group["step"], self.numbers[index]
            round_into(parameter, weights[index], hash(keys) % 2**63)


Source = Callable[[Subgroup], Sequence[Tensor]]
"""Gives a tensor for each parameter, entry by entry, so that a shard's needs no other shard."""

Direction = Callable[..., Tensor]
"""From a bucket and the `[K·G, O, I]` matrices of each source, to the step's."""

Steps = Iterator[tuple["Bucket", Subgroup, Sequence[Tensor]]]


class Bucket:
    """K blocks of one layout, whose matrices make one tensor `[K·G, O, I]`. It lasts between steps.

    `curvature` is one block with all their groups end to end. It owns the memory, and each member's
    state holds views of it. A member with no gradient or no curvature yet goes through the
    arithmetic as zeros, and is not stepped.

    Args:
        subgroups: The blocks' weights, then their biases.
    """

    def __init__(
        self, blocks: Sequence[CurvatureBlock], subgroups: Sequence[Subgroup], effort: Effort
    ) -> None:
        self.effort = effort
        self.blocks, self.subgroups, self.layer = blocks, subgroups, blocks[0].layer
        self.curvature = copy.copy(blocks[0])
        self.curvature.state, self.curvature.groups = {}, len(blocks) * self.layer.groups
        for key in blocks[0].state_shapes():
            whole = self.curvature.state[key] = torch.cat([block.state[key] for block in blocks])
            for block, view in zip(blocks, whole.chunk(len(blocks)), strict=True):
                block.state[key] = view
        self.norms: Sequence[Tensor] = ()
        """Those of this step's gradients and of the momenta before it, as `measure` gives them."""
        self._selected: dict[int, Subgroup] = {}
        self._roots: tuple[object, Kronecker] | None = None

    @property
    def damping(self) -> float:
        return self.subgroups[0].group["damping"]

    @property
    def selected(self) -> list[Subgroup]:
        return list(self._selected.values())

    def owns_state(self) -> bool:
        """Whether the members still hold its views. Offloading or copying the state ends that."""
        return all(
            block.state[key].untyped_storage() is whole.untyped_storage()
            for key, whole in self.curvature.state.items()
            for block in self.blocks
        )

    def select(self) -> list[Subgroup]:
        """Settle which parameters take this step, and return them."""
        ready = [block.can_step for block in self.blocks]
        subgroups = (subgroup.with_gradients(ready) for subgroup in self.subgroups)
        self._selected = {n: subgroup for n, subgroup in enumerate(subgroups) if subgroup.places}
        return self.selected

    def gather(self, source: Source, are_whole: bool = False) -> Tensor:
        """The matrices of the tensors that `source` gives for the parameters.

        Unless they `are_whole`, those of sharded parameters are gathered from all ranks.
        """
        stacks = {}
        for n, subgroup in self._selected.items():
            tensors = source(subgroup)
            if subgroup.is_sharded and not are_whole:
                tensors = list(map(gather_full, map(sharded_like, tensors, subgroup.parameters)))
            stacks[n] = self._stacked(subgroup, tensors)
        like, count = next(iter(stacks.values())), len(self.blocks)
        parts = [
            stacks[n] if n in stacks else like.new_zeros(count, *subgroup.parameters[0].shape)
            for n, subgroup in enumerate(self.subgroups)
        ]
        return self.layer.pack(parts).flatten(0, 1)

    def scatter(
        self, matrices: Tensor, are_whole: bool = False
    ) -> Iterator[tuple[Subgroup, list[Tensor]]]:
        """The inverse of `gather`: each subgroup that takes the step, with its parts."""
        stacks = self.unpack(matrices)
        for n, subgroup in self._selected.items():
            # A GPU takes a list in one kernel only if it is laid out as the parameters are.
            rows = (stacks[n].contiguous() if len(self.blocks) > 1 else stacks[n]).unbind()
            parts = [rows[i] for i in subgroup.places]
            if subgroup.is_sharded and not are_whole:
                pairs = zip(parts, subgroup.parameters, strict=True)
                parts = [x[chunk_of(p).index].clone() for x, p in pairs]  # views hold the whole
            yield subgroup, parts

    def unpack(self, matrices: Tensor) -> list[Tensor]:
        """`[K, *shape]` for each subgroup."""
        return self.layer.unpack(matrices.unflatten(0, (len(self.blocks), -1)))

    def measure(self) -> None:
        """Set `norms` to two tensors `[K]` on the device. Of stacks, each expert's, as `[K·G]`."""
        parts, axes = [], (1, 2) if self.layer.is_stack else None
        for subgroup in self._selected.values():
            tensors = [*subgroup.raw_gradients(), *(x["momentum"] for x in subgroup.states)]
            if axes or subgroup.is_sharded:
                norms = [gather_full(torch.linalg.vector_norm(x, dim=axes)) for x in tensors]
            else:
                norms = list(torch._foreach_norm(tensors))
            if (count := len(subgroup.places)) < len(self.blocks):
                halves = norms[:count], norms[count:]
                norms = [norm for half in halves for norm in self._stacked(subgroup, half)]
            parts.append(torch.stack(norms))
        self.norms = reduce(torch.hypot, parts).view(2, -1).unbind()

    def roots(self) -> Kronecker:
        """`curvature.roots`, kept until a decomposition or the damping changes."""
        key = float(self.damping), [block.decompositions for block in self.blocks]
        if self._roots is None or self._roots[0] != key:
            self._roots = key, self.curvature.roots(self.damping)
        return self._roots[1]

    def precondition(self, matrices: Tensor) -> Tensor:
        """`[K·G, O, I]` over a power of the curvature, as a new tensor."""
        curvature = self.curvature
        if not curvature.has_scales:
            return curvature.cropped(self.roots().multiply(matrices))
        scales = self.damped_scales(matrices).pow_(-curvature.exponents[0])
        return curvature.scale_in_basis(matrices, scales)

    def damped_scales(self, matrices: Tensor) -> Tensor:
        """What `precondition` divides these matrices by a power of, as a new tensor."""
        curvature = self.curvature
        damped = curvature.spectrum() + self.damping
        if not curvature.has_factors:
            # A diagonal is a few steps old. A token or unit that has come alive since then would
            # take up the layer's whole step, so each entry's own square counts for a little too.
            count = curvature.outputs * curvature.inputs
            damped.add_(to_unit_mean(matrices.square(), count, self.layer), alpha=_OWN_SHARE)
        return damped

    def cached_bytes(self) -> int:
        """The memory held for each member beside its state."""
        roots = () if self._roots is None else self._roots[1]
        held = set(self.curvature.state.values())
        return sum(root.data.nbytes for root in roots if root.data not in held) // len(self.blocks)

    def _stacked(self, subgroup: Subgroup, tensors: Sequence[Tensor]) -> Tensor:
        at = subgroup.places
        parts = dict(zip(at, tensors, strict=True))
        if len(self.blocks) == 1:
            return parts[0].unsqueeze(0)
        absent = parts[at[0]] if len(at) == len(self.blocks) else torch.zeros_like(parts[at[0]])
        return torch.stack([parts.get(i, absent) for i in range(len(self.blocks))])


class Exchange:
    """Runs a rule's arithmetic on each bucket, here. `OwnerExchange` divides it among ranks."""

    def steps(
        self, buckets: Sequence[Bucket], sources: Sequence[Source], direction: Direction
    ) -> Steps:
        """Each subgroup that takes a step here, with this rank's part of it."""
        for bucket in buckets:
            bucket.measure()
            pairs = bucket.scatter(direction(bucket, *map(bucket.gather, sources)))
            yield from ((bucket, *pair) for pair in pairs)

    def takes_part(self, bucket: Bucket) -> bool:
        """Whether `steps` calls the sources for it on this rank."""
        return True

    def share_weights(self, buckets: Sequence[Bucket]) -> None:
        """Send other ranks the weights that were stepped here alone."""

    def total(self, terms: Sequence[Tensor], like: Tensor) -> Tensor:
        """The sum of what all the blocks' holders have worked out."""
        return torch.stack([zeros(like), *(term.to(like.device) for term in terms)]).sum()


def gradient(parameter: Tensor) -> Tensor:
    """The parameter's gradient, dense and in the working precision."""
    grad, dtype = parameter.grad, working_dtype(parameter)
    assert grad is not None
    grad = grad.to_dense() if grad.is_sparse else grad
    return grad if grad.dtype == dtype else grad.to(dtype)
