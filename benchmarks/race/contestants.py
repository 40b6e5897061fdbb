"""The optimizers that race, and which of their options are tuned."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from unittest import mock

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kfacopt import KFAC, devices

Contestant = Callable[..., list[Optimizer]]
"""It takes the model and the learning rate, then any options by name."""


def adamw(model: nn.Module, lr: float, **options: float) -> list[Optimizer]:
    return [_adamw(model, model.parameters(), lr, **options)]


def muon(
    model: nn.Module,
    lr: float,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    in_float32: bool = True,
    **rates: float,
) -> list[Optimizer]:
    """Muon takes the hidden matrices, with a kernel seen as `[O, I·k·k]`, and AdamW the rest."""

    class Muon(torch.optim.Muon):
        """This orthogonalises in float32 on a CPU, where bfloat16 can be 90 times slower."""

        def step(self, closure: None = None) -> None:
            for view, weight in zip(views, hidden, strict=True):
                view.grad = weight.grad.flatten(1)
            uncast = mock.patch.object(Tensor, "bfloat16", Tensor.clone)
            with uncast if in_float32 and hidden[0].is_cpu else nullcontext():
                super().step()

    hidden = [layer.weight for layer in _matrix_layers(model)[:-1] if layer.weight.requires_grad]
    views, taken = [weight.detach().flatten(1) for weight in hidden], set(hidden)
    rest = (p for p in model.parameters() if p not in taken)
    return [
        Muon(views, lr, weight_decay, momentum, adjust_lr_fn="match_rms_adamw"),
        _adamw(model, rest, lr, min(momentum, 0.9), **rates),
    ]


def kfac(model: nn.Module, lr: float, **options: object) -> list[Optimizer]:
    return [KFAC(model, lr, **options)]


def kfac_as_on_an_accelerator(model: nn.Module, lr: float) -> list[Optimizer]:
    """This makes an accelerator's choices on any device. They are stored, and so they last."""
    with mock.patch.object(devices, "CPU", devices.ACCELERATOR):
        return kfac(model, lr)


BASELINE = "adamw"
CONTESTANTS: dict[str, Contestant] = {
    BASELINE: adamw,
    "adamw-tuned": adamw,
    "muon-tuned": muon,
    "kfac": kfac,
    "kfac-accelerator": kfac_as_on_an_accelerator,
}

_FULLY = "lr", "embedding_rate", "momentum", "head_rate", "weight_decay", "lr"
TUNED = {BASELINE: ("lr",), "adamw-tuned": _FULLY, "muon-tuned": _FULLY}
"""The options that are tuned, in order. The other contestants take the baseline's `lr`."""


def _adamw(
    model: nn.Module,
    parameters: Iterable[Tensor],
    lr: float,
    momentum: float = 0.9,
    weight_decay: float = 0.01,
    embedding_rate: float = 1.0,
    head_rate: float = 1.0,
) -> Optimizer:
    """The two rates are multiples of `lr`."""
    rates = {m.weight: embedding_rate for m in model.modules() if isinstance(m, nn.Embedding)}
    rates |= dict.fromkeys(_matrix_layers(model)[-1].parameters(), head_rate)
    by_rate: dict[float, list[Tensor]] = {}
    for parameter in (p for p in parameters if p.requires_grad):
        by_rate.setdefault(rates.get(parameter, 1.0), []).append(parameter)
    groups = [{"params": members, "lr": rate * lr} for rate, members in by_rate.items()]
    return torch.optim.AdamW(groups, lr, (momentum, 0.95), weight_decay=weight_decay, fused=True)


def _matrix_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
