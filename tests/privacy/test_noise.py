"""The noise and the bound. Their randomness has no seed, so limits are 6 deviations wide."""

import copy
import math
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from kfacopt.privacy import mechanism, noise
from kfacopt.privacy.noise import noise_like, secret_generator
from tests import zoo
from tests.helpers import mlp
from tests.privacy.mechanism import SIZES, private, released, saved, spent, step_on

pytestmark = pytest.mark.filterwarnings("ignore:optimizer.loader did not draw")

each_source = pytest.mark.parametrize("secure", [False, True], ids=["seeded", "secure"])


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


def test_no_seed_repeats_dropout_or_augmentations_and_no_stream_tells_of_them():
    def draws():
        return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])

    def seeded_run():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, seen = nn.Linear(3, 1), []
        optimizer = private(model, noise_multiplier=1, dataset_size=1)
        (x,) = optimizer.loader([0], collate_fn=lambda _: draws()[None], alone=True)
        optimizer.backward(lambda one: seen.append(draws()) or model(one).sum(), x)
        return torch.cat([*x, seen[-1][None]]), draws()

    (first, after_first), (second, after_second) = seeded_run(), seeded_run()
    assert (first != second).all()
    assert torch.equal(after_first, after_second)


def test_the_cpu_generator_has_more_entropy_than_its_seed():
    def draw():
        return torch.rand(9, generator=secret_generator(torch.device("cpu")), device="cpu")

    with patch("secrets.randbits", return_value=7):
        assert not torch.equal(draw(), draw())
        with patch("secrets.token_bytes", lambda size: bytes(i % 251 for i in range(size))):
            assert torch.equal(draw(), draw())


@each_source
def test_the_noise_is_gaussian_and_independent(secure):
    like = torch.empty(2**21 + 1, dtype=torch.float32)
    values = noise_like([like], 3.0, secure)[like].double().cpu() / 3
    assert stats.kstest(values[::7], "norm").pvalue > 1e-8
    expected = 2 * stats.norm.sf(3.5) * len(values)
    assert abs((values.abs() > 3.5).sum() - expected) < 6 * expected**0.5
    # A cosine and its sine are half a chunk apart.
    for power in 1, 2:
        pair = values[: 2**18].view(2, -1) ** power
        assert abs(pair.corrcoef()[0, 1]) < 6 / 2**8.5


def test_float32_noise_reaches_beyond_nine_deviations():
    like = torch.empty(2, dtype=torch.float32)
    with patch("secrets.token_bytes", bytes):  # all bits are zero
        assert noise_like([like], 1.0, secure=True)[like].max() == pytest.approx(9.42, abs=0.01)
    # Both sources fill those bits: torch's own float32 numbers are all multiples of 2⁻²⁴.
    for generator in None, secret_generator(like.device):
        uniform = noise._uniform(2**20, torch.int64, like, generator)
        assert (uniform[uniform < 2**-12] * 2**34).frac().any()


def test_secure_noise_takes_nothing_from_torchs_generators():
    model = nn.Linear(30, 30)
    optimizer = private(model, secure_mode=True, **SIZES)
    with patch.object(torch, "Generator", None), patch.object(torch.Tensor, "random_", None):
        assert step_on(optimizer, model).std() == pytest.approx(0.1, rel=0.15)


def audited_epsilon(secure, delta, canaries=3000):
    """Return a lower bound on ε from what an attacker achieves, and the ε that was reported.

    Each canary's gradient is huge, and lies in a weight of its own. Half of them are in the data,
    and the attacker guesses that of those whose weights moved most (Nasr et al., 2023).
    """
    model = nn.Embedding(2 * canaries, 1)
    nn.init.zeros_(model.weight)
    sizes = {"expected_batch_size": canaries / 2, "dataset_size": canaries, "secure_mode": secure}
    optimizer = private(model, torch.optim.SGD(model.parameters(), 1), noise_multiplier=2, **sizes)
    for ids in optimizer.loader(range(canaries), steps=8):
        optimizer.backward(lambda one: -1000 * model(one).sum(), ids)
        optimizer.step()
    members, others = model.weight.detach().view(2, canaries)
    threshold, doubt = members.quantile(0.6), 1e-7
    right, wrong = (int((x > threshold).sum()) for x in (members, others))
    # Clopper and Pearson's bounds on the two rates.
    true_rate = stats.beta.ppf(doubt, right, canaries - right + 1)
    false_rate = stats.beta.isf(doubt, wrong + 1, canaries - wrong)
    return math.log((true_rate - delta) / false_rate), optimizer.epsilon(delta)


@each_source
def test_an_audit_with_canaries_finds_no_more_than_epsilon(secure):
    audited, reported = audited_epsilon(secure, delta=0.05)
    assert 0 < audited < reported


def test_the_audit_fails_if_the_noise_is_halved(monkeypatch):
    monkeypatch.setattr(mechanism, "noise_like", lambda x, s, secure: noise_like(x, s / 2, secure))
    audited, reported = audited_epsilon(False, delta=0.05)
    assert audited > reported


def test_assigned_noise_and_bounds_take_effect_and_are_accounted():
    model = nn.Linear(300, 100)
    optimizer, data = private(model, **SIZES), torch.zeros(20, 300)
    for multiplier, bound, name in (
        (2, 0.1, "max_norm"),
        (8, 4, "max_norm"),
        (8, 1, "max_grad_norm"),
    ):
        optimizer.noise_multiplier = multiplier
        setattr(optimizer, name, bound)
        (x,) = optimizer.loader(data, 1)
        assert step_on(optimizer, model, x).std() == pytest.approx(multiplier * bound / 2, rel=0.03)
    assert optimizer.epsilon(1e-5) == pytest.approx(spent((0.1, 2, 1), (0.1, 8, 2)))
    with pytest.raises(AttributeError):
        optimizer.expected_batch_size = 3
    for size in 0, 2:
        optimizer.backward(lambda one: model(one).sum(), data[:size])
        with pytest.raises(RuntimeError, match="between backward"):
            optimizer.max_norm = 0.01


def test_adaptive_clipping_finds_its_quantile_at_no_more_cost():
    model, x = nn.Linear(1, 20_000, bias=False), torch.arange(1.0, 201).unsqueeze(1)
    sizes = {"expected_batch_size": 200, "dataset_size": 200, "clip_quantile": 0.25}
    optimizer = private(model, max_norm=1, noise_multiplier=5, **sizes)
    for batch in optimizer.loader(x, 150):
        optimizer.backward(lambda one: model(one)[0, 0], batch)  # whose gradient's norm is x
        bound = optimizer.max_norm
        optimizer.step()
    assert 38 < optimizer.max_norm < 62
    # The count's noise has deviation 10 for a sensitivity of 1/2.
    multiplier = float(released(model)[1:].std()) * 200 / bound
    assert (multiplier**-2 + 20**-2) ** -0.5 == pytest.approx(5, rel=0.02)
    assert optimizer.epsilon(1e-5) == spent((1, 5, 150))
    resumed = private(copy.deepcopy(model), max_norm=1, noise_multiplier=5, **sizes)
    resumed.load_state_dict(saved(optimizer))
    assert resumed.max_norm == optimizer.max_norm


def test_schedulers_closures_and_a_resume_reach_the_wrapped_optimizer():
    def start(model):
        optimizer = private(model, torch.optim.Adam(model.parameters(), 0.1))
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def advance(model, optimizer, scheduler):
        optimizer.step(lambda: optimizer.backward(lambda one: zoo.losses_of(model(one)), x))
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
