"""A forward must not write what it has seen into the model, where no noise covers it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.engine import Engine
from kfacopt.inputs import leaves_of
from kfacopt.privacy.spectral import PowerIterations
from kfacopt.samples import independence

_TABLES = nn.Embedding, nn.EmbeddingBag
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_LARGEST_COPY = 2**16
"""Of a larger parameter only a checksum is kept, so a change is found but not undone."""


def refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"The privacy guarantee would not hold. {problem}")


class Snapshot:
    """All that a module's `state_dict()` holds, and its other buffers."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._held = module, _held(module)
        self._copies = {
            key: x.detach().clone()
            for key, x in self._held.items()
            if not isinstance(x, nn.Parameter) or x.numel() <= _LARGEST_COPY or x.is_sparse
        }
        self._sums = {k: _checksum(x) for k, x in self._held.items() if k not in self._copies}
        self._extras = copy.deepcopy(_extra_states(module))

    def undo(self) -> str | None:
        """Put back what has changed, as far as it can be. Returns the first one's name."""
        now, changed = _held(self._module), []
        for key in now.keys() - self._held.keys():
            if internals.is_saved(self._module, key):
                changed.append(key)
                self._put(key, None)
        for key, old in self._held.items():
            x = now.get(key)
            if x is None or internals.is_mapped(x):
                is_same = False
            elif key in self._copies:
                is_same = _same(x, self._copies[key])
            else:
                is_same = torch.equal(_checksum(x), self._sums[key])
            if not is_same:
                changed.append(key)
                old.data = self._copies.get(key, old.data)
                self._put(key, old)
        for name, extra in _extra_states(self._module).items():
            pairs = zip(leaves_of(extra), leaves_of(self._extras[name]), strict=False)
            if not all(_same(*pair) for pair in pairs):
                changed.append(f"{name}._extra_state".lstrip("."))
                self._module.get_submodule(name).set_extra_state(self._extras[name])
        return next(iter(changed), None)

    def _put(self, key: str, value: Tensor | None) -> None:
        path, _, name = key.rpartition(".")
        setattr(self._module.get_submodule(path), name, value)


class Traces:
    """Compares the model's state before and after each forward."""

    def __init__(self, model: nn.Module, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._hooked: set[nn.Module] = set()
        self._outermost: nn.Module | None = None
        self._before: Snapshot | None = None
        self._running = ExitStack()
        self.iterations = PowerIterations(model)
        self.watch()

    def watch(self) -> None:
        """The model's parts may be called on their own, so each is hooked."""
        for module in set(self._model.modules()) - self._hooked:
            has_state = next(module.parameters(), next(module.buffers(), None)) is not None
            is_suspect = has_state or isinstance(module, independence.BATCH_NORMS)
            if (is_suspect or not any(True for _ in module.children())) and not isinstance(
                module, torch.jit.ScriptModule
            ):
                self._hooked.add(module)
                self._engine.around(module, self._enter, self._leave)

    @contextmanager
    def around_all(self) -> Iterator[None]:
        """For many forwards, during which the engine is paused."""
        self._begin(self._model)
        try:
            with self._engine.paused():
                yield
        finally:
            self._end(self._model)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Within `around_all`, for a run under `vmap`, whose tensors are of no use afterwards."""
        before = [(vars(m), dict(vars(m))) for m in self._model.modules()]
        try:
            yield
        finally:
            for now, old in before:
                for key in [k for k, x in now.items() if internals.is_mapped(x)]:
                    now[key] = old.get(key)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if (self._outermost is None or module is self._model) and not self._is_skipped():
            self._begin(module)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if module is self._outermost and not self._is_skipped():
            self._end(module)

    def _begin(self, module: nn.Module) -> None:
        self._running.close()
        self._outermost = None
        if problem := independence.batch_norm_problem(self._model):
            refuse(f"{problem} kfacopt.privacy.replace_batch_norm(model) does that.")
        for name, part in self._model.named_modules():
            if isinstance(part, _TABLES) and part.max_norm is not None:
                refuse(f"{name!r} rescales the rows that a batch looks up. Drop its max_norm=.")
        self._outermost = module
        self._running.enter_context(self.iterations.held())
        self._before = Snapshot(module) if module.training or torch.is_grad_enabled() else None

    def _end(self, module: nn.Module) -> None:
        before, self._before, self._outermost = self._before, None, None
        self._running.close()
        if before is not None and (changed := before.undo()) is not None:
            prefix = next(name for name, part in self._model.named_modules() if part is module)
            refuse(
                f"The forward changed {f'{prefix}.{changed}'.lstrip('.')!r}, which would keep a "
                "trace of the examples with no noise on it. Put its module in eval mode, stop it "
                "from tracking statistics, or initialize it on public data first. If it is a "
                f"parameter of over {_LARGEST_COPY:,} entries, load it again."
            )

    def _is_skipped(self) -> bool:
        is_ours = self._engine.is_paused or internals.backward_id() is not None
        return is_ours or internals.is_transformed()


def _held(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _extra_states(module: nn.Module) -> dict[str, Any]:
    parts = module.named_modules()
    usual = nn.Module.get_extra_state
    return {k: x.get_extra_state() for k, x in parts if type(x).get_extra_state is not usual}


def _checksum(x: Tensor) -> Tensor:
    """Of its bits, so that no change is lost to rounding."""
    integer = _INTEGERS[x.element_size()]
    return x.detach().view(integer).sum(dtype=integer)


def _same(x: Any, y: Any) -> bool:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        return repr(x) == repr(y)
    if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
        return False
    x, y = x.to_dense(), y.to_dense()
    return torch.equal(x, y) or torch.allclose(x, y, 0, 0, equal_nan=True)
