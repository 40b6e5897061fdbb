"""Finds the ranks that train a model. It is the one look-up of the process group."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from kfacopt.distributed.ranks import ProcessGroup, Ranks
from kfacopt.distributed.sharding import is_sharded


class Placement:
    """The group that the user gave, else the first that DDP or FSDP2 shows, else all ranks."""

    def __init__(self, group: ProcessGroup | None, model: nn.Module | None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None or a torch.distributed.ProcessGroup that this rank is "
                f"in, not {group!r}."
            )
        self._group = group
        for module in () if model is None else model.modules():
            self.note_wrapper(module)

    @property
    def ranks(self) -> Ranks:
        """Looked up at each use, as the process group may be made later."""
        return Ranks(self._group)

    def note_wrapper(self, module: nn.Module | None) -> None:
        """Take the ranks that DDP averages the gradients over, if this is its wrapper."""
        if self._group is None and isinstance(module, nn.parallel.DistributedDataParallel):
            # The default group stays None, which unlike the group itself can be copied.
            self._group = None if module.process_group is dist.group.WORLD else module.process_group

    def note_shards(self, parameters: Iterable[Any]) -> None:
        """Take the ranks that the parameters are sharded over, if they are."""
        mesh = next((p.device_mesh for p in parameters if is_sharded(p)), None)
        if self._group is not None or mesh is None or mesh.size() == self.ranks.size:
            return
        if mesh.ndim > 1:
            raise ValueError(
                "The model is sharded over a mesh of several dimensions that leaves some ranks "
                "out. Pass process_group= with all the ranks of that mesh."
            )
        self._group = mesh.get_group()
