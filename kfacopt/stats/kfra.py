"""Kronecker factors by the recursive approximation (KFRA) of Botev, Ritter and Barber (2017)."""

import torch
from torch import Tensor, nn

from kfacopt.devices import full_precision, working_dtype
from kfacopt.estimation.hessian import curvature_vectors
from kfacopt.estimation.losses import known_loss


def kfra(
    model: nn.Sequential, inputs: Tensor, loss: str | nn.Module, *, target: Tensor | None = None
) -> dict[str, tuple[Tensor, Tensor]]:
    """`(AA, BB)` for each Linear of an MLP, scaled as by `KroneckerFactors` under `backward_ggn`.

    BB starts as the loss's Hessian summed over the batch, and passes back through each module as
    `meanₙ Jₙᵀ BB Jₙ`. The modules must be `nn.Linear` or act on each entry alone; a Flatten may
    come first. `loss` and `target` are as for `backward_ggn`.
    """
    if not isinstance(model, nn.Sequential):
        raise TypeError(f"kfra needs an nn.Sequential, not a {type(model).__name__}.")
    described, x = known_loss(loss, 1), inputs.detach()
    steps: list[tuple[str, nn.Module, Tensor]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        kind = next((k for k in (nn.Sequential, nn.Linear) if isinstance(module, k)), None)
        is_altered = kind is not None and type(module).forward is not kind.forward
        if is_altered or (kind is None and module.training and list(module.buffers())):
            raise _refusal(name or "the model", module)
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
            raise _refusal(name, module)

    factors = {}
    with full_precision([x.device]):
        root, x = described.root(x, target), x.to(working_dtype(x))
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
    """The module's output and each entry's derivative, once its Jacobian proves diagonal."""
    with torch.enable_grad():
        y = module(x.requires_grad_().clone())
    if y.shape != x.shape or next(module.children(), None) is not None:
        raise _refusal(name, module)
    ramp = torch.arange(y.numel()).to(y).view(y.shape).sin()
    (slopes,) = torch.autograd.grad(y, x, torch.ones_like(y), retain_graph=True)
    (ramped,) = torch.autograd.grad(y, x, ramp)
    if (ramped - slopes * ramp).norm() > torch.finfo(y.dtype).eps ** 0.5 * ramped.norm():
        raise _refusal(name, module)
    return y.detach(), slopes


def _refusal(name: str, module: nn.Module) -> ValueError:
    return ValueError(
        f"kfra needs each module to be an nn.Linear or to act on each entry alone, and {name!r} "
        f"({type(module).__name__}) is neither. KroneckerFactors takes any model."
    )
