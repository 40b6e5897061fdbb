"""When each layer's factors are decomposed."""

import copy

import pytest
import torch
import torch.nn.functional as F

from kfacopt import EKFAC, KFAC
from tests.helpers import flat, mlp, train

WIDTHS = 3, 8, 8, 8, 3, 5, 2


def batches(count):
    return [(torch.randn(16, 3) + 2, torch.randn(16, 2)) for _ in range(count)]


def decomposed_at(steps, update="orthogonal", **options):
    """For each layer, the steps that changed its decomposition."""
    model = mlp(*WIDTHS)
    optimizer = KFAC(model, loss="mse", update=update, **options)
    key = "input_root" if update == "orthogonal" else "input_basis"
    states = [optimizer.state[layer.weight] for layer in model[::2]]
    changes = [[] for _ in states]
    for step, batch in enumerate(batches(steps)):
        before = [state[key].clone() for state in states]
        train(model, optimizer, [batch], F.mse_loss)
        for found, old, state in zip(changes, before, states, strict=True):
            found += [] if torch.equal(old, state[key]) else [step]
    return changes


def test_the_interval_doubles_until_it_has_settled():
    assert decomposed_at(200) == [[0, 1, 2, 4, 8, 16, 32, 74, 111, 148, 185]] * 6


def test_the_natural_update_decomposes_twice_as_often_at_first():
    expected = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 152, 190]
    assert decomposed_at(200, update="natural", damping=0.1) == [expected] * 6


def test_a_given_interval_is_kept_to():
    assert decomposed_at(60, factor_every=5, eigen_every=25) == [[0, 25, 50]] * 6


def test_rounds_follow_the_collections_of_a_given_interval():
    assert decomposed_at(110, factor_every=50)[1] == [0, 50, 100]


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_a_run_resumes_after_a_layer_was_frozen(kind):
    model, data = mlp(*WIDTHS), batches(40)
    optimizer = kind(model, loss="mse")
    train(model, optimizer, data[:10], F.mse_loss)
    model[0].requires_grad_(False)
    train(model, optimizer, data[10:34], F.mse_loss)
    resumed = copy.deepcopy(model)
    second = kind(resumed, loss="mse")
    second.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, data[34:], F.mse_loss)
    train(resumed, second, data[34:], F.mse_loss)
    assert torch.equal(flat(resumed), flat(model))
