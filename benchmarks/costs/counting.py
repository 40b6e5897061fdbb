"""Counts what a step asks of a device, and turns that into an estimate of an H100's time."""

import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kfacopt import devices

RATES = {"bfloat16": 600e12, "attention and convolution": 300e12, "tf32": 300e12, "float32": 45e12}
"""Assumed operations a second: a half to two thirds of the peaks in NVIDIA's datasheet."""
BYTES_A_SECOND = 2.5e12
LAUNCH_SECONDS = 4e-6
WAIT_SECONDS = 5e-3
"""For the host to get ahead of the device again."""
EIGH_SECONDS = 13e-3
"""For one matrix of width 1,024, from DASH's timings (arXiv 2602.02016), and as the square."""

_FREE = "empty", "new_empty", "device", "_unsafe_view", "lift_fresh", "_record_function"
_WAITS = "_local_scalar_dense", "_linalg_eigh", "nonzero", "_unique2", "equal"
_OVERWRITES = "copy_", "fill_", "zero_", "random_"
_PICKS = "embedding", "gather", "index", "nll_loss_forward"
_TAKES_ONLY_A_SHAPE = "_like", "new_zeros", "new_ones", "new_full"


@dataclass
class Counts:
    flops: Counter[str] = field(default_factory=Counter)
    launches: int = 0
    waits: int = 0
    seconds: float = 0

    def add(self, kind: str, flops: int, traffic: int) -> None:
        """Add a kernel, which takes the longest of its arithmetic, its bytes and a launch."""
        self.flops[kind] += flops
        self.launches += 1
        self.seconds += max(flops / RATES[kind], traffic / BYTES_A_SECOND, LAUNCH_SECONDS)


class Meter(TorchDispatchMode):
    """Adds each operation to `counts`, and follows the bytes of the tensors made within it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self.bytes, self.peak = Counts(), 0, 0
        self._known: set[int] = set()

    def take(self) -> Counts:
        """Those since the last time."""
        counts, self.counts = self.counts, Counts()
        return counts

    def wait(self) -> None:
        self.counts.waits += 1
        self.counts.seconds += WAIT_SECONDS

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__.split(".")[0]
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        for tensor in outputs:
            if not any(tensor.untyped_storage() is x.untyped_storage() for x in inputs[:2]):
                self._hold(tensor.untyped_storage())
        if func.is_view or name.startswith(_FREE):
            return result
        if name in _WAITS:
            self.wait()
        self.counts.add(
            *_arithmetic(name, args, outputs), _traffic(func, name, args, inputs, outputs)
        )
        if name == "_linalg_eigh":
            self.counts.seconds += EIGH_SECONDS * args[0].numel() / 1024**2
        return result

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.bytes += storage.nbytes()
            self.peak = max(self.peak, self.bytes)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key: int, size: int) -> None:
        self._known.remove(key)
        self.bytes -= size


@contextmanager
def as_on_a_gpu(meter: Meter, kind: type = Tensor, read=Tensor.tolist) -> Iterator[None]:
    """Run the meter, with the CPU treated as an accelerator. `read` stands for `tolist`."""

    def tolist(tensor: Tensor) -> object:
        meter.wait()
        return read(tensor)

    accelerates = patch.object(devices, "CPU", devices.ACCELERATOR)
    with accelerates, patch.object(kind, "tolist", tolist), meter:
        yield


def _tensors(value: object) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def _arithmetic(name: str, args: tuple, outputs: list[Tensor]) -> tuple[str, int]:
    """Only products count. The rest is bound by memory."""
    if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
        left = args[0 if name in ("mm", "bmm") else 1]
        is_tf32 = left.dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32
        kind = "bfloat16" if left.element_size() == 2 else "tf32" if is_tf32 else "float32"
        return kind, 2 * outputs[0].numel() * left.shape[-1]
    if name == "convolution":
        flops = 2 * outputs[0].numel() * math.prod(args[1].shape[1:])
    elif name == "convolution_backward":
        flops = 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[-1][:2])
    elif "scaled_dot_product" in name:  # causal, so half of each product
        flops = (5 if "backward" in name else 2) * args[0].numel() * args[0].shape[-2]
    else:
        return "float32", 0
    return "attention and convolution", flops


def _traffic(func, name: str, args: tuple, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    arguments = zip(func._schema.arguments, args, strict=False)
    changed = _tensors([x for spec, x in arguments if spec.alias_info and spec.alias_info.is_write])
    if name in _OVERWRITES or name.endswith(_TAKES_ONLY_A_SHAPE):
        inputs = inputs[1:]
    elif name in _PICKS:
        inputs = inputs[1:] + outputs

    def size(x: Tensor) -> int:
        steps = zip(x.shape, x.stride(), strict=True)
        return x.element_size() * math.prod(length for length, stride in steps if stride)

    return sum(map(size, inputs + (changed or outputs)))
