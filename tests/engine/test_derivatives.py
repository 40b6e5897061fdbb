"""Per-sample gradients of losses that hold the model's own derivatives, against a loop."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from tests.helpers import mlp
from tests.zoo import Net


def scaled(norm):
    nn.init.normal_(norm.weight)
    return norm


def tied():
    return Net(lambda m, x: m.g(m.f(m.f(x).tanh()).sin()), f=nn.Linear(4, 4), g=nn.Linear(4, 1))


def critic():
    layers = nn.Conv1d(2, 4, 2, padding=1, padding_mode="circular"), scaled(nn.GroupNorm(2, 4))
    last = nn.ConvTranspose1d(4, 2, 2, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 1)
    return nn.Sequential(nn.Unflatten(1, (2, 2)), *layers, nn.Softplus(), *last)


def reversing(m, x):
    (hidden := m.f(x)).register_hook(lambda grad: None if grad is None else -grad)
    return m.norm(hidden).tanh()


MODELS = {
    "mlp": lambda: mlp(4, 5, 5, 2),
    "a layer used twice": tied,
    "positions": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), mlp(2, 5, 1)),
    "norms": lambda: nn.Sequential(
        mlp(4, 5), scaled(nn.LayerNorm(5)), nn.Tanh(), scaled(nn.RMSNorm(5)), mlp(5, 3, 1)
    ),
    "critic": critic,
    "a hook before a norm": lambda: Net(reversing, f=nn.Linear(4, 5), norm=scaled(nn.LayerNorm(5))),
}


def loss_of(model, x, order):
    x = x.clone().requires_grad_()
    y = model(x)
    loss = y.sin().sum()
    for _ in range(order):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        loss = loss + (y - 0.1).square().sum()
    return loss


@pytest.mark.parametrize("backward", [torch.Tensor.backward, stats.backward_loss])
@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_exact(name, order, backward):
    model, x = MODELS[name](), torch.randn(5, 4)
    rows = [torch.autograd.grad(loss_of(model, x, order), model.parameters()) for x in x.split(1)]
    expected = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    with stats.collect(model, gradients := stats.SampleGradients(), norms := stats.SampleNorms()):
        backward(loss_of(model, x, order))
    assert_close(gradients.flat(), expected)
    assert_close(norms.result(), expected.norm(dim=1))


def test_a_model_may_differentiate_within_its_forward():
    def forces(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(m.energy(x).sum(), x, create_graph=True)[0]

    model, x = Net(forces, energy=mlp(3, 4, 1)), torch.randn(5, 3)
    with stats.collect(model, gradients := stats.SampleGradients()):
        model(x).square().sum().backward()
    (expected,) = torch.autograd.grad(model(x[2:3]).square().sum(), model.energy[0].weight)
    assert_close(gradients.result()["energy.0.weight"][2], expected)


@pytest.mark.parametrize("backward", [torch.Tensor.backward, stats.backward_loss])
def test_the_derivative_of_an_unknown_module_is_refused(backward):
    slope = Net(lambda m, x: (m.slope * x).sin(), slope=nn.Parameter(torch.ones(4)))
    model = nn.Sequential(slope, mlp(4, 1))
    with stats.collect(model, stats.SampleNorms()), pytest.raises(RuntimeError, match="derivative"):
        backward(loss_of(model, torch.randn(5, 4), 1))
