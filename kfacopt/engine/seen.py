"""A look at what modules return."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn


@contextmanager
def outputs_seen(modules: Iterable[nn.Module], see: Callable[[object], None]) -> Iterator[None]:
    """Hand `see` the output of each call of these modules."""
    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda _, args, y: see(y)))
        yield
