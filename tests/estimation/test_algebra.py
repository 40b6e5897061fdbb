"""The contractions and the guarded eigendecomposition, on bare tensors."""

import random
from contextlib import nullcontext

import pytest
import torch

from kfacopt import contractions
from kfacopt.estimation.decomposition import ROUNDINGS, by_products, decompose
from kfacopt.layers.rows import OneHot, dense


@pytest.mark.parametrize("seed", range(40))
def test_every_route_gives_the_sum_of_squared_gradients(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(contractions, "CHUNK_ELEMENTS", draw.choice([1, 50, 10**6]))
    samples, outputs, inputs = (draw.randint(1, 5) for _ in range(3))
    one_hot = draw.choice([None, None, 0, 1])
    groups = draw.randint(1, 3) if one_hot is None else 1
    pairs = []
    for _ in range(draw.randint(1, 3)):
        shape = samples, groups, draw.choice([1, 2, 9])
        pair = [torch.randn(*shape, size) for size in (outputs, inputs)]
        if one_hot is not None and draw.random() < 0.7:
            size = (outputs, inputs)[one_hot]
            pair[one_hot] = OneHot(torch.randint(size, shape), torch.rand(shape), size)
        pairs.append(pair)
    gradients = sum(torch.einsum("ngto,ngti->ngoi", dense(b), dense(a)) for b, a in pairs)
    torch.testing.assert_close(contractions.squared_gradient_sum(pairs), gradients.square().sum(0))


def covariance(*shape):
    x = torch.randn(*shape, shape[-1])
    return x @ x.mT


def assert_decomposes(factor, eigen):
    torch.testing.assert_close(eigen.basis * eigen.values.unsqueeze(-2) @ eigen.basis.mT, factor)


def test_equal_sizes_share_one_call(monkeypatch):
    eigh, shapes = torch.linalg.eigh, []
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: shapes.append(x.shape) or eigh(x))
    factors = [covariance(1, 2, 3), covariance(1, 1, 4), covariance(4, 1, 3), covariance(1, 9, 1)]
    for factor, eigen in zip(factors, decompose(factors), strict=True):
        assert_decomposes(factor, eigen)
    assert shapes == [(6, 3, 3), (1, 4, 4)]


@pytest.mark.float32
@pytest.mark.parametrize("failure", ["raises", "nan"])
def test_a_failure_is_retried_in_float64(failure, monkeypatch):
    eigh = torch.linalg.eigh

    def flaky(x):
        if x.dtype == torch.float32 and failure == "raises":
            raise torch.linalg.LinAlgError("did not converge")
        values, basis = eigh(x)
        return values, basis * (torch.nan if x.dtype == torch.float32 else 1)

    monkeypatch.setattr(torch.linalg, "eigh", flaky)
    factor = covariance(2, 1, 3)
    assert_decomposes(factor, *decompose([factor]))


def test_one_bad_factor_does_not_fail_its_batch():
    good = covariance(1, 1, 3)
    bad, eigen = decompose([good * torch.nan, good])
    assert bad is None
    assert_decomposes(good, eigen)


@pytest.mark.parametrize("seed", range(3))
def test_two_by_two_matrices_need_no_solver(seed, monkeypatch):
    torch.manual_seed(seed)
    rows = torch.randn(99, 1, 3, 2) * torch.logspace(-20, 20, 99).view(-1, 1, 1, 1)
    special = [[[0, 0], [0, 0]], [[2, 0], [0, 2]], [[1, 0], [0, 3]], [[1, -1], [-1, 1]]]
    factor = torch.cat([rows.mT @ rows, torch.tensor(special).unsqueeze(1)])
    expected, size = torch.linalg.eigvalsh(factor), factor.abs().amax((2, 3)) + 1e-300
    monkeypatch.delattr(torch.linalg, "eigh")
    ((values, basis),) = decompose([factor])
    assert ((values - expected).abs().amax(2) / size).max() < 1e-14
    assert (
        (basis * values.unsqueeze(2) @ basis.mT - factor).abs().amax((2, 3)) / size
    ).max() < 1e-14


@pytest.mark.parametrize("room", [1, 0])
def test_out_of_memory_is_tried_one_at_a_time_and_then_raised(room, monkeypatch):
    def cramped(x):
        assert x.dtype == torch.float32
        if len(x) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return eigh(x)

    eigh, factor = torch.linalg.eigh, covariance(2, 2, 3).float()
    monkeypatch.setattr(torch.linalg, "eigh", cramped)
    with nullcontext() if room else pytest.raises(torch.OutOfMemoryError):
        assert_decomposes(factor, *decompose([factor]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("exponent", [0.25, 0.5, 0.75])
@pytest.mark.parametrize("rank", [1, 20, 200])
def test_powers_by_products_on_the_worst_factors_allowed(rank, exponent, dtype):
    rows = (
        torch.randn(3, rank, 96)
        * torch.logspace(0, -4, 96)
        @ torch.linalg.qr(torch.randn(96, 96)).Q
    )
    factor = rows.mT @ rows * torch.tensor([1e-6, 1, 1e6]).view(3, 1, 1)
    floor = ROUNDINGS * torch.finfo(dtype).eps * torch.linalg.matrix_norm(factor, keepdim=True)
    damped = (factor + floor * torch.eye(96)).to(dtype)
    values, basis = torch.linalg.eigh(damped.double())
    # Each direction's error is taken relative to its own value.
    half = basis * values.pow(exponent / 2).unsqueeze(1)
    error = half.mT @ by_products(damped, exponent).double() @ half - torch.eye(96)
    assert torch.linalg.matrix_norm(error, 2).max() < 0.01
