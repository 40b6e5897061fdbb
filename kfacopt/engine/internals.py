"""Questions about torch's state that only its private API answers. No other file uses that API."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._dynamo import config as dynamo_config
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils import _pytree, checkpoint
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.hooks import RemovableHandle

_Function = TypeVar("_Function", bound=Callable[..., Any])

TRACES_HOOKS = torch.__version__ >= "2.11"
"""Whether `torch.compile` is known to have all that the traced hooks need."""

_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)

_TRUSTED = (
    "kfacopt.",
    "torch.distributed.",
    "torch.nn.",
    "torch.utils.",
    "torch._functorch._aot_autograd.",
)


def backward_id() -> int | None:
    """A number that differs between backward passes, or None outside one."""
    task: int = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node() -> Node:
    """The node whose hook is running. A hook that held its node itself would keep it alive."""
    return torch._C._current_autograd_node()


def will_accumulate(parameter: Tensor) -> bool:
    """Whether the running backward pass adds to `parameter.grad`."""
    if not parameter.requires_grad:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(get_gradient_edge(parameter).node))
    except RuntimeError:  # torch's answer when autograd.grad is about to return this gradient
        return False


def is_transformed() -> bool:
    """Whether the running code is being traced, exported or transformed by `torch.func`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._get_tracing_state() is not None
        or torch._C._are_functorch_transforms_active()
    )


def is_traced_for_others() -> bool:
    """Within `torch.compile`'s tracer, whether that is for an export or for `torch.func`."""
    return _is_exporting() or torch._C._are_functorch_transforms_active()


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    return bool(_tracer().export)


def _tracer() -> Any:
    return InstructionTranslator.current_tx()


def trace_notes() -> dict[object, Any]:
    """A place that lasts for one attempt to trace one graph."""
    notes: dict[object, Any] = vars(_tracer().output).setdefault("kfacopt_notes", {})
    return notes


def trace_may_break() -> bool:
    """False under `fullgraph=True`."""
    return not _tracer().one_graph


def is_tracing_main_graph() -> bool:
    """False within a checkpoint or `torch.cond`, where traced code may change no object."""
    return bool(_tracer().output.is_root_tracer())


def let_backward_repeat() -> None:
    """Keep the backward of the graph being traced from overwriting what was saved for it.

    torch's own switch for that would also turn off its check, in graphs that do overwrite.
    """
    from torch._functorch._aot_autograd import graph_compile

    output = _tracer().output
    if "call_user_compiler" not in vars(output):
        donate_none: Any = patch.object(
            graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []
        )
        output.call_user_compiler = donate_none(output.call_user_compiler)


def never_compiled_alone(function: _Function) -> _Function:
    """It is traced as part of a caller that is, and otherwise runs as it stands."""
    skip_code(function.__code__)
    return function


def called_after_graph(function: _Function) -> _Function:
    """Traced calls of it are made when the graph has run. It can take tensors and constants."""
    dynamo_config.reorderable_logging_functions.add(function)
    return function


def keep_calls_after_graph() -> None:
    """For the function that is being traced. torch keeps only those of the outermost one."""
    _tracer().output.current_tx.debug_locals = _tracer().debug_locals


def renumber(handle: RemovableHandle) -> RemovableHandle:
    """Give a module's first or last hook the same number each time: compiled code checks it."""
    hooks: Any = handle.hooks_dict_ref()
    is_first, number = (
        next(iter(hooks)) == handle.id,
        next(n for n in count(-1, -1) if n not in hooks),
    )
    for table in (hooks, *(reference() for reference in handle.extra_dict_ref)):
        if handle.id in table:
            table[number] = table.pop(handle.id)
    hooks.move_to_end(number, last=not is_first)
    handle.id = number
    return handle


@contextmanager
def autograd_restored() -> Iterator[None]:
    """Undo a custom operator's way of running below autograd."""
    keys: Any = torch._C.DispatchKey
    with ExitStack() as stack:
        for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def is_custom_function(node: Node) -> bool:
    """Whether its backward is Python that neither we nor torch wrote."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith(_TRUSTED)


def is_fused(node: Node) -> bool:
    """Whether it is a custom Function or operator, whose operations do not show."""
    return is_custom_function(node) or "CppNode" in node.name()


@contextmanager
def backward_wrapped(node: Node, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have autograd call `wrapper(backward, node, *gradients)` for a custom Function's node."""
    methods = {name: getattr(type(node), name, None) for name in ("apply", "apply_boxed")}
    fresh = [name for name, method in methods.items() if method and name not in vars(node)]
    try:
        vars(node).update({name: partial(wrapper, methods[name], node) for name in fresh})
        yield
    finally:
        for name in fresh:
            vars(node).pop(name, None)


def version(tensor: Tensor) -> int:
    """A count of its changes in place, other than those by way of `.data`."""
    return tensor._version


def in_selective_checkpoint() -> bool:
    """Whether a selective checkpoint is running. Its cache serves one backward pass only."""
    names = "_CachingTorchDispatchMode", "_CachedTorchDispatchMode"
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__name__ in names for mode in modes)


def saved_tensors_hook() -> object:
    """What packs the tensors that autograd saves now. Each run of a checkpoint has its own.

    Where torch is too old to tell, the innermost checkpoint's stack frame stands for it.
    """
    if _top_hooks is not None:
        return (_top_hooks(True) or [None])[0]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in frames if frame.f_globals is vars(checkpoint)), None)


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that are on."""
    return torch.overrides._get_current_function_mode_stack()


def is_torchs_own(function: object) -> bool:
    """Whether it is a function or a method of torch's, and no operator from `torch.ops`."""
    module = getattr(function, "__module__", None) or "torch"
    return module.startswith("torch") and not module.startswith("torch._ops")


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this is a view of."""
    return tensor._base


def is_mapped(value: object) -> bool:
    """Whether it is a tensor from within `torch.vmap`."""
    return isinstance(value, Tensor) and torch._C._functorch.is_batchedtensor(value)


def unmapped(tensor: Tensor) -> Tensor:
    """All examples' values, if it is from within `torch.vmap`."""
    return torch._C._functorch.get_unwrapped(tensor) if is_mapped(tensor) else tensor


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own buffers that `state_dict()` leaves out."""
    return {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def result_shape(node: Node, number: int) -> list[int]:
    """That of an output of the operation that made the node."""
    return list(node._input_metadata[number].shape)


def saved_argument(node: Node, name: str) -> object:
    """An argument of the operation that made the node."""
    return getattr(node, f"_saved_{name}", None)


def after_backward(callback: Callable[[], None]) -> None:
    """Call this when the running backward pass has ended. Its error is that pass's error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_wrapper() -> nn.parallel.DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def is_joining(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether `Join` lets some of the wrapper's ranks stop before the others."""
    return wrapper._join_config.enable


def finish_setup(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Make now the collective that DDP would put off until the forward after its first backward."""
    wrapper.reducer._rebuild_buckets()


def world_store() -> Any:
    """The key-value store of all ranks. torch 2.6 has no `ProcessGroup.get_group_store`."""
    return torch.distributed.distributed_c10d._get_default_store()


def fill_cpu_generator(generator: torch.Generator, entropy: Callable[[int], bytes]) -> None:
    """Replace all 624 words of the Mersenne Twister's state. A seed would set only 32 bits."""
    state, header, size = generator.get_state(), 24, 624 * 8
    state[header : header + size] = torch.frombuffer(bytearray(entropy(size)), dtype=torch.uint8)
    generator.set_state(state)


def flatten(value: object) -> tuple[list[Any], Any]:
    """The leaves of nested containers, and the layout that `unflatten` takes."""
    return _pytree.tree_flatten(value)


def unflatten(leaves: Iterable[object], layout: Any) -> Any:
    return _pytree.tree_unflatten(leaves, layout)
