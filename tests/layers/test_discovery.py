"""Which modules come under curvature, and what is said of the rest."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC
from kfacopt.layers import Layer, Linear
from tests.estimation.test_factors import assert_diagonal_step
from tests.helpers import mlp


class Renamed(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Standardized(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


class PlainRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.rand(4)), 0.01

    def forward(self, x):
        return (1 + self.weight) * x / (x.square().mean(-1, True) + self.variance_epsilon).sqrt()


class LateEpsilonRMSNorm(PlainRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, True).sqrt() + self.variance_epsilon)


def patched():
    module = nn.Linear(4, 4)
    module.forward = lambda x: F.linear(x.tanh(), module.weight, module.bias)
    return module


FALLBACKS = {
    "new forward": (lambda: Doubled(4, 4), "changes the forward of Linear"),
    "patched forward": (patched, "changes the forward of Linear"),
    "new _conv_forward": (lambda: Standardized(3, 3, 2), "changes the forward of Conv1d"),
    "parametrized": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        "computed from",
    ),
    "hooked weight": (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "computed from"),
    "lstm": (lambda: nn.LSTM(4, 4), "LSTM is not a known layer"),
    "norm in name only": (LateEpsilonRMSNorm, "not a known layer"),
    "sparse": (lambda: nn.Embedding(9, 4, sparse=True), "sparse"),
    "by frequency": (lambda: nn.Embedding(9, 4, scale_grad_by_freq=True), "scale_grad_by_freq"),
    "complex": (lambda: nn.Linear(4, 4, dtype=torch.complex128), "complex"),
}


@pytest.mark.parametrize("case", FALLBACKS)
def test_fallback_is_named_and_takes_adamw_steps(case, kind):
    build, reason = FALLBACKS[case]
    module, twin = (torch.manual_seed(0) and build() for _ in range(2))
    x = torch.randint(9, (5, 3)) if isinstance(module, nn.Embedding) else torch.randn(5, 3, 4)
    x = x.to(torch.complex128) if case == "complex" else x
    ours = kind(module, lr=0.01, weight_decay=0.1, curvature="empirical", update="natural")
    theirs = torch.optim.AdamW(twin.parameters(), lr=0.01, weight_decay=0.1, eps=1e-16)
    for model, optimizer in (module, ours), (twin, theirs):
        for _ in range(3):
            optimizer.zero_grad()
            y = model(x)
            (y[0] if case == "lstm" else y).sub(1).abs().square().sum().backward()
            if model is twin and case == "sparse":
                twin.weight.grad = twin.weight.grad.to_dense()
            optimizer.step()
    torch.testing.assert_close(list(module.parameters()), list(twin.parameters()))
    assert ours.summary().coverage == 0
    assert reason in str(ours.summary())


@pytest.mark.parametrize("build", [lambda: Renamed(4, 2), PlainRMSNorm])
def test_lookalikes_that_are_right(build):
    assert_diagonal_step(build(), torch.randn(3, 2, 4))


@pytest.mark.parametrize("skip", ["0", ["0.weight", "0.bias"], lambda model: [model[0]]])
def test_skip(skip):
    model = mlp(3, 3, 3)
    summary = KFAC(model, skip=skip(model) if callable(skip) else skip).summary()
    assert summary.coverage == 0.5
    assert "skip=" in str(summary)


def test_a_layer_type_of_the_users_own():
    class DoubledLayer(Linear):
        def backprops(self, grad):
            return 2 * super().backprops(grad)

    module, x = Doubled(4, 1), torch.randn(20, 4)
    y = x @ torch.randn(4, 1) + 3
    options = {"loss": "mse", "curvature": "exact", "update": "natural", "damping": 1e-12}
    optimizer = KFAC(module, lr=1, layer_types={Doubled: DoubledLayer}, **options)
    F.mse_loss(module(x), y).backward()
    optimizer.step()
    torch.testing.assert_close(module(x), y)
    with pytest.raises(TypeError, match="layer_types"):
        KFAC(module, layer_types={Layer: Doubled})


def test_summary_shows_sizes_and_memory():
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 10), nn.Linear(10, 9000), nn.PReLU())
    optimizer = KFAC(model, max_factor_dim=8)
    lines = str(optimizer.summary()).splitlines()
    assert "4 ⊗ diag 50" in lines[1]
    assert "2×5 ⊗ 5" in lines[2]
    assert "diag 9000 ⊗ 2×6" in lines[3]
    assert "by design" in lines[4]
    held = sum(v.nbytes for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v))
    assert f"{held / 2**10:,.1f} KiB" in lines[5]
    assert optimizer.summary().coverage == 1
