"""Parameters that are split over ranks: DTensors are supported, other kinds refused."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from kfacopt import internals

_INSTEAD = "Use DistributedDataParallel or FSDP2 (torch.distributed.fsdp.fully_shard)."


class Shard(NamedTuple):
    """A shard is the part of a tensor that one rank holds."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def index(self) -> tuple[slice, ...]:  # type: ignore[override]
        return tuple(slice(x, x + size) for x, size in zip(self.offsets, self.sizes, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


def shard_of(tensor: Tensor) -> Shard:
    return Shard(*internals.local_extent(tensor))


def is_sharded(tensor: Tensor) -> bool:
    """Return whether the tensor is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "placements")


def is_another_ranks(tensor: Any) -> bool:
    """Return whether another rank pickled this DTensor. Its mesh keeps that rank's coordinate."""
    mesh = tensor.device_mesh
    return int(mesh.mesh[tuple(mesh.get_coordinate())]) != dist.get_rank()


def gather_full(tensor: Any) -> Tensor:
    """Return the whole tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_part(tensor: Any) -> Tensor:
    """Return this rank's part of a tensor, in the same memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def sharded_like(part: Tensor, parameter: Any) -> Tensor:
    """Return the DTensor that has the parameter's layout and `part` as this rank's shard."""
    layout = parameter.device_mesh, parameter.placements
    stride = part.new_empty(parameter.shape, device="meta").stride()
    return type(parameter.data).from_local(part, *layout, shape=parameter.shape, stride=stride)


def local_shard(tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return a tensor that all ranks hold whole, sharded like the parameter. Nothing is sent."""
    if not is_sharded(parameter) or is_sharded(tensor):
        return tensor
    return sharded_like(tensor[shard_of(parameter).index].clone(), parameter)


def laid_out_as(tensor: Any, other: Any) -> Tensor:
    """Return a whole tensor or a DTensor in the layout of `other`. This may be a collective."""
    if not is_sharded(tensor):
        return local_shard(tensor, other)
    placements = other.placements
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)


def fsdp_root(parameters: Collection[Tensor]) -> nn.Module | None:
    """Return the outermost module under FSDP2 that holds all of these parameters."""
    modules = internals.composed_modules() if any(map(is_sharded, parameters)) else []
    roots = (x for x in modules if _is_a(x, "FSDPModule") and {*parameters} <= {*x.parameters()})
    return max(roots, key=lambda root: len(list(root.modules())), default=None)


def _outside_fsdp(models: Sequence[nn.Module]) -> set[Tensor]:
    """Return the sharded parameters that FSDP2 does not manage, so far as these models show."""
    modules = (module for model in models for module in model.modules())
    managed = {p for module in modules if _is_a(module, "FSDPModule") for p in module.parameters()}
    return {p for x in models for p in x.parameters() if is_sharded(p) and p not in managed}


def tensor_peers(models: Sequence[nn.Module]) -> list[int]:
    """Return the global ranks, if any, that split this rank's layers and so see the same batch.

    Under FSDP2, a parameter's mesh has its axes of data up to the first that is not replicated.
    """
    peers, outside = set[int](), _outside_fsdp(models)
    sharded: list[Any] = [p for model in models for p in model.parameters() if is_sharded(p)]
    for p in sharded:
        splits = [not placement.is_replicate() for placement in p.placements]
        mesh, data_axes = p.device_mesh, 0 if p in outside else splits.index(True) + 1
        holds_whole_experts = p.dim() == 3 and p.placements[-1].is_shard(0)
        if data_axes < mesh.ndim and not holds_whole_experts:
            peers.update(mesh.mesh[tuple(mesh.get_coordinate()[:data_axes])].flatten().tolist())
    return sorted(peers)


def reshard(models: Sequence[nn.Module]) -> None:
    """Put the shards back in the modules, where a forward left the gathered parameters."""
    modules: list[Any] = [module for model in models for module in model.modules()]
    for module in modules:
        if _is_a(module, "FSDPModule"):
            module.reshard()


def refuse_other_kinds(models: Sequence[nn.Module], parameters: Iterable[Any]) -> None:
    """Raise if a parameter is not its layer's whole matrix, or a DTensor of it."""
    modules = [module for model in models for module in model.modules()]
    if any(_is_a(module, "FullyShardedDataParallel") for module in modules):
        raise ValueError(f"FSDP1 flattens the layers' parameters, and is not supported. {_INSTEAD}")
    if fsdp_root(_outside_fsdp(models)):
        raise ValueError(
            "The model is only a part of what fully_shard wrapped. Pass the part's parameters, "
            "with the whole as model=."
        )
    names = {p: name for model in models for name, p in model.named_parameters()}
    for parameter in parameters:
        name = repr(names[parameter]) if parameter in names else "a parameter"
        if any(hasattr(parameter, mark) for mark in internals.FSDP1_MARKS):
            raise ValueError(f"FSDP1 has flattened {name}, and is not supported. {_INSTEAD}")
        if hasattr(parameter, "ds_id"):
            raise ValueError(f"DeepSpeed has partitioned {name}, and is not supported. {_INSTEAD}")
        devices = (parameter.device_mesh.device_type, "meta") if is_sharded(parameter) else None
        if devices and parameter.to_local().device.type not in devices:
            raise ValueError(
                f"CPU offloading of {name} is not supported. Leave it out of fully_shard."
            )


def refuse_replacements(
    models: Sequence[nn.Module], old: Iterable[Tensor], new: Collection[Tensor]
) -> None:
    """Raise if what took the place of the optimizer's parameters are flat buffers of no module."""
    known = {parameter for model in models for parameter in model.parameters()}
    shapes = {parameter.shape for parameter in old}
    are_flat = all(p.dim() == 1 for p in new) and any(len(shape) > 1 for shape in shapes)
    if are_flat and any(p not in known and p.shape not in shapes for p in new):
        raise ValueError(
            "The optimizer's parameters were replaced by flattened ones, as DeepSpeed does, which "
            f"is not supported. {_INSTEAD}"
        )


def _is_a(module: nn.Module, class_name: str) -> bool:
    return any(base.__name__ == class_name for base in type(module).__mro__)
