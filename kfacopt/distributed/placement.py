"""Finds the ranks that train a model. It is the one look-up of the process group."""

import time
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from kfacopt.distributed.ranks import ALONE, ProcessGroup, Ranks, fingerprint
from kfacopt.distributed.sharding import is_sharded, tensor_peers
from kfacopt.engine import internals

PATIENCE = 5.0
"""Seconds to wait for ranks that may hold the same gradients, and would just have averaged them."""

_meetings: Counter[int] = Counter()


class Placement:
    """The group that the user gave, else the first that DDP or FSDP2 shows, else as in `settle`."""

    _is_known = _is_alone = False
    _peers: Sequence[int] = ()
    """Under tensor parallelism, the ranks of the group that see this one's batch."""

    def __init__(self, group: ProcessGroup | None, model: nn.Module | None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None or a torch.distributed.ProcessGroup that this rank is "
                f"in, not {group!r}."
            )
        self._group, self._is_known = group, group is not None
        for module in () if model is None else model.modules():
            self.note_wrapper(module)

    @property
    def ranks(self) -> Ranks:
        """Looked up at each use, as the process group may be made later."""
        if self._is_alone or not (dist.is_available() and dist.is_initialized()):
            return ALONE
        return Ranks(self._group, dist.get_world_size(self._group), dist.get_rank(self._group))

    @property
    def data_rank(self) -> int:
        """The first of the ranks that see this one's batch. It alone counts that batch."""
        return self._peers[0] if self._peers else self.ranks.rank

    @property
    def data_size(self) -> int:
        """How many different batches the ranks see."""
        return self.ranks.size // (len(self._peers) or 1)

    @property
    def is_open(self) -> bool:
        """Whether there are other ranks, and no sign yet that they train this model."""
        return not self._is_known and self.ranks.size > 1

    def take_as_known(self) -> None:
        self._is_known, self._is_alone = True, False

    def settle(self, gradients: Iterable[Tensor]) -> str | None:
        """Take all ranks if all hold these very gradients, and none if no other does.

        Other ranks may never come, so this takes no collective. Returns a warning, if one is due.
        """
        if not self.is_open:
            return None
        size = self.ranks.size
        if (holders := _count_holders(fingerprint(gradients), size)) == size:
            self.take_as_known()
            return None
        if holders > 1:
            raise RuntimeError(
                f"{holders} of the {size} ranks hold this rank's gradients, and the optimizer "
                "cannot tell which. Pass process_group= with the ranks that train this model."
            )
        self._is_alone = True
        return (
            f"No other rank showed this rank's gradients within {PATIENCE:g} s, so it keeps its "
            "curvature to itself, as a pipeline stage should. Pass process_group= with the ranks "
            "that train this model, or with this one alone."
        )

    def note_wrapper(self, module: nn.Module | None) -> None:
        """Take the ranks that DDP averages the gradients over, if this is its wrapper."""
        if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
            warnings.warn(
                "nn.DataParallel runs copies of the model, which the optimizer cannot see, so its "
                "layers will take AdamW steps. Use DistributedDataParallel.",
                RuntimeWarning,
                stacklevel=4,
            )
        if self._group is None and isinstance(module, nn.parallel.DistributedDataParallel):
            self.take_as_known()
            # The default group stays None, which unlike the group itself can be copied.
            self._group = None if module.process_group is dist.group.WORLD else module.process_group

    def note_shards(self, parameters: Iterable[Any]) -> None:
        """Take the ranks that the parameters are sharded over, if they are."""
        meshes = (p.device_mesh for p in parameters if is_sharded(p))
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        if mesh is not None:
            self.take_as_known()
        if self._group is not None or mesh is None or mesh.size() == self.ranks.size:
            return
        if mesh.ndim > 1:
            raise ValueError(
                "The model is sharded over a mesh of several dimensions that leaves some ranks "
                "out. Pass process_group= with all the ranks of that mesh."
            )
        self._group = mesh.get_group()

    def note_tensor_parallelism(
        self, models: Sequence[nn.Module], parameters: Iterable[Any]
    ) -> None:
        peers = tensor_peers(models, parameters)
        if (places := self.ranks.places_of(peers) if peers else ()) is None:
            raise ValueError(
                f"Ranks {peers} split this model's layers, but are not all in process_group. Pass "
                "all the ranks that train the model, along every axis of its mesh."
            )
        self._peers = places


def _count_holders(value: int, size: int) -> int:
    """How many ranks come with this value, by way of the store. Those in time get one count."""
    _meetings[value] += 1
    store, key = internals.world_store(), f"kfacopt/{value}/{_meetings[value]}"
    count = arrival = store.add(key, 1)
    deadline = time.monotonic() + PATIENCE
    while count < size and time.monotonic() < deadline:
        time.sleep(0.01)
        count = store.add(key, 0)
    if (count := int(store.compare_set(f"{key}/count", "", str(count)))) < arrival:
        raise RuntimeError(
            f"Another rank held this rank's gradients over {PATIENCE:g} s ago and went on alone, "
            "so their weights would drift apart. Pass process_group= with the ranks that train "
            "this model."
        )
    return count
