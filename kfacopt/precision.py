"""Curvature is computed in full precision, whatever the model's own arithmetic uses."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The precision of statistics and state: the tensor's own, but no less than float32."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor.dtype
    return torch.promote_types(tensor.dtype, torch.float32)


def zeros(like: Tensor, *shape: int) -> Tensor:
    """On the device of `like`, in its working precision."""
    return torch.zeros(shape, dtype=working_dtype(like), device=like.device)


@contextmanager
def full_precision(devices: Iterable[torch.device]) -> Iterator[None]:
    """Turn off autograd, autocast on these devices, and TF32 or bfloat16 in float32 products."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for kind in {device.type for device in devices}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        _exact_products(stack)
        yield


def _exact_products(stack: ExitStack) -> None:
    # torch has one switch for all backends and, since 2.9, one for each. It raises on reading the
    # first when they disagree, and setting the first overwrites the others.
    backends: list[Any] = [
        torch.backends.cuda.matmul,
        getattr(torch.backends.mkldnn, "matmul", None),
    ]
    reduced = [b for b in backends if getattr(b, "fp32_precision", "none") not in ("none", "ieee")]
    overall = "highest"
    with suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    if not reduced and overall == "highest":
        return
    for backend in backends:
        if hasattr(backend, "fp32_precision"):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    stack.callback(torch.set_float32_matmul_precision, overall)
    torch.set_float32_matmul_precision("highest")
