"""How work is shaped for each kind of device: its precision, and the size of its pieces."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Item = TypeVar("_Item")

BATCH_ELEMENTS = 2**24
"""The most entries in a batch of several items, which bounds its temporary memory."""


class Traits(NamedTuple):
    is_asynchronous: bool
    """Whether operations are queued, so that the host must synchronize to read a value."""
    chunk_elements: int
    """About the most numbers in a chunk of A and B. It is copied when memory is at its peak."""
    bucket_weight: int
    """Buckets of layers are this many times smaller than the bound on temporary memory allows."""
    example_elements: int
    """About the most numbers that DP-SGD makes at once, for the examples that it runs together."""
    tensor_cores: bool
    """Whether products are much quicker in TF32."""
    roots_by_products: bool
    """Whether matrix products give a factor's root sooner than its eigendecomposition does."""
    limits_update_cost: bool
    """Whether a large model's update is cut down where its products would rival the model's."""
    compiles: bool
    """Whether `fused=True` compiles the step."""
    polar_dtype: torch.dtype
    """The precision of `polar`'s products, for float32 matrices."""


CPU = Traits(
    is_asynchronous=False,
    chunk_elements=2**18,
    bucket_weight=16,
    example_elements=2**26,
    tensor_cores=False,
    roots_by_products=False,
    limits_update_cost=True,
    compiles=False,
    polar_dtype=torch.float32,
)
"""Small pieces stay in the cache, and cost little more to start."""

ACCELERATOR = Traits(
    is_asynchronous=True,
    chunk_elements=2**24,
    bucket_weight=1,
    example_elements=2**31,
    tensor_cores=True,
    roots_by_products=True,
    limits_update_cost=False,
    compiles=True,
    polar_dtype=torch.bfloat16,
)
"""On H100s, DASH took 136 ms for roots by products and 2,850 by `eigh` (arXiv 2602.02016)."""


def traits(device: torch.device) -> Traits:
    return CPU if device.type == "cpu" else ACCELERATOR


def batches_by_kind(
    items: Iterable[_Item], kind: Callable[[_Item], Hashable], size: Callable[[_Item], int]
) -> Iterator[list[_Item]]:
    """Yield the items in bounded batches of one kind, in the same order on every rank."""
    by_kind: dict[Hashable, list[_Item]] = {}
    for item in items:
        by_kind.setdefault(kind(item), []).append(item)
    for first, *others in by_kind.values():
        batch, total = [first], size(first)
        for item in others:
            total += size(item)
            if total > BATCH_ELEMENTS:
                yield batch
                batch, total = [], size(item)
            batch.append(item)
        yield batch


def working_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype for statistics and state: the tensor's, but at least float32."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor.dtype
    return torch.promote_types(tensor.dtype, torch.float32)


def in_float64(tensor: Tensor) -> Tensor:
    """Return the tensor in float64: on the CPU if it is on MPS, which has none."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def from_host(numbers: Sequence[float], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the numbers as a tensor on the device, without waiting for a GPU's queue."""
    tensor = torch.tensor(numbers, dtype=dtype, device="cpu")
    return tensor.to(device, non_blocking=device.type == "cuda")  # MPS would read freed memory


def zeros(like: Tensor, *shape: int) -> Tensor:
    """Return zeros on the device of `like`, in its working dtype."""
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


class _PrecisionSwitch:
    """This switch shares torch's process-wide matmul precision among the devices' threads."""

    def __init__(self) -> None:
        self._lock, self._restore = threading.Lock(), ExitStack()
        self._holders: Counter[bool] = Counter()

    def change_holders(self, tf32: bool, change: int) -> None:
        """Add or remove a user of the setting. While any needs exact products, all get them."""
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
        precisions = [(b, b.fp32_precision) for b in backends if b and hasattr(b, "fp32_precision")]
        overall = "highest"
        with suppress(RuntimeError):
            overall = "high" if torch.backends.cuda.matmul.allow_tf32 else overall
        with suppress(RuntimeError):
            overall = torch.get_float32_matmul_precision()
        if not tf32 and overall == "highest" and all(x in ("none", "ieee") for _, x in precisions):
            return
        for backend, precision in precisions:
            self._restore.callback(_restore_precision, backend, precision)
        self._restore.callback(torch.set_float32_matmul_precision, overall)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = tf32


def _restore_precision(backend: Any, precision: str) -> None:
    """Restore a backend's precision. An inherited one stays inherited, to follow later changes."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


_switch = _PrecisionSwitch()
