"""A look at what modules are given."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from torch import Tensor, nn

from kfacopt.engine.outputs import tensors_in


@contextmanager
def inputs_seen(modules: Iterable[nn.Module]) -> Iterator[list[tuple[nn.Module, Tensor]]]:
    """A list that gets the first tensor of each call of these modules."""
    seen: list[tuple[nn.Module, Tensor]] = []

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        seen.extend((module, x) for x in islice(tensors_in((args, kwargs)), 1))

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield seen
