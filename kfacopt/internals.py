"""The calls of torch's private API. No other file makes any, and importing this one makes none."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

COMPILED_CHILD = "_orig_mod"
"""The child under which `torch.compile` keeps the module."""
FORWARD_METHODS = "forward", "_conv_forward"
"""The methods by which a subclass can change what a built-in layer computes."""
SCALER_STEP = "_maybe_opt_step"
"""The method from which a GradScaler steps an optimizer."""
FSDP1_MARKS = "_fsdp_flattened", "_is_flat_param"
"""The attributes that FSDP1 sets on the parameters that it flattens, and on its flat ones."""
WEIGHT_NORM, SPECTRAL_NORM = "_WeightNorm", "_SpectralNorm"
"""The class names of the parametrizations that `weight_norm` and `spectral_norm` add."""

_TRUSTED = (
    "kfacopt.",
    "torch.distributed.",
    "torch.nn.",
    "torch.utils.",
    "torch._functorch._aot_autograd.",
)
"""The packages whose autograd Functions allow a second backward pass."""


def backward_id() -> int | None:
    """Return a number that differs between backward passes, or None outside one."""
    task: int = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node() -> Node:
    """Return the node whose hook is running. A hook that held its node would keep it alive."""
    return torch._C._current_autograd_node()


def will_accumulate(parameter: Tensor) -> bool:
    """Return whether the running backward pass adds to `parameter.grad`."""
    if not parameter.requires_grad:
        return False
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack:
        # A custom operator runs with autograd's dispatch off, where a leaf has no node.
        for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        node = get_gradient_edge(parameter).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # torch's answer when autograd.grad is about to return this gradient
        return False


def after_backward(callback: Callable[[], None]) -> None:
    """Run the callback when the running backward pass ends. If it raises, that pass raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_custom_function(node: Node) -> bool:
    """Return whether the node's backward is Python that neither we nor torch wrote."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith(_TRUSTED)


def result_shape(node: Node) -> list[int]:
    """Return the shape of the first output of the operation that made the node."""
    return list(node._input_metadata[0].shape)


def saved_argument(node: Node, name: str) -> object:
    """Return an argument of the operation that made the node."""
    return getattr(node, f"_saved_{name}", None)


def is_within_torch_func() -> bool:
    """Return whether `vmap`, `grad` or another such transform is running."""
    return torch._C._are_functorch_transforms_active()


def unmapped(tensor: Tensor) -> Tensor:
    """Return all examples' values of a tensor inside `torch.vmap`. Return any other unchanged."""
    functorch = torch._C._functorch
    return functorch.get_unwrapped(tensor) if functorch.is_batchedtensor(tensor) else tensor


def never_compile_alone(function: Callable[..., Any], like: object = None) -> None:
    """Let dynamo inline the function into a compiled caller, but never compile it by itself.

    Args:
        like: The function that it wraps. `torch.compile(module)` knows by the file of a `forward`
            that it is one of torch's, and then adds a caller, so the wrapper must pass for one too.
    """
    if str(getattr(like, "__module__", "")).startswith("torch.nn."):
        function.__code__ = _with_torch_filename(function.__code__)
    torch._dynamo.eval_frame.skip_code(function.__code__)


@cache
def _with_torch_filename(code: CodeType) -> CodeType:
    return code.replace(co_filename=nn.modules.__file__.replace("__init__", "kfacopt_wrapper"))


def in_selective_checkpoint() -> bool:
    """Return whether a selective checkpoint is running. Its cache serves one backward pass only."""
    names = "_CachingTorchDispatchMode", "_CachedTorchDispatchMode"
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return any(type(mode).__name__ in names for mode in modes)


def running_checkpoint() -> object:
    """Return an object that differs between the runs of checkpoints, or None outside one."""
    if top_hooks := getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None):
        return (top_hooks(True) or [None])[0]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))  # before 2.8
    return next((frame for frame in frames if frame.f_globals is vars(checkpoint)), None)


def version(tensor: Tensor) -> int:
    """Return a count of the tensor's changes in place, other than those by way of `.data`."""
    return tensor._version


def view_base(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this is a view of."""
    return tensor._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's direct buffers that `state_dict()` leaves out."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def replica_or(module: Any) -> Any:
    """Return the DataParallel replica whose `forward` called us, or else the module."""
    caller = sys._getframe(2).f_locals.get("self")
    return caller if type(caller) is type(module) and "_is_replica" in vars(caller) else module


def running_ddp() -> DistributedDataParallel | None:
    """Return the DDP wrapper whose forward is running."""
    return DistributedDataParallel._get_active_ddp_module()


def is_joining(wrapper: DistributedDataParallel) -> bool:
    """Return whether `Join` lets some of the wrapper's ranks stop before the others."""
    return wrapper._join_config.enable


def finish_setup(wrapper: DistributedDataParallel) -> None:
    """Rebuild DDP's buckets now, a collective that it would put off until the next forward."""
    wrapper.reducer._rebuild_buckets()


def composed_modules() -> list[nn.Module]:
    """Return every module that `fully_shard` or another composable API has been applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    return [] if registry is None else list(registry._module_state_mapping)


def local_extent(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the offsets and sizes of this rank's part, as `torch.distributed.checkpoint` does."""
    (chunk,) = dtensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def fill_cpu_generator(generator: torch.Generator, entropy: Callable[[int], bytes]) -> None:
    """Replace all 624 words of the Mersenne Twister's state. A seed would set only 32 bits."""
    state, header, size = generator.get_state(), 24, 624 * 8
    state[header : header + size] = torch.frombuffer(bytearray(entropy(size)), dtype=torch.uint8)
    generator.set_state(state)


def is_compilers_error(error: Exception) -> bool:
    """Return whether `torch.compile` raised this while it compiled, and so before anything ran."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)
