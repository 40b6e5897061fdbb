"""Refuses a `loss_of` that reads the enclosing batch, or that never reads its own example."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt.inputs import leaves_of

_NOT_DATA = "device", "dtype"
_NOT_VALUES = *_NOT_DATA, "shape", "size", "dim", "ndim", "numel", "__len__"

_FIX = "Compute the loss from the argument of loss_of alone, which is a batch of one example."


def checking_reads(loss_of: Callable[[Any], Tensor], batch: Any) -> Callable[[Any], Tensor]:
    """Return `loss_of`, made to raise if its torch operations show either mistake."""

    def checked(example: Any) -> Tensor:
        with _Reads(example, batch) as reads:
            loss = loss_of(example)
        if reads.reads_batch:
            raise ValueError(f"loss_of reads the whole batch, so no bound would hold. {_FIX}")
        is_all_tensors = all(isinstance(x, Tensor | None) for x in leaves_of(example))
        if is_all_tensors and not reads.reads_example:  # a text or a number is read unseen
            raise ValueError(f"loss_of ignores its example, so no bound would hold. {_FIX}")
        return loss

    return checked


class _Reads(TorchFunctionMode):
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
                if id(x) in self._batch:
                    self.reads_batch |= _name(func) not in _NOT_DATA
                elif id(x) in self._example:
                    self.reads_example |= _name(func) not in _NOT_VALUES
        return func(*args, **kwargs)


def _name(func: Any) -> str:
    """Return the name of a function, or of the attribute that it gets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name
