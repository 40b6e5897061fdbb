"""Curvature is computed in full precision, whatever the model's own arithmetic uses."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from kfacopt.devices import traits


def working_dtype(tensor: Tensor) -> torch.dtype:
    """The precision of statistics and state: the tensor's own, but no less than float32."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor.dtype
    return torch.promote_types(tensor.dtype, torch.float32)


def zeros(like: Tensor, *shape: int) -> Tensor:
    """On the device of `like`, in its working precision."""
    return torch.zeros(shape, dtype=working_dtype(like), device=like.device)


@contextmanager
def full_precision(devices: Iterable[torch.device], allow_tf32: bool = False) -> Iterator[None]:
    """Turn off autograd, autocast on these devices, and TF32 or bfloat16 in float32 products.

    Args:
        allow_tf32: Turn TF32 on instead, for a GPU. Its products round their inputs to 11 bits,
            and add in float32.
    """
    places = set(devices)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for kind in {device.type for device in places}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        tf32 = allow_tf32 and any(traits(device).tensor_cores for device in places)
        _switch.change_holders(tf32, 1)
        stack.callback(_switch.change_holders, tf32, -1)
        yield


class _Switch:
    """torch's choice of products holds for the whole process, and each device has a thread."""

    def __init__(self) -> None:
        self._lock, self._restore = threading.Lock(), ExitStack()
        self._holders: Counter[bool] = Counter()

    def change_holders(self, tf32: bool, change: int) -> None:
        """While any holder needs exact products, all get them."""
        with self._lock:
            before = min(+self._holders, default=None)
            self._holders[tf32] += change
            if (wanted := min(+self._holders, default=None)) != before:
                self._restore.close()
                if wanted is not None:
                    self._set(wanted)

    def _set(self, tf32: bool) -> None:
        # torch has one switch for all backends and, since 2.9, one for each. It raises on reading
        # the first when they disagree, and setting the first overwrites the others.
        backends = torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul", None)
        own = [(b, b.fp32_precision) for b in backends if b and hasattr(b, "fp32_precision")]
        overall = "highest"
        with suppress(RuntimeError):
            overall = torch.get_float32_matmul_precision()
        if not tf32 and overall == "highest" and all(x in ("none", "ieee") for _, x in own):
            return
        for backend, precision in own:
            self._restore.callback(_put_back, backend, precision)
        self._restore.callback(torch.set_float32_matmul_precision, overall)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = tf32


def _put_back(backend: Any, precision: str) -> None:
    """A value that was inherited is left to be inherited, so that it follows later changes."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


_switch = _Switch()
