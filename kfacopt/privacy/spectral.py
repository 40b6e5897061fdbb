"""Spectral norm's power iteration follows from the weights alone, if it runs once in each step.

Run in every forward, it would tell how many there were, and so something of the batch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from kfacopt import internals


class PowerIterations:
    """Those of both of torch's spectral norms, anywhere in a model."""

    def __init__(self, model: nn.Module) -> None:
        self._found = list(_spectral_norms(model))
        self._done: set[int] = set()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Run this step's, and no more within this."""
        self._advance()
        with ExitStack() as stack:
            for _, norm, _ in self._found:
                stack.callback(setattr, norm, "n_power_iterations", norm.n_power_iterations)
                norm.n_power_iterations = 0
            yield

    def end_step(self) -> None:
        """Before the weights move. An empty batch has had no forward."""
        self._advance()
        self._done.clear()

    @torch.no_grad()
    def _advance(self) -> None:
        for place, (module, _, iterate) in enumerate(self._found):
            if module.training and place not in self._done:
                self._done.add(place)
                iterate()


def _spectral_norms(model: nn.Module) -> Iterator[tuple[nn.Module, Any, Callable[[], Any]]]:
    """The module whose mode counts, what holds the number of iterations, and what runs them."""
    for module in model.modules():
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            norms = (part for part in module if type(part).__name__ == internals.SPECTRAL_NORM)
            yield from ((norm, norm, module.forward) for norm in norms)
        hooks: Any = internals.forward_pre_hooks(module)
        for hook in (hook for hook in hooks if type(hook).__name__ == "SpectralNorm"):
            yield module, hook, partial(hook.compute_weight, module, do_power_iteration=True)
