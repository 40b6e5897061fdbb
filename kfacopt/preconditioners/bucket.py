"""Matrices that are alike take their step together, in one set of operations."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import reduce
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import zeros
from kfacopt.preconditioners.curvature import Power, State
from kfacopt.preconditioners.matrix import TrainedMatrix
from kfacopt.preconditioners.policy import Treatment
from kfacopt.preconditioners.subgroup import Subgroup

Source = Callable[["Bucket", Subgroup], Sequence[Tensor]]
"""A source gives a tensor for each parameter. It is elementwise, so it works on a shard alone."""

Direction = Callable[["Bucket", Tensor], Tensor]
"""A direction maps a bucket and its source's `[K·G, O, I]` matrices to those of the step."""

Steps = Iterator[tuple["Bucket", Subgroup, Sequence[Tensor]]]


class Bucket:
    """A bucket holds K matrices of one layout and treatment, as one tensor `[K·G, O, I]`.

    It owns the memory of their curvature, and each member's state holds views of that. A member
    with no gradient or no curvature yet goes through the arithmetic as zeros, and is not stepped.

    Args:
        subgroups: The members' weights, then their biases.
    """

    def __init__(
        self, members: Sequence[TrainedMatrix], subgroups: Sequence[Subgroup], treatment: Treatment
    ) -> None:
        self.members, self.subgroups, self.treatment = members, subgroups, treatment
        first = members[0]
        self.layer, self.owner, self.is_held = first.layer, first.owner, first.is_held
        self.group, state = subgroups[0].group, State()
        for key in first.held_shapes():
            whole = state[key] = torch.cat([member.state[key] for member in members])
            for member, view in zip(members, whole.chunk(len(members)), strict=True):
                member.state[key] = view
        self.hold(state)
        self.is_fused = False
        """Whether this step is compiled."""
        self.beta: Any = 0.0
        """This step's coefficient of momentum. It is a tensor while a graph is traced."""
        self.selected: list[Subgroup] = []
        """The parameters that take this step."""
        self.norms: Sequence[Tensor] = ()
        """The norms of this step's gradients and of the momenta before it, set by `measure`."""
        self._positions: list[int] = []

    def hold(self, state: State) -> None:
        """Set the state, and make one preconditioner over all members' concatenated groups."""
        self.state, self.preconditioner = state, copy.copy(self.members[0].preconditioner)
        self.preconditioner.state = state
        self.preconditioner.groups *= len(self.members)

    @property
    def power(self) -> Power:
        return Power(self.group["damping"], *self.treatment.exponents)

    @property
    def form(self) -> Hashable:
        """A key that buckets share if, given tensors of equal shapes, they run the same steps."""
        return self.treatment._replace(reason=""), self.members[0].geometry, len(self.members)

    def owns_state(self) -> bool:
        """Return whether the members still hold its views. Offloading the state ends that."""
        return all(
            member.state[key].untyped_storage() is whole.untyped_storage()
            for key, whole in self.state.items()
            for member in self.members
        )

    def select(self) -> list[Subgroup]:
        """Choose and return the parameters that take this step, and reset their AdamW state."""
        can_step = [member.can_step for member in self.members]
        subgroups = [subgroup.with_gradients(can_step) for subgroup in self.subgroups]
        self._positions = [n for n, subgroup in enumerate(subgroups) if subgroup.places]
        self.selected = [subgroups[n] for n in self._positions]
        for subgroup in self.selected:
            for state in subgroup.states:
                if "second_moment" in state:
                    self._leave_adamw(state)
        return self.selected

    def stack(self, tensors: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return the matrices that are made of a whole tensor for each selected parameter."""
        stacks = dict(zip(self._positions, map(self._stacked, self.selected, tensors), strict=True))
        like, count = tensors[0][0], len(self.members)
        parts = [
            stacks[n] if n in stacks else like.new_zeros(count, *subgroup.parameters[0].shape)
            for n, subgroup in enumerate(self.subgroups)
        ]
        return self.layer.pack(parts).flatten(0, 1)

    def unstack(self, matrices: Tensor) -> Iterator[list[Tensor]]:
        """Yield a tensor for each selected parameter. This is the inverse of `stack`."""
        stacks = self.unpack(matrices)
        for n, subgroup in zip(self._positions, self.selected, strict=True):
            # A GPU takes a list in one kernel only if it is laid out as the parameters are.
            rows = (stacks[n].contiguous() if len(self.members) > 1 else stacks[n]).unbind()
            yield [rows[i] for i in subgroup.places]

    def unpack(self, matrices: Tensor) -> list[Tensor]:
        """Return `[K, *shape]` for each subgroup."""
        return self.layer.unpack(matrices.unflatten(0, (len(self.members), -1)))

    def measure(self) -> None:
        """Set `norms` to two tensors on the device: `[K]`, or `[K·G]` for stacks of experts."""
        parts = []
        for subgroup in self.selected:
            tensors = subgroup.gradients() + subgroup.momenta()
            if self.layer.is_stack:
                norms = [torch.linalg.vector_norm(x, dim=(1, 2)) for x in tensors]
            else:
                norms = list(torch._foreach_norm(tensors))
            if (count := len(subgroup.places)) < len(self.members):
                halves = norms[:count], norms[count:]
                norms = [norm for half in halves for norm in self._stacked(subgroup, half)]
            parts.append(torch.stack(norms))
        self.norms = reduce(torch.hypot, parts).view(2, -1).unbind()

    def _stacked(self, subgroup: Subgroup, tensors: Sequence[Tensor]) -> Tensor:
        if (count := len(self.members)) == 1:
            return tensors[0].unsqueeze(0)
        parts = dict(zip(subgroup.places, tensors, strict=True))
        absent = tensors[0] if len(parts) == count else torch.zeros_like(tensors[0])
        return torch.stack([parts.get(i, absent) for i in range(count)])

    def _leave_adamw(self, state: State) -> None:
        keeps_room = self.members[0].may_need_adamw
        if state["adam_steps"] or not keeps_room:
            if self.preconditioner.true_scale:  # the natural update's momentum is of steps
                state["momentum"].zero_()
            state["adam_steps"] = 0
            state["second_moment"].zero_() if keeps_room else state.pop("second_moment")


class Exchange:
    """This runs a rule's arithmetic on each bucket. `OwnerExchange` divides it among ranks."""

    def steps(self, buckets: Sequence[Bucket], source: Source, direction: Direction) -> Steps:
        """Yield each subgroup that takes a step here, with this rank's part of that step."""
        for bucket in buckets:
            bucket.measure()
            matrices = bucket.stack([source(bucket, subgroup) for subgroup in bucket.selected])
            steps = bucket.unstack(direction(bucket, matrices))
            del matrices
            yield from zip(repeat(bucket), bucket.selected, steps)

    def share_weights(self, buckets: Sequence[Bucket]) -> None:
        """Send other ranks the weights that were stepped here alone."""

    def total(self, terms: Sequence[Tensor], like: Tensor) -> Tensor:
        """Return the sum of the terms, over all ranks if the matrices have owners."""
        return torch.stack([zeros(like), *(term.to(like.device) for term in terms)]).sum()


def gradients(bucket: Bucket, subgroup: Subgroup) -> Sequence[Tensor]:
    """Return the plain gradients. This is the `Source` for a rule without gradient momentum."""
    return subgroup.gradients()
