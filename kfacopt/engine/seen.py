"""A look at what modules are given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from torch import Tensor, nn

from kfacopt.engine.outputs import tensors_in


@contextmanager
def inputs_seen(
    modules: Iterable[nn.Module], see: Callable[[nn.Module, Tensor], None]
) -> Iterator[None]:
    """Hand `see` the first tensor of each call of these modules."""

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        for x in islice(tensors_in((args, kwargs)), 1):
            see(module, x)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield
