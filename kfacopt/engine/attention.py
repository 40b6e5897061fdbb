"""Brings the projections of `nn.MultiheadAttention` into view."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kfacopt.engine import internals
from kfacopt.engine.hook import Hook

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


class ExposedProjections(TorchFunctionMode):
    """Within this mode, `tap(x, y, weight, bias)` may replace the result y of each projection.

    The projections are taken out of torch's attention function, which is given identity matrices
    in their place. That costs more products, but leaves masks, dropout and the choice of kernel
    to torch.
    """

    def __init__(self, tap: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]) -> None:
        super().__init__()
        self._tap = tap

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            return self._attend(_SIGNATURE.bind(*args, **kwargs).arguments)
        if func is F.linear:  # from the mode of another optimizer on the same module
            return self._project(*args, **kwargs)
        return func(*args, **kwargs)

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._tap(x, F.linear(x, weight, bias), weight, bias)

    def _attend(self, given: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
        inputs, bias = [given[key] for key in ("query", "key", "value")], given["in_proj_bias"]
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{x}_proj_weight"] for x in "qkv"]
            biases = [None] * 3 if bias is None else bias.chunk(3)
            q, k, v = map(self._project, inputs, weights, biases)
        else:
            # Each distinct input meets the whole matrix; the thirds it does not use get B = 0.
            whole: list[Tensor] = []
            for x in inputs:
                same = [y for other, y in zip(inputs, whole, strict=False) if other is x]
                whole.append(same[0] if same else self._project(x, given["in_proj_weight"], bias))
            q, k, v = (y.chunk(3, dim=-1)[third] for third, y in enumerate(whole))
        identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
        bare: dict[str, Any] = {f"{x}_proj_weight": identity for x in ("q", "k", "v", "out")}
        bare |= {
            "query": q,
            "key": k,
            "value": v,
            "in_proj_weight": None,
            "in_proj_bias": None,
            "out_proj_bias": None,
            "use_separate_proj_weight": True,
        }
        attended, attention = F.multi_head_attention_forward(**(given | bare))
        return self._project(attended, given["out_proj_weight"], given["out_proj_bias"]), attention


class EagerProjections(ExposedProjections):
    """For a module that runs eagerly, though it may be called from compiled code."""

    __torch_function__ = torch.compiler.disable(ExposedProjections.__torch_function__)


class Exposure:
    """Runs an `nn.MultiheadAttention` within the mode that the hook gives, if it gives one.

    A pair of hooks could not do this, as torch skips the second after an interrupt.
    """

    def __init__(self, mode: Hook) -> None:
        self._mode = mode

    @internals.never_compiled_alone
    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        mode = self._mode() if torch.is_grad_enabled() else None
        if mode is None:
            return forward(*args, **kwargs)
        with mode:
            return forward(*args, **kwargs)
