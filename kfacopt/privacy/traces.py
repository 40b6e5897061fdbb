"""A forward must not write what it has seen into the model, where no noise covers it."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kfacopt.engine import internals
from kfacopt.engine.engine import Engine
from kfacopt.samples import independence

_TABLES = nn.Embedding, nn.EmbeddingBag


def refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"The privacy guarantee would not hold. {problem}")


class Traces:
    """Compares buffers, and parameters that no known layer owns, before and after each forward."""

    def __init__(self, model: nn.Module, engine: Engine) -> None:
        self._model, self._engine = model, engine
        self._hooked: set[nn.Module] = set()
        self._parameters: set[Tensor] = set()
        self._outermost: nn.Module | None = None
        self._before: dict[str, Tensor] = {}

    def watch(self, parameters: set[Tensor]) -> None:
        """The model's parts may be called on their own, so each that holds any is hooked too."""
        self._parameters = parameters
        for module in self._model.modules():
            is_suspect = (
                module is self._model
                or isinstance(module, independence.BATCH_NORMS)
                or (isinstance(module, _TABLES) and module.max_norm is not None)
                or next(module.buffers(recurse=False), None) is not None
                or not parameters.isdisjoint(module.parameters(recurse=False))
            )
            hookable = not isinstance(module, torch.jit.ScriptModule)
            if is_suspect and hookable and module not in self._hooked:
                self._hooked.add(module)
                self._engine.around(module, self._enter, self._leave)

    def _enter(self, module: nn.Module, args: Any) -> None:
        if self._is_skipped() or (self._outermost is not None and module is not self._model):
            return
        self._outermost = None
        if problem := independence.batch_norm_problem(self._model):
            refuse(problem)
        for name, part in self._model.named_modules():
            if isinstance(part, _TABLES) and part.max_norm is not None:
                refuse(f"{name!r} rescales the rows that a batch looks up. Drop its max_norm=.")
        self._outermost = module
        learns = module.training or torch.is_grad_enabled()
        self._before = {k: x.detach().clone() for k, x in self._held(module).items() if learns}

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._is_skipped() or module is not self._outermost:
            return
        before, self._before, self._outermost = self._before, {}, None
        now = {key: x for key, x in self._held(module).items() if key in before}
        if changed := [key for key, x in now.items() if not _same(x, before[key])]:
            for key in changed:
                now[key].data = before[key]
            prefix = next(name for name, part in self._model.named_modules() if part is module)
            refuse(
                f"The forward changed {f'{prefix}.{changed[0]}'.lstrip('.')!r}, which would keep a "
                "trace of the examples with no noise on it. Put its module in eval mode, stop it "
                "from tracking statistics, or initialize it on public data first."
            )

    def _held(self, module: nn.Module) -> dict[str, Tensor]:
        held = {key: p for key, p in module.named_parameters() if p in self._parameters}
        return held | {
            key: buffer
            for name, part in module.named_modules()
            if not isinstance(part, independence.BATCH_NORMS)  # in eval mode, as checked
            for key, buffer in part.named_buffers(name, recurse=False)
        }

    @staticmethod
    def _is_skipped() -> bool:
        return internals.is_transformed() or internals.backward_id() is not None


def _same(x: Tensor, y: Tensor) -> bool:
    if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
        return False
    x, y = x.to_dense(), y.to_dense()
    return torch.equal(x, y) or torch.allclose(x, y, 0, 0, equal_nan=True)
