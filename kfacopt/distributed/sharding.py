"""Parameters that are split over ranks: FSDP2's are supported, other kinds refused."""

import gc
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

_INSTEAD = "Use DistributedDataParallel or FSDP2 (torch.distributed.fsdp.fully_shard)."


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, found without the slow import of that class."""
    return hasattr(tensor, "placements")


def gather_full(tensor: Any) -> Tensor:
    """All of a tensor. For a sharded one this is a collective."""
    result: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return result


def local_part(tensor: Any) -> Tensor:
    """What this rank holds of a tensor, in the same memory."""
    result: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return result


def local_shard(tensor: Tensor, parameter: Any) -> Tensor:
    """This rank's part of a tensor that every rank holds whole. Nothing is sent."""
    if not is_sharded(parameter) or is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, parameter.device_mesh).redistribute(
        placements=parameter.placements
    )


def reshard(models: Sequence[nn.Module]) -> None:
    """Put the shards back in the modules, where a forward left the gathered parameters."""
    modules: list[Any] = [module for model in models for module in model.modules()]
    for module in modules:
        if _is_a(module, "FSDPModule"):
            module.reshard()


def root_of(parameters: Sequence[Tensor]) -> nn.Module | None:
    """The outermost module under FSDP2 that holds all of these shards.

    A parameter does not know its module, so this looks through all live objects.
    """
    if not any(map(is_sharded, parameters)):
        return None
    live = (x for x in gc.get_objects() if issubclass(type(x), nn.Module))
    roots = (x for x in live if _is_a(x, "FSDPModule") and set(parameters) <= set(x.parameters()))
    return max(roots, key=lambda root: len(list(root.modules())), default=None)


def refuse_other_kinds(models: Sequence[nn.Module], parameters: Iterable[Any]) -> None:
    """Raise if a parameter is not its layer's whole matrix, or an FSDP2 shard of it."""
    modules = [module for model in models for module in model.modules()]
    if any(_is_a(module, "FullyShardedDataParallel") for module in modules):
        raise ValueError(f"FSDP1 flattens the layers' parameters, and is not supported. {_INSTEAD}")
    names = {p: name for model in models for name, p in model.named_parameters()}
    under_fsdp2 = {p for m in modules if _is_a(m, "FSDPModule") for p in m.parameters()}
    for parameter in parameters:
        name = repr(names[parameter]) if parameter in names else "a parameter"
        if hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param"):
            raise ValueError(f"FSDP1 has flattened {name}, and is not supported. {_INSTEAD}")
        if hasattr(parameter, "ds_id"):
            raise ValueError(f"DeepSpeed has partitioned {name}, and is not supported. {_INSTEAD}")
        if is_sharded(parameter):
            if parameter.to_local().device.type not in (parameter.device_mesh.device_type, "meta"):
                raise ValueError(
                    f"CPU offloading of {name} is not supported. Leave it out of fully_shard."
                )
            splits = sum(not placement.is_replicate() for placement in parameter.placements)
            if splits > 1 or (parameter in names and parameter not in under_fsdp2):
                raise ValueError(
                    f"Tensor parallelism, which splits {name}, is not supported. {_INSTEAD}"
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
