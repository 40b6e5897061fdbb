"""Refuses a `loss_of` that reads the enclosing batch, or that never reads its own example."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt.containers import leaves_of, map_leaves

_FIX = "Compute the loss from the argument of loss_of alone, which is a batch of one example."


def checking_reads(loss_of: Callable[[Any], Tensor], batch: Any) -> Callable[[Any], Tensor]:
    """Return `loss_of`, made to raise where either mistake shows."""

    def checked(example: Any) -> Tensor:
        with _Reads(example, batch) as reads:
            loss = loss_of(example)
        if reads.reads_batch:
            raise ValueError(f"loss_of reads the whole batch, so no bound would hold. {_FIX}")
        is_suspect = not reads.reads_example and getattr(loss, "requires_grad", False)
        if is_suspect and _runs_without(loss_of, example):
            raise ValueError(f"loss_of ignores its example, so no bound would hold. {_FIX}")
        return loss

    return checked


class _Reads(TorchFunctionMode):
    """Notes whether any torch function is given one of the example's or the batch's tensors."""

    def __init__(self, example: Any, batch: Any) -> None:
        super().__init__()
        self._example, self._batch = (
            {id(x): x for x in leaves_of(value) if isinstance(x, Tensor)}
            for value in (example, batch)
        )
        self.reads_example = self.reads_batch = False

    def __torch_function__(
        self,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            for x in argument if type(argument) in (list, tuple) else [argument]:
                self.reads_example |= id(x) in self._example
                self.reads_batch |= id(x) in self._batch and not _gets_device_or_dtype(func)
        return func(*args, **kwargs)


def _gets_device_or_dtype(func: Any) -> bool:
    return getattr(getattr(func, "__self__", None), "__name__", "") in ("device", "dtype")


class _Unreadable:
    """Any use of it raises."""

    __bool__ = __eq__ = __repr__ = None  # type: ignore[assignment]


def _runs_without(loss_of: Callable[[Any], Tensor], example: Any) -> bool:
    """Whether `loss_of` runs with nothing in the example. torch does not see a text being read."""
    try:
        with torch.no_grad():
            loss_of(map_leaves(lambda _: _Unreadable(), example))
    except Exception:
        return False
    return True
