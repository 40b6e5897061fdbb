"""Noise, sampling and the ledger. Their randomness has no seed, so limits are 6 deviations wide."""

import copy
import io
import math
from collections import namedtuple
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from kfacopt.privacy import noise_multiplier_for
from kfacopt.privacy.accounting import Entry, Ledger
from kfacopt.privacy.entropy import secret_generator
from tests import zoo
from tests.helpers import mlp
from tests.privacy.mechanism import private, step_on

SIZES = {"noise_multiplier": 2, "expected_batch_size": 2, "dataset_size": 20}
Pair = namedtuple("Pair", "x name")


def run(optimizer, model, steps):
    for (x,) in optimizer.loader(TensorDataset(torch.randn(20, 3)), steps):
        optimizer.backward(zoo.losses_of(model(x)))
        optimizer.step()
        optimizer.zero_grad()


def epsilon_of(*kinds, delta=1e-5):
    ledger = Ledger()
    ledger.steps.update({Entry(0, rate, sigma, True): steps for rate, sigma, steps in kinds})
    return ledger.epsilon(delta)


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(("max_norm", "total"), [(0.5, 0.5), ({"f": 3, "idle": 4}, 5)])
def test_every_parameter_gets_noise_of_the_stated_deviation_once(max_norm, total):
    model = zoo.Net(lambda m, x: m.f(x), f=nn.Linear(200, 200), idle=nn.Linear(200, 200))
    optimizer = private(model, max_norm=max_norm, **SIZES | {"noise_multiplier": 3})
    for micro_batches in 0, 3:
        gradient = step_on(optimizer, model, *torch.randn(micro_batches, 2, 200))
        for part in gradient.view(2, -1) / (3 * total / 2):
            assert part.std() == pytest.approx(1, abs=0.022)
            assert abs(part.mean()) < 0.03
            assert (part**4).mean() == pytest.approx(3, abs=0.3)


def test_no_seed_and_no_resume_repeats_the_noise():
    def first_noise(checkpoint=None):
        torch.manual_seed(0)
        model = nn.Linear(100, 100)
        optimizer, state = private(model, **SIZES), torch.get_rng_state()
        if checkpoint:
            optimizer.load_state_dict(checkpoint)
        result = saved(optimizer), step_on(optimizer, model)
        assert torch.equal(state, torch.get_rng_state())
        return result

    checkpoint, noise = first_noise()
    assert abs(torch.cosine_similarity(noise, first_noise(checkpoint)[1], dim=0)) < 0.06


def test_the_cpu_generator_has_more_entropy_than_its_seed():
    def draw():
        return torch.rand(9, generator=secret_generator(torch.device("cpu")), device="cpu")

    with patch("secrets.randbits", return_value=7):
        assert not torch.equal(draw(), draw())
        with patch("secrets.token_bytes", lambda size: bytes(i % 251 for i in range(size))):
            assert torch.equal(draw(), draw())


def test_each_example_is_drawn_on_its_own():
    optimizer = private(mlp(3, 2), expected_batch_size=2.5, dataset_size=10)
    assert len(optimizer.loader(range(10))) == 4
    drawn = torch.zeros(4000, 10)
    for row, batch in zip(drawn, optimizer.loader(range(10), steps=4000), strict=True):
        row[batch] = 1
    assert (drawn.mean(0) - 0.25).abs().max() < 0.042
    assert (drawn.T.corrcoef() - torch.eye(10)).abs().max() < 0.1
    assert (drawn.sum(1) == 0).double().mean() == pytest.approx(0.75**10, abs=0.022)


def test_an_empty_batch_has_the_structure_of_a_full_one():
    optimizer = private(mlp(3, 2), expected_batch_size=1e-12, dataset_size=2)
    dataset = [{"pair": Pair(torch.ones(3), "name"), "label": 1}] * 2
    (batch,) = optimizer.loader(dataset, steps=1)
    assert (batch["pair"].x.shape, batch["pair"].name, batch["label"].shape) == ((0, 3), (), (0,))
    assert list(optimizer.loader(dataset, steps=1, collate_fn=list)) == [[]]
    with pytest.warns(RuntimeWarning, match="far from dataset_size"):
        optimizer.loader(dataset[:1])


@pytest.mark.parametrize(
    ("rate", "sigma", "steps", "delta", "expected"),
    [
        (256 / 60000, 1.1, 14063, 1e-5, 2.3818),
        (0.01, 1.0, 1000, 1e-5, 1.8282),
        (2048 / 60000, 2.15, 1172, 1e-5, 2.3895),
        (0.001, 0.8, 10000, 1e-6, 0.9473),
        (1, 10, 100, 1e-5, 4.3772),  # the Gaussian mechanism's closed form
    ],
)
def test_reference_epsilons(rate, sigma, steps, delta, expected):
    assert epsilon_of((rate, sigma, steps), delta=delta) == pytest.approx(expected, abs=1e-4)


def test_the_noise_for_an_epsilon():
    sizes = {"expected_batch_size": 2048, "dataset_size": 60000, "steps": 1172}
    sigma = noise_multiplier_for(2.3895, 1e-5, **sizes)
    assert sigma == pytest.approx(2.15, rel=2e-3)
    assert epsilon_of((2048 / 60000, sigma, 1172)) <= 2.3895


def test_the_ledger_counts_every_step_once_across_resumes_and_rollbacks():
    model = mlp(3, 2)
    optimizer = private(model, **SIZES)
    assert optimizer.epsilon(1e-5) == 0
    run(optimizer, model, 20)
    checkpoint = saved(optimizer)
    run(optimizer, model, 10)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.epsilon(1e-5) == epsilon_of((0.1, 2, 30))
    optimizer.close()

    inner = torch.optim.SGD(model.parameters(), lr=0)
    inner.load_state_dict(checkpoint)
    resumed = private(model, inner, **SIZES | {"noise_multiplier": 3})
    run(resumed, model, 5)
    resumed.load_state_dict(checkpoint)
    assert resumed.epsilon(1e-5) == pytest.approx(epsilon_of((0.1, 2, 30), (0.1, 3, 5)))

    resumed.close()
    resumed = private(model, inner, **SIZES)
    assert resumed.epsilon(1e-5) == pytest.approx(epsilon_of((0.1, 2, 30), (0.1, 3, 5)))

    with pytest.raises(ValueError, match="no privacy ledger"):
        resumed.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    group = checkpoint["param_groups"][0]
    group["privacy_ledger"] = group["privacy_ledger"].replace('version": 1', 'version": 2')
    with pytest.raises(ValueError, match="Upgrade"):
        resumed.load_state_dict(checkpoint)


def test_batches_that_were_not_drawn_for_their_step():
    model, x = mlp(3, 2), torch.randn(20, 3)
    optimizer = private(model, **SIZES | {"expected_batch_size": 20})
    (batch,) = next(iter(optimizer.loader(TensorDataset(x))))
    with pytest.raises(RuntimeError, match="its batch has 20 examples"):
        step_on(optimizer, model, batch, batch)
    for _ in range(2):
        optimizer.zero_grad()
        step_on(optimizer, model, batch)
    with pytest.warns(RuntimeWarning, match="batches of 1 steps did not come"):
        optimizer.epsilon(1e-5)


def test_workers_may_draw_ahead():
    if torch.get_default_device().type != "cpu":
        torch.set_default_device(None)
    model, dataset = mlp(3, 2), TensorDataset(torch.randn(20, 3))
    optimizer = private(model, **SIZES)
    for (x,) in optimizer.loader(dataset, 30, num_workers=1):
        step_on(optimizer, model, x)
    assert optimizer.epsilon(1e-5) == epsilon_of((0.1, 2, 30))


def test_clipping_alone_protects_nothing():
    model = mlp(3, 2)
    step_on(optimizer := private(model), model, zoo.noise(3))
    assert optimizer.epsilon(1e-5) == math.inf


def test_schedulers_closures_and_a_resume_reach_the_wrapped_optimizer():
    def start(model):
        optimizer = private(model, torch.optim.Adam(model.parameters(), 0.1))
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def advance(model, optimizer, scheduler):
        optimizer.step(lambda: optimizer.backward(zoo.losses_of(model(x))))
        scheduler.step()

    model, x = mlp(3, 2), zoo.noise(3)
    first = start(model)
    advance(model, *first)
    second = start(twin := copy.deepcopy(model))
    second[0].load_state_dict(saved(first[0]))
    advance(model, *first)
    advance(twin, *second)
    assert second[0].param_groups[0]["lr"] == 0.025
    assert torch.equal(model[0].weight, twin[0].weight)
