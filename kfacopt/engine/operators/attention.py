"""The rule for torch's attention function, whose projections never run as modules."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kfacopt.engine.operators.taps import Products

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


def attention(taps: Products, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The projections are taken out of the function, which gets identity matrices in their place.

    That costs more products, but leaves masks, dropout and the choice of kernel to torch.
    """
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    if not taps.may_rewrite(*[given[key] for key in given if "_proj_" in key]):
        return function(*args, **kwargs)

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return taps.product(x, F.linear(x, weight, bias), weight, bias)

    inputs, bias = [given[key] for key in ("query", "key", "value")], given["in_proj_bias"]
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{x}_proj_weight"] for x in "qkv"]
        q, k, v = map(project, inputs, weights, [None] * 3 if bias is None else bias.chunk(3))
    else:
        # Each distinct input meets the whole matrix; the thirds it does not use get B = 0.
        whole: list[Tensor] = []
        for x in inputs:
            same = [y for other, y in zip(inputs, whole, strict=False) if other is x]
            whole.append(same[0] if same else project(x, given["in_proj_weight"], bias))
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
    attended, scores = function(**(given | bare))
    return project(attended, given["out_proj_weight"], given["out_proj_bias"]), scores
