"""Counts the kernels that inductor would make of a traced step, without generating any code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import ExternKernelSchedulerNode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from benchmarks.costs.counting import Counts, Meter


class _Counted(Exception):
    """This ends a compilation once its kernels are known."""


def counting_compiler(meter: Meter) -> Callable[..., Callable[..., Any]]:
    """Return a stand-in for `torch.compile`, whose functions add their kernels to the meter."""

    def compile_(forward: Any, **_: object) -> Callable[..., Any]:
        counts = None
        for node in forward.__self__.graph.nodes:
            node.meta.clear()  # or the meter would take the traced tensors for live ones

        def run(*inputs: Any) -> Any:
            nonlocal counts
            counts = counts or _kernels(forward.__self__, inputs)
            total = meter.take()
            result = forward(*inputs)  # for the memory, which is at most that of eager operations
            meter.counts = total
            total.flops.update(counts.flops)
            total.launches += counts.launches
            total.seconds += counts.seconds
            return result

        return run

    return compile_


def _kernels(graph: torch.fx.GraphModule, inputs: Any) -> Counts:
    counts = Counts()

    def count(nodes: list[Any]) -> None:
        for node in nodes:
            if not (traffic := _traffic(node)):
                continue
            kind, flops = "float32", 0
            if isinstance(node, ExternKernelSchedulerNode) and "mm" in str(node.node.op_overload):
                left = node.node.inputs[-2]
                kind = "bfloat16" if left.get_dtype() == torch.bfloat16 else "tf32"
                flops = int(2 * node.node.get_numel() * left.get_size()[-1])
            counts.add(kind, flops, traffic)
        raise _Counted

    with _disable_current_modes(), config.patch(_post_fusion_custom_pass=count):
        with FakeTensorMode():
            fakes = tree_map(
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), inputs
            )
        try:
            compile_fx(graph, fakes)
        except Exception as error:
            if not isinstance(getattr(error, "inner_exception", error), _Counted):
                raise
    return counts


def _traffic(node: Any) -> int:
    """Return a kernel's bytes. Inductor's own figure counts all of a tensor for a slice of it."""
    whole = node.get_read_write_buffers_sizes()
    if isinstance(node, ExternKernelSchedulerNode) or not whole:
        return whole
    reads = {x.name: x for x in node.read_writes.reads if isinstance(x, MemoryDep)}.values()
    is_internal = partial(
        node.scheduler.can_buffer_be_removed_through_fusion,
        fused_node_names=node.get_operation_names(),
    )
    writes = [x for x in node.read_writes.writes if not is_internal(x.name)]
    return min(whole, sum(x.numbytes_hint() for x in (*reads, *writes)))
