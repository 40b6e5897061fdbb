"""Decides which ranks share a model.

They are those of `process_group=`, or else those of DDP, or else those of the parameters' mesh.
With none of these in a job of several ranks, it is an error. No collective is used to find out.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from kfacopt.distributed.dtensors import is_sharded, tensor_peers
from kfacopt.distributed.ranks import ALONE, ProcessGroup, Ranks, fingerprint

_UNKNOWN = (
    "This job has {} ranks, and neither DDP, FSDP2 nor process_group= shows which of them share "
    'this model. Pass the DDP wrapper, or process_group="all" if every rank has the model, '
    '"alone" for this rank by itself, or a torch.distributed.ProcessGroup.'
)
_DATA_PARALLEL = (
    "DataParallel runs copies of the model, whose curvature cannot be taken. Use "
    "DistributedDataParallel for that."
)


class Placement:
    """A placement applies the rule to one model. The process group may be made later."""

    def __init__(self, group: ProcessGroup | None, model: nn.Module | None) -> None:
        is_group = dist.is_available() and isinstance(group, dist.ProcessGroup)
        is_word = isinstance(group, str) and group in ("all", "alone")
        if not (is_group or is_word or group is None):
            raise TypeError(
                'process_group must be None, "all", "alone" or a torch.distributed.ProcessGroup '
                f"that this rank is in, not {group!r}."
            )
        self._group = group
        self._peers: Sequence[int] = ()
        """Under tensor parallelism, the ranks of the group that see this one's batch."""
        for module in () if model is None else model.modules():
            self.note_wrapper(module)

    @property
    def ranks(self) -> Ranks:
        """The ranks that share the model. While that is unknown, all ranks are assumed to."""
        if self._group == "alone" or not (dist.is_available() and dist.is_initialized()):
            return ALONE
        group = None if self._group == "all" else self._group
        return Ranks(group, dist.get_world_size(group), dist.get_rank(group))

    @property
    def is_unknown(self) -> bool:
        return self._group is None and self.ranks.size > 1

    def known_ranks(self) -> Ranks:
        """Return `ranks`, or raise if they are unknown."""
        if self.is_unknown:
            raise RuntimeError(_UNKNOWN.format(self.ranks.size))
        return self.ranks

    @property
    def data_rank(self) -> int:
        """The first of the ranks that see this one's batch. It alone counts that batch."""
        return self._peers[0] if self._peers else self.ranks.rank

    @property
    def data_size(self) -> int:
        """How many different batches the ranks see."""
        return self.ranks.size // (len(self._peers) or 1)

    def note_wrapper(self, module: nn.Module | None) -> None:
        """Take the ranks that DDP averages the gradients over, if this is its wrapper."""
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            warnings.warn(_DATA_PARALLEL, RuntimeWarning, stacklevel=2)
        if self._group is None and isinstance(module, DistributedDataParallel):
            # "all" can be copied and pickled, unlike the default group itself.
            group = module.process_group
            self._group = "all" if group is dist.group.WORLD else group

    def note_shards(self, parameters: Iterable[Any], models: Sequence[nn.Module]) -> None:
        """Take the ranks that the parameters are sharded over, if they are."""
        meshes = (p.device_mesh for p in parameters if is_sharded(p))
        if (mesh := max(meshes, key=lambda mesh: mesh.size(), default=None)) is None:
            return
        if self._group is None and mesh.size() == self.ranks.size:
            self._group = "all"
        elif self._group is None and mesh.ndim == 1:
            self._group = mesh.get_group()
        places = self.ranks.group_ranks_of(tensor_peers(models))
        if self._group is None or places is None or mesh.size() > self.ranks.size:
            raise ValueError(
                f"The model is sharded over ranks {mesh.mesh.flatten().tolist()}. Pass "
                "process_group= with all the ranks that train it, along every axis of its mesh."
            )
        self._peers = places


def ranks_sharing(
    model: nn.Module, group: ProcessGroup | None, facts: Mapping[str, object]
) -> Ranks:
    """Return the ranks for one computation. Raise on all if their weights or the facts differ."""
    ranks = Placement(group, model).known_ranks()
    if ranks.size > 1 and (weights := list(model.parameters())):
        facts = {**facts, "the fingerprint of the weights": fingerprint(weights)}
        ranks.agree(facts, 0, weights[0].device)
    return ranks
