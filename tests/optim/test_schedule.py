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


def rebased_at(steps, update="normalized", **options):
    """For each layer, the steps that changed its basis."""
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


EARLY, ROUNDS = [0, 1, 2, 3, 4, 6, 8, 12, 16, 24], [32, 48, 64, 96, 152, 190]


def test_by_default_layers_of_each_shape_take_a_turn_after_the_collection():
    delays = 3, 1, 1, 1, 4, 2
    assert rebased_at(200) == [EARLY + [step + delay for step in ROUNDS] for delay in delays]


def test_the_orthogonal_update_decomposes_half_as_often_at_first():
    expected = [0, 1, 2, 4, 8, 16] + [step + 3 for step in (32, 74, 111, 148, 185)]
    assert rebased_at(200, update="orthogonal")[0] == expected


def test_the_natural_update_takes_no_turns():
    assert rebased_at(200, update="natural", damping=0.1) == [EARLY + ROUNDS] * 6


def test_a_given_interval_is_kept_to():
    assert rebased_at(60, factor_every=5, eigen_every=25) == [[0, 25, 50]] * 6


def test_rounds_follow_the_collections_of_a_given_interval():
    assert rebased_at(110, factor_every=50)[1] == [0, 51, 101]


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_a_run_resumes_between_two_turns_after_a_layer_was_frozen(kind):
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
