"""The autograd node that sees a layer's input and output gradient together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Tap(torch.autograd.Function):
    """The identity on `y`, which calls `report(node, gradient)` on the way back.

    A tensor hook is lost when a view is changed in place, and a module's backward hook raises
    then. This node stays in the graph. `captured` is saved on it, so autograd frees it, drops it
    under checkpointing and pairs it with the right call. The edge to `anchor` lets a backward pass
    reach the node without computing any weight's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, anchor: Tensor, report: Callable[..., None], *captured: Tensor
    ) -> Tensor:
        ctx.report, ctx.shape, ctx.unreduced = report, y.shape, None
        ctx.save_for_backward(*captured)
        ctx.set_materialize_grads(False)
        # Shares y's memory and version counter but is no view, so in-place operations stay legal.
        return y.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is not None:
            ctx.report(ctx, grad)
        ctx.unreduced = None
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)
