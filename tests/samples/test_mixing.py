"""Models that mix samples are refused, and the samples are found on whichever axis they lie."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from tests import oracles, zoo
from tests.helpers import mlp
from tests.stats.test_collect import collected
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def zero_weight():
    g = nn.Linear(3, 3)
    nn.init.zeros_(g.weight)
    return lambda h: h + g(h.mean(0).expand_as(h)), lambda: nn.init.ones_(g.weight), g


def dead_branch():
    shift = [-99]
    return lambda h: h + (h.mean(0) + shift[0]).relu(), lambda: shift.insert(0, 99), None


def identity_matrix():
    matrix = torch.eye(6)
    return lambda h: matrix @ h, lambda: matrix.add_(0.1), None


def identity_order():
    order = torch.arange(6)
    return lambda h: h + h[order], lambda: order.copy_(order.flip(0)), None


@pytest.mark.parametrize("case", [zero_weight, dead_branch, identity_matrix, identity_order])
def test_mixing_that_begins_later_is_refused(case):
    (middle, begin, part), x = case(), torch.randn(6, 2)
    model = Net(lambda m, x: m.g(middle(m.f(x))), f=mlp(2, 3), part=part, g=mlp(3, 2))
    collected(model, lambda: model(x).sum().backward())
    begin()
    with pytest.raises(RuntimeError, match="mixes the samples"):
        collected(model, lambda: model(x).sum().backward())


def test_mixing_below_a_zero_weight_is_refused_once_it_is_reached():
    model, x = zoo.INEXACT["centred by hand"][0]()
    nn.init.zeros_(model.g.weight)  # no gradient reaches the mixing yet
    collected(model, lambda: model(x).sum().backward())
    nn.init.normal_(model.g.weight)
    with pytest.raises(RuntimeError, match="At 'f'"):
        collected(model, lambda: model(x).sum().backward())


def test_a_sequence_first_output():
    model, x = nn.TransformerEncoderLayer(4, 2, 6, dropout=0), torch.randn(3, 3, 4)
    found = collected(model, lambda: model(x).sin().sum().backward())
    assert_close(found, oracles.sample_gradients(model(x).sin().sum((0, 2)), model))


@pytest.mark.parametrize("samples", [1, 2, 3])
@pytest.mark.parametrize("shaped", [lambda y, state: (y, state), lambda y, _: y.flatten(0, 1)])
def test_outputs_that_hold_their_samples_otherwise(shaped, samples):
    model = zoo.Net(lambda m, x: shaped(*m.f(x)), f=nn.GRU(2, 3, 2, batch_first=True))
    with stats.collect(model, grads := stats.SampleGradients()):
        output = model(torch.randn(samples, 5, 2))
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
    assert len(grads.flat()) == samples
    assert_close(grads.result()["f.bias_hh_l0"].sum(0), model.f.bias_hh_l0.grad)


@pytest.mark.parametrize("length", [4, 5])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_model_that_returns_only_its_loss(axis, length):
    model = zoo.Net(lambda m, x: m.f(x.movedim(0, axis)).sin().sum(), f=nn.Linear(3, 2))
    x, outcome = zoo.noise(length, 3), contextlib.nullcontext()
    each = [torch.autograd.grad(model(one), list(model.parameters())) for one in x.split(1)]
    expected = torch.stack([nn.utils.parameters_to_vector(grads).norm() for grads in each])
    if axis or length == zoo.N:  # the second leaves open which axis holds the samples
        outcome = pytest.raises(RuntimeError, match="would be wrong")
    with outcome, stats.collect(model, norms := stats.SampleNorms()):
        model(x).backward()
        assert_close(norms.result(), expected)


def test_exact_factors_under_batch_norm_are_refused():
    model = zoo.stack(nn.Linear(3, 3), nn.BatchNorm1d(3))
    with (
        stats.collect(model, stats.KroneckerFactors()),
        pytest.raises(RuntimeError, match="samples="),
    ):
        stats.backward_ggn(model(zoo.noise(3)), "mse")


@pytest.mark.parametrize("source", range(1, 32))
def test_one_mixed_pair_in_32_samples_is_refused(source):
    mixer = torch.eye(32)
    mixer[0, source] = 0.5
    model = Net(lambda m, x: mixer @ m.f(x), f=nn.Linear(3, 2))
    with pytest.raises(RuntimeError, match="mixes the samples"):
        collected(model, lambda: model(torch.randn(32, 3)).sum().backward())


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: torch.stack([m.f(x), m.g(x)]),
        lambda m, x: m.g(m.f(x).cumsum(1)).transpose(0, 1),
        lambda m, x: F.linear(m.f(x), m.g.weight).transpose(0, 1),
    ],
    ids=["stacked heads", "time first, for CTC", "time first, with a functional head"],
)
def test_samples_on_the_outputs_second_axis(forward):
    model, x = Net(forward, f=nn.Linear(3, 3), g=nn.Linear(3, 3)), zoo.noise(5, 3)
    grads = collected(model, lambda: model(x).sin().sum().backward())
    losses = model(x).sin().movedim(1, 0).flatten(1).sum(1)
    assert_close(grads, oracles.sample_gradients(losses, model))


def test_flattened_logits_of_a_functional_head_give_a_gradient_per_sample():
    model = Net(lambda m, x: F.linear(m.f(x), m.f.weight).flatten(0, 1), f=nn.Embedding(7, 3))
    x = zoo.ids(5)
    grads = collected(model, lambda: model(x).sin().sum().backward())
    assert_close(grads, oracles.sample_gradients(model(x).view(len(x), -1).sin().sum(1), model))


def test_flattened_logits_do_not_hide_mixing():
    model = Net(lambda m, x: ((h := m.f(x)) - h.mean(0)).flatten(0, 1), f=nn.Linear(3, 2))
    with pytest.raises(RuntimeError, match="would be wrong"):
        collected(model, lambda: model(zoo.noise(5, 3)).sin().sum().backward())


@pytest.mark.parametrize("backward", [torch.Tensor.backward, stats.backward_loss])
def test_an_unknown_module_that_mixes_behind_a_gate_of_zero(backward):
    gate = Net(lambda m, x: x + m.gate * (x - x.mean(0)), gate=nn.Parameter(torch.zeros(3)))
    model, x = nn.Sequential(gate, nn.Linear(3, 2)), torch.randn(5, 3)
    with stats.collect(model, gradients := stats.SampleGradients()):
        backward(model(x).sin().sum())
    (expected,) = torch.autograd.grad(model(x)[2].sin().sum(), gate.gate)
    assert_close(gradients.result()["0.gate"][2], expected)
