"""The Kronecker factors of each layer's block of a curvature matrix."""

import math
import sys
import warnings
from typing import Literal

import torch
from torch import Tensor, nn

from kfacopt.devices import full_precision, working_dtype
from kfacopt.estimation.estimator import Estimator, ignored_positions, padding_of
from kfacopt.estimation.factor import VOCABULARY_SIZE, choose_structures
from kfacopt.estimation.hessian import curvature_vectors
from kfacopt.estimation.losses import known_loss
from kfacopt.layers.call import chunks
from kfacopt.layers.embedding import Embedding
from kfacopt.messages import check_choice, listed
from kfacopt.samples.batch import Batch
from kfacopt.samples.recorder import Recorder
from kfacopt.stats.statistic import MAX_BYTES, Statistic, entry_bytes


class KroneckerFactors(Statistic):
    """This collects AA, the mean of `a aᵀ` over rows, and BB, `Σ b bᵀ` over rows and passes.

    `kron(BB, AA)` approximates the block of `[weight | bias]`. Only known layers have factors,
    and padding is left out of AA.
    Rows need not be samples, so BatchNorm may be in training mode, except under exact passes.

    Args:
        sharing: `"expand"` makes a row of each position; `"reduce"` averages a sample's A and sums
            its B over the positions.
    """

    _needs_samples = False
    _width = sys.maxsize

    def __init__(
        self, sharing: Literal["expand", "reduce"] = "expand", *, max_bytes: float = MAX_BYTES
    ) -> None:
        check_choice("sharing", sharing, "expand", "reduce")
        super().__init__(max_bytes=max_bytes)
        self._reduce = sharing == "reduce"
        self._estimators: dict[Tensor, Estimator] = {}
        self._padding: dict[int, Tensor | None] = {}

    def result(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return `(AA, BB)` under the name of each layer that was reached.

        Those of a grouped or per-channel layer have a leading group axis. An embedding's AA is its
        diagonal, and so is a side above 8,192 if whole ones would exceed `max_bytes`. Tied weights
        appear once, under their first dense use.
        """
        self._named()
        result = {}
        for matrix in self._matrices:
            if estimator := self._estimators.get(matrix.layer.parameters[0]):
                bb, aa = estimator.factors()
                result[matrix.layer.name] = (
                    _squeezed(aa, isinstance(matrix.layer, Embedding) or aa.shape[1] > 1),
                    _squeezed(bb, bb.shape[1] > 1),
                )
        return result

    def _bind(self, recorder: Recorder) -> None:
        super()._bind(recorder)
        if self._passes:
            return
        self._width = sys.maxsize
        if self._size() > self._max_bytes:
            self._width = VOCABULARY_SIZE
        covered = {p for matrix in self._matrices for p in matrix.layer.parameters}
        if left_out := [name for p, name in self._names.items() if p not in covered]:
            _warn(f"has no factors for {listed(left_out)}, which are in no known layer")
        long = [
            layer.name
            for layer in (matrix.layer for matrix in self._matrices)
            if max(layer.shape[1 : 2 if isinstance(layer, Embedding) else 3]) > self._width
        ]
        if long and self._size() <= self._max_bytes:
            _warn(f"keeps only the diagonal of the long side of {listed(long)}, for its max_bytes")

    def _bytes(self, batch: Batch) -> int:
        return self._size()

    def _size(self) -> int:
        return sum(
            math.prod(side.shape(matrix.layer.groups)) * entry_bytes(matrix.layer.parameters[0])
            for matrix in self._matrices
            for side in choose_structures(matrix.layer, self._width).values()
        )

    def _absorb(self, batch: Batch) -> None:
        self._find_padding(batch)
        for matrix in self._matrices:
            key = matrix.layer.parameters[0]
            if key in batch.by_matrix and key not in self._estimators:
                structures = choose_structures(matrix.layer, self._width)
                self._estimators[key] = Estimator(matrix, structures, self._reduce)
            for joined in chunks(batch.by_matrix.get(key, ())):
                if batch.index + 1 == batch.passes:
                    self._estimators[key].add_inputs(joined)
                self._estimators[key].add_output_grads(joined)

    def _find_padding(self, batch: Batch) -> None:
        """Mark as padding the rows that none of the passes over this batch has reached."""
        calls = [call for group in batch.by_matrix.values() for call in group]
        ignored = batch.ignored
        if calls and batch.output_shape is not None:
            ignored = ignored_positions(calls[0], batch.output_shape)
        earlier = self._padding if batch.index else {}
        for index, call in enumerate(calls):
            padding, before = padding_of(call, ignored, batch.masked), earlier.get(index)
            is_same = padding is not None and before is not None and before.shape == padding.shape
            call.padding = padding & before if is_same else padding  # type: ignore[operator]
        self._padding = {index: call.padding for index, call in enumerate(calls)}


def _squeezed(factor: Tensor, is_diagonal: bool) -> Tensor:
    return (factor.flatten(1) if is_diagonal else factor.squeeze(1)).squeeze(0)


def _warn(problem: str) -> None:
    message = f"KroneckerFactors {problem}. Choose parameters with collect(..., only=)."
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def kfra(
    model: nn.Sequential, inputs: Tensor, loss: str | nn.Module, *, target: Tensor | None = None
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return `(AA, BB)` for each Linear of an MLP, scaled as `KroneckerFactors` of the GGN are.

    This is the recursive approximation of Botev, Ritter and Barber (2017).
    BB starts as the loss's Hessian summed over the batch, and passes back through each module as
    `meanₙ Jₙᵀ BB Jₙ`. The modules must be `nn.Linear` or act on each entry alone; a Flatten may
    come first. `loss` and `target` are as for `backward_ggn`.
    """
    if not isinstance(model, nn.Sequential):
        raise TypeError(f"kfra needs an nn.Sequential, not a {type(model).__name__}.")
    known, x = known_loss(loss, 1), inputs.detach()
    steps: list[tuple[str, nn.Module, Tensor]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        kind = next((k for k in (nn.Sequential, nn.Linear) if isinstance(module, k)), None)
        is_altered = kind is not None and type(module).forward is not kind.forward
        if is_altered or (kind is None and module.training and list(module.buffers())):
            raise _unsupported(name or "the model", module)
        if kind is nn.Sequential:
            continue
        if isinstance(module, nn.Linear):
            if x.dim() != 2 or any(module is other for _, other, _ in steps):
                raise ValueError(
                    f"kfra needs {name!r} to be used once, on an input of shape [N, features]."
                )
            steps.append((name, module, x))
            x = module(x).detach()
        elif steps:
            x, slopes = _with_slopes(name, module, x)
            steps.append((name, module, slopes))
        elif next(module.parameters(), None) is None:
            x = module(x.clone())
        else:
            raise _unsupported(name, module)

    factors = {}
    with full_precision([x.device]):
        root, x = known.root(x, target), x.to(working_dtype(x))
        columns = torch.cat([root(unit) for unit in curvature_vectors(x, None, None, signed=False)])
        bb = columns.T @ columns
        for name, module, saved in reversed(steps):
            saved = saved.to(bb)
            if isinstance(module, nn.Linear):
                a = saved if module.bias is None else nn.functional.pad(saved, (0, 1), value=1)
                factors[name], weight = (a.T @ a / len(a), bb), module.weight.to(bb)
                bb = weight.T @ bb @ weight if name != steps[0][0] else bb
            else:
                bb = bb * (saved.T @ saved / len(saved))
    return dict(reversed(factors.items()))


def _with_slopes(name: str, module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the module's output and each entry's derivative. Raise unless it is elementwise."""
    with torch.enable_grad():
        y = module(x.requires_grad_().clone())
    if y.shape != x.shape or next(module.children(), None) is not None:
        raise _unsupported(name, module)
    ramp = torch.arange(y.numel()).to(y).view(y.shape).sin()
    (slopes,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    (ramped,) = torch.autograd.grad(y, x, ramp)
    if (ramped - slopes * ramp).norm() > torch.finfo(y.dtype).eps ** 0.5 * ramped.norm():
        raise _unsupported(name, module)
    return y.detach(), slopes


def _unsupported(name: str, module: nn.Module) -> ValueError:
    return ValueError(
        f"kfra needs each module to be an nn.Linear or to act on each entry alone, and {name!r} "
        f"({type(module).__name__}) is neither. KroneckerFactors takes any model."
    )
