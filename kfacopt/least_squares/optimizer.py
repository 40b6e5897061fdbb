"""The Levenberg-Marquardt method, with its damping adapted as by Nielsen (1999)."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from kfacopt.containers import tensors_in
from kfacopt.devices import full_precision, in_float64, working_dtype
from kfacopt.distributed.dtensors import is_sharded
from kfacopt.estimation.factor import Factor
from kfacopt.isolation import buffers_kept, random_states, streams_at
from kfacopt.least_squares.jacobian import LayerRecorder, jacobian
from kfacopt.messages import check_number

Residuals = Callable[[], Tensor | Sequence[Tensor]]

FIRST_DAMPING = 1e-3
"""The damping starts at this share of the largest diagonal entry of `JᵀJ` or `JJᵀ`."""

MOST_CORRECTIONS = 8
"""Each costs a call of the residuals, which is far less than a new Jacobian does."""


class LinearModel:
    """This solves `min ‖r + J δ‖² + damping · ‖δ‖²`, among the residuals or the parameters.

    It takes whichever are fewer: `δ = −Jᵀ(JJᵀ + damping)⁻¹ r = −(JᵀJ + damping)⁻¹ Jᵀ r`.

    Args:
        units: How much of each parameter's entry is one unit of δ. J is rescaled in place.
    """

    def __init__(self, jacobian: Tensor, units: Tensor) -> None:
        self.jacobian, self.units = jacobian.mul_(units), units
        self._is_wide = len(jacobian) < jacobian.shape[1]
        rows = jacobian.T if self._is_wide else jacobian
        self.gram = rows.new_zeros(rows.shape[1], rows.shape[1])
        Factor(self.gram[None, None]).add_rows(rows[None, None])

    def factorize(self, damping: float) -> bool:
        """Prepare to solve at this damping. Return False if it is lost in the rounding."""
        damped = self.gram.clone()
        damped.diagonal().add_(damping)
        self._cholesky, failure = torch.linalg.cholesky_ex(damped)
        return not failure

    def solve(self, residuals: Tensor) -> Tensor:
        right = residuals if self._is_wide else residuals @ self.jacobian
        solution = torch.cholesky_solve(right.unsqueeze(1), self._cholesky).squeeze(1)
        return -(solution @ self.jacobian if self._is_wide else solution)


class GaussNewton(Optimizer):
    """This optimizer minimises a sum of squares by exact, damped Gauss-Newton steps.

    It has nothing to tune. A step forms the whole Jacobian, so it suits up to a few thousand
    residuals, or a few thousand parameters.

    Args:
        model: The model, or any parameters, such as a network's beside some unknown constants.
        max_bytes: A problem whose Jacobian and solve would take more memory than this is refused.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]],
        *,
        max_bytes: float = 2**32,
    ) -> None:
        check_number("max_bytes", max_bytes, positive=True)
        parameters = model.parameters() if isinstance(model, nn.Module) else model
        super().__init__(parameters, {"damping": 0.0, "max_bytes": max_bytes})
        self._modules = [model] if isinstance(model, nn.Module) else []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_modules": self._modules}

    @torch.compiler.disable
    def step(self, residuals: Residuals) -> Tensor:
        """Lower the sum of the squares of `residuals()`, and return that sum before the step.

        Args:
            residuals: It returns a tensor or several, and calls no `backward()`. It is called a few
                times, each with the same random numbers from torch.
        """
        if not callable(residuals):
            raise TypeError("step takes a function that returns the residuals, not their values.")
        parameters = [p for group in self.param_groups for p in group["params"] if p.requires_grad]
        if not parameters or any(p.is_complex() or is_sharded(p) for p in parameters):
            raise ValueError("GaussNewton needs trainable parameters that are real and whole.")
        streams = random_states(p.device for p in parameters)

        def again() -> list[Tensor]:
            with streams_at(streams), buffers_kept(self._modules), torch.enable_grad():
                return _terms(residuals())

        self._modules = self._modules or _modules_called_by(again)
        values, linear = self._linearize(residuals, parameters)
        with torch.no_grad():
            self._descend(parameters, values, linear, lambda: _flat(again()).to(values))
        return values.square().sum().to(working_dtype(parameters[0]))

    def _linearize(
        self, residuals: Residuals, parameters: list[Tensor]
    ) -> tuple[Tensor, LinearModel]:
        """Return the residuals and their linear model. Raise if either cannot be had."""
        if any(isinstance(module, DistributedDataParallel) for module in self._modules):
            raise ValueError("GaussNewton runs in one process. Pass the model without DDP.")
        recorder = LayerRecorder.of(self._modules, parameters)
        with nullcontext() if recorder is None else closing(recorder), torch.enable_grad():
            values = _flat(terms := _terms(residuals()))
            if not any(term.requires_grad for term in terms):
                raise ValueError("The residuals depend on no trainable parameter.")
            self._check_size(len(values), sum(p.numel() for p in parameters))
            if not values.isfinite().all():
                raise ValueError("A residual is not finite. Check the data and the first guess.")
            matrix = jacobian(terms, parameters, recorder)
        if not (norms := torch.linalg.vector_norm(matrix, dim=0)).isfinite().all():
            raise ValueError(
                "A residual's derivative is not finite, as that of a square root or a norm is at "
                "zero. Return each difference itself, without squaring it or taking its root."
            )
        units = self._units(parameters, norms, () if recorder is None else recorder.names)
        with full_precision([matrix.device]):
            return values.to(matrix), LinearModel(matrix, units)

    def _units(
        self, parameters: list[Tensor], norms: Tensor, in_layers: Container[Tensor]
    ) -> Tensor:
        """Return units in which a bare constant's scale does not matter, from J's columns' norms.

        As in MINPACK (Moré, 1978), those follow the largest norm so far. A network's weights keep
        their own, or the ones that matter least would move furthest.
        """
        by_parameter = dict(
            zip(parameters, norms.split([p.numel() for p in parameters]), strict=True)
        )
        constants = {p: x for p, x in by_parameter.items() if p.dim() < 2 and p not in in_layers}
        largest = max(
            (float(x.max()) for p, x in by_parameter.items() if p not in constants), default=0
        )
        units = {p: torch.ones_like(x) for p, x in by_parameter.items()}
        for p, norm in constants.items():
            norm = norm.to(p.device, working_dtype(p))
            norm = self.state[p]["norms"] = norm.maximum(self.state[p].get("norms", norm))
            units[p] *= ((largest or 1) / norm.to(norms)).nan_to_num(posinf=1)
        return torch.cat(list(units.values()))

    def _check_size(self, rows: int, columns: int) -> None:
        needed = 8 * (rows * columns + 3 * min(rows, columns) ** 2)
        if needed > (limit := self.defaults["max_bytes"]):
            raise MemoryError(
                f"{rows:,} residuals and {columns:,} parameters take {needed:,} bytes, and "
                f"max_bytes is {limit:,}. Use fewer points in a step, raise max_bytes, or use KFAC."
            )

    def _descend(
        self,
        parameters: list[Tensor],
        values: Tensor,
        linear: LinearModel,
        evaluate: Callable[[], Tensor],
    ) -> None:
        """Raise the damping until a step lowers the loss, and keep that step. There may be none."""
        start, loss, group = _flat(parameters), float(values.square().sum()), self.param_groups[0]
        first = FIRST_DAMPING * float(linear.gram.max()) if loss else 0.0
        damping = group["damping"] or first
        # If no step is kept, it may be that all were too short to show in the weights' precision.
        lower = max(min(damping, first) / 10, first * torch.finfo(values.dtype).eps)
        resolution, growth, kept = loss * torch.finfo(values.dtype).eps, 2, torch.zeros_like(start)

        def move(step: Tensor) -> None:
            parts = (start + linear.units * step).split([p.numel() for p in parameters])
            for parameter, part in zip(parameters, parts, strict=True):
                parameter.copy_(part.view(parameter.shape))
            torch.clear_autocast_cache()  # which would keep the old weights

        def residuals_after(step: Tensor) -> Tensor:
            move(step)
            return evaluate()

        try:
            while 0 < damping < math.inf:
                if linear.factorize(damping):
                    step = linear.solve(values)
                    predicted = loss - float((values + linear.jacobian @ step).square().sum())
                    step, lowest = _corrected(step, linear, residuals_after)
                    if lowest < loss:
                        ratio = min((loss - lowest) / max(predicted, resolution), 1)
                        kept, group["damping"] = step, damping * max(0.1, 1 - (2 * ratio - 1) ** 3)
                        return
                    if abs(predicted) <= resolution:
                        group["damping"] = lower
                        return
                damping, growth = damping * growth, 2 * growth
        finally:
            move(kept)


def _corrected(
    step: Tensor, linear: LinearModel, residuals_after: Callable[[Tensor], Tensor]
) -> tuple[Tensor, float]:
    """Bend the step along the residuals' curvature while that helps. Return it, with its loss.

    Each round solves again, with the residuals' departure from their linear model added to r. The
    first is geodesic acceleration (Transtrum and Sethna, 2012), by a finite difference.
    """
    best, lowest = step, math.inf
    for _ in range(1 + MOST_CORRECTIONS):
        residuals = residuals_after(step)
        if not (loss := float(residuals.square().sum())) < lowest:  # which NaN is not
            break
        best, lowest = step, loss
        if len(residuals) != len(linear.jacobian):  # a mask has kept others
            break
        step = linear.solve(residuals - linear.jacobian @ step)
    return best, lowest


def _terms(result: object) -> list[Tensor]:
    if not (terms := list(tensors_in(result))):
        raise TypeError(f"residuals must return a tensor or several, not {type(result).__name__}.")
    return [
        torch.view_as_real(term.resolve_conj()) if term.is_complex() else term for term in terms
    ]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([in_float64(x.detach().flatten().to(tensors[0].device)) for x in tensors])


def _modules_called_by(function: Callable[[], object]) -> list[nn.Module]:
    """Return the modules that the function calls. Their layers make the Jacobian cheap."""
    modules: list[nn.Module] = []

    def note(module: nn.Module, args: object) -> None:
        if not any(module in other.modules() for other in modules):
            modules.append(module)
            stack.enter_context(buffers_kept([module]))

    with ExitStack() as stack, nn.modules.module.register_module_forward_pre_hook(note):
        function()
    return modules or [nn.Identity()]  # so that it is not looked for again
