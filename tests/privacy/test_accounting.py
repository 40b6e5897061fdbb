"""ε against published values, a closed form and Opacus's accountant."""

import math
from unittest.mock import patch

import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy import optimize, stats

from kfacopt.privacy import noise_multiplier_for
from kfacopt.privacy.accounting import epsilon_of
from tests.helpers import mlp
from tests.privacy.mechanism import private, spent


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
    assert epsilon_of({(rate, sigma): steps}, delta) == pytest.approx(expected, abs=1e-4)


def test_the_noise_for_an_epsilon():
    sizes = {"expected_batch_size": 2048, "dataset_size": 60000, "steps": 1172}
    sigma = noise_multiplier_for(2.3895, 1e-5, **sizes)
    assert sigma == pytest.approx(2.15, rel=2e-3)
    assert spent((2048 / 60000, sigma, 1172)) <= 2.3895


def test_epochs_are_the_loaders():
    sizes = {"expected_batch_size": 30, "dataset_size": 100}
    steps = 4 * len(private(mlp(3, 2), **sizes).loader(torch.zeros(100, 3)))
    by_epochs = noise_multiplier_for(0.5, 1e-5, epochs=4, **sizes)
    assert by_epochs == noise_multiplier_for(0.5, 1e-5, steps=steps, **sizes)


@pytest.mark.parametrize("steps", [1, 1000, 10**6])
@pytest.mark.parametrize("noise", [1e-6, 1e-3, 0.049, 0.051, 0.3, 1, 1e3, 1e9])
def test_any_noise_gets_a_true_bound_from_small_grids(noise, steps):
    """Without sampling the exact ε is known (Balle and Wang, 2018)."""
    from dp_accounting.pld import pld_pmf

    mu, sizes, build = steps**0.5 / noise, [], pld_pmf.DensePLDPmf.__init__

    def excess(epsilon):
        tail = math.exp(min(0, epsilon + stats.norm.logcdf(-mu / 2 - epsilon / mu)))
        return stats.norm.cdf(mu / 2 - epsilon / mu) - tail - 1e-5

    def measured(self, interval, lowest, probabilities, *others, **more):
        sizes.append(len(probabilities))
        build(self, interval, lowest, probabilities, *others, **more)

    exact = optimize.brentq(excess, 0, mu**2 + 9 * mu) if excess(0) > 0 else 0
    with patch.object(pld_pmf.DensePLDPmf, "__init__", measured):
        whole, sampled = spent((1, noise, steps)), spent((0.01, noise, steps))
    assert exact * (1 - 1e-9) <= whole <= 1.05 * exact + 0.02
    assert sampled <= 1.05 * whole + 0.02
    assert max(sizes, default=0) < 3 * 10**6


@pytest.mark.parametrize("delta", [1e-10, 1e-12, 1e-13, 1e-20])
def test_a_tiny_delta_gets_a_true_bound(delta):
    def excess(epsilon):  # 10,000 steps at a noise of 50 are one at 0.5
        tail = math.exp(epsilon) * stats.norm.cdf(-1 - epsilon / 2)
        return stats.norm.cdf(1 - epsilon / 2) - tail - delta

    exact = optimize.brentq(excess, 0, 50)
    assert exact <= epsilon_of({(1, 50): 10_000}, delta) <= 1.1 * exact
    assert epsilon_of({(0.01, 1): 1000}, delta) < 10


def test_a_long_schedule_of_noise_is_bounded_closely():
    levels, peer = [4 - n / 40 for n in range(40)], PRVAccountant()
    peer.history = [(noise, 0.1, 5) for noise in levels]
    expected = peer.get_epsilon(1e-5, eps_error=0.02)  # at most 0.04 too high
    assert expected - 0.04 <= spent(*((0.1, noise, 5) for noise in levels)) <= 1.02 * expected
