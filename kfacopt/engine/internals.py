"""Questions about torch's state that only its private API answers. No other file uses that API."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils import _pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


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


def in_selective_checkpoint() -> bool:
    """Whether a selective checkpoint is recording. Its cache serves one backward pass only."""
    modes = _get_current_dispatch_mode_stack()
    return any(type(mode).__name__ == "_CachingTorchDispatchMode" for mode in modes)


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
