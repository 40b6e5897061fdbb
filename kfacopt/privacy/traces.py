"""Keeps a forward pass from writing what it has seen into the model, where no noise covers it."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kfacopt import internals
from kfacopt.containers import parts_of
from kfacopt.isolation import attributes_kept
from kfacopt.samples.mapped import is_mapped
from kfacopt.samples.mixing import batch_norm_problem

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_COPIED_AT_FIRST, _COPIED_LATER = 2**26, 2**18
"""How many parameter entries are copied. A change to the rest is seen but cannot be undone."""


@contextmanager
def refusing_state_changes(model: nn.Module, is_first_batch: bool) -> Iterator[None]:
    """Raise if the model's state changes within this, and restore it.

    Args:
        is_first_batch: Whether to copy more. A model that writes nearly always does so at once.
    """
    if problem := batch_norm_problem(model):
        _refuse(f"{problem} kfacopt.privacy.replace_batch_norm(model) does that.")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            _refuse(f"{name!r} rescales the rows that a batch looks up. Drop its max_norm=.")
    snapshot = _Snapshot(model, _COPIED_AT_FIRST if is_first_batch else _COPIED_LATER)
    try:
        yield
    finally:
        if changed := snapshot.undo():
            lost = [name for name in changed if name in snapshot.checksums]
            _refuse(
                f"The forward changed {changed[0]!r}, which would keep a trace of the examples "
                "with no noise on it. Put its module in eval mode, stop it from tracking "
                "statistics, or initialize it on public data first."
                + (f" Load {lost} again, as no copy was kept." if lost else "")
            )


@contextmanager
def undoing_assignments(model: nn.Module) -> Iterator[None]:
    """Undo what a forward assigns to attributes and unsaved buffers, to hide it from the next."""
    before = [(module, internals.unsaved_buffers(module)) for module in model.modules()]
    try:
        with attributes_kept(model) as kept:
            yield
            for module, attributes in kept:
                _warn_of_counters(module, attributes)
    finally:
        for module, buffers in before:
            for name, buffer in internals.unsaved_buffers(module).items():
                if name not in buffers:
                    delattr(module, name)
                elif buffer is not buffers[name]:
                    setattr(module, name, buffers[name])


class PowerIterations:
    """This runs each spectral norm's power iteration once a step, so it depends on no batch.

    Run in every forward, it would tell how many there were, and so something of the batch.
    """

    def __init__(self, model: nn.Module) -> None:
        self._norms = list(_spectral_norms(model))
        self._done: set[int] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run this step's power iterations if they have not run, and none within this."""
        self._advance()
        with ExitStack() as stack:
            for _, norm, _ in self._norms:
                stack.callback(setattr, norm, "n_power_iterations", norm.n_power_iterations)
                norm.n_power_iterations = 0
            yield

    def end_step(self) -> None:
        """Run the iterations if an empty batch skipped them. Call it before the weights move."""
        self._advance()
        self._done.clear()

    @torch.no_grad()
    def _advance(self) -> None:
        for index, (module, _, iterate) in enumerate(self._norms):
            if module.training and index not in self._done:
                self._done.add(index)
                iterate()


class _Snapshot:
    """A snapshot records all that a model's `state_dict()` holds, and its other buffers."""

    def __init__(self, model: nn.Module, copy_budget: int) -> None:
        self._model, self._tensors = model, _tensors(model)
        self._copies: dict[str, Tensor] = {}
        self.checksums: dict[str, Tensor] = {}
        for name, x in sorted(self._tensors.items(), key=lambda item: item[1].numel()):
            if not isinstance(x, nn.Parameter) or x.is_sparse or x.numel() <= copy_budget:
                self._copies[name] = x.detach().clone()
                copy_budget -= x.numel() if isinstance(x, nn.Parameter) else 0
            else:
                self.checksums[name] = _checksums(x)
        self._extra_states = copy.deepcopy(_extra_states(model))

    def undo(self) -> list[str]:
        """Put back what has changed, as far as it can be, and return its names."""
        now, changed = _tensors(self._model), []
        for name in now.keys() - self._tensors.keys():
            changed.append(name)
            self._assign(name, None)
        for name, old in self._tensors.items():
            if not self._matches(name, now.get(name)):
                changed.append(name)
                old.data = self._copies.get(name, old.data)
                self._assign(name, old)
        for name, extra in _extra_states(self._model).items():
            if not _same(extra, self._extra_states[name]):
                changed.append(f"{name}._extra_state".lstrip("."))
                self._model.get_submodule(name).set_extra_state(self._extra_states[name])
        return changed

    def _matches(self, name: str, x: Tensor | None) -> bool:
        if x is None or is_mapped(x):
            return False
        if name in self._copies:
            return _same(x, self._copies[name])
        return torch.equal(_checksums(x), self.checksums[name])

    def _assign(self, name: str, value: Tensor | None) -> None:
        path, _, attribute = name.rpartition(".")
        setattr(self._model.get_submodule(path), attribute, value)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def _extra_states(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules()
    default = nn.Module.get_extra_state
    return {k: x.get_extra_state() for k, x in modules if type(x).get_extra_state is not default}


def _checksums(x: Tensor) -> Tensor:
    """Sum the bits of each row and each column, so that neither rounding nor a swap is missed."""
    integer = _INTEGERS[x.element_size()]
    bits = torch.atleast_2d(x.detach().view(integer)).flatten(1)
    return torch.cat([bits.sum(0, dtype=integer), bits.sum(1, dtype=integer)])


def _same(x: Any, y: Any) -> bool:
    if (parts := parts_of(x)) is not None:
        others = parts_of(y) or {}
        return [*parts] == [*others] and all(map(_same, parts.values(), others.values()))
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        # The text of a NumPy array is rounded and cut short.
        first, second = ((repr(z), getattr(z, "tobytes", bytes)()) for z in (x, y))
        return first == second
    if is_mapped(x) or (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
        return False
    x, y = x.to_dense(), y.to_dense()
    return torch.equal(x, y) or torch.allclose(x, y, 0, 0, equal_nan=True)


def _spectral_norms(model: nn.Module) -> Iterator[tuple[nn.Module, Any, Callable[[], Any]]]:
    """Yield the module whose `training` applies, the spectral norm, and its power iteration."""
    for module in model.modules():
        if isinstance(module, nn.utils.parametrize.ParametrizationList):
            norms = (part for part in module if type(part).__name__ == internals.SPECTRAL_NORM)
            yield from ((norm, norm, module.forward) for norm in norms)
        hooks: Any = internals.forward_pre_hooks(module)
        for hook in (hook for hook in hooks if type(hook).__name__ == "SpectralNorm"):
            yield module, hook, partial(hook.compute_weight, module, do_power_iteration=True)


def _warn_of_counters(module: nn.Module, before: dict[str, Any]) -> None:
    for name, now in vars(module).items():
        if type(now) is int and type(before.get(name)) is int and now == before[name] + 1:
            warnings.warn(
                f"{type(module).__name__}.{name} seems to count forward passes. That would tell "
                "the batches' sizes, so it is put back. Advance it in the loop, once a step.",
                UserWarning,
                stacklevel=1,
            )


def _refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"The privacy guarantee would not hold. {problem}")
