"""Ranks end bit-identical to each other, and equal to one process on the whole batch."""

from functools import cache

import pytest
import torch

from tests.distributed import scenarios
from tests.distributed.launch import launch

reference = cache(scenarios.run)


@pytest.fixture(scope="module")
def on_2(tmp_path_factory, all_cases):
    return launch(scenarios.run_all, 2, tmp_path_factory.mktemp("ranks"), all_cases)


@pytest.fixture(scope="module")
def on_3(tmp_path_factory, all_cases):
    return launch(scenarios.run_all, 3, tmp_path_factory.mktemp("ranks"), all_cases)


def assert_in_step(ranks, expected, atol=1e-7):
    for rank in ranks[1:]:
        assert torch.equal(rank["weights"], ranks[0]["weights"])
        assert torch.equal(rank["state"], ranks[0]["state"])
    assert ranks[0]["weights"].isfinite().all()
    if expected is not None:
        torch.testing.assert_close(ranks[0]["weights"], expected["weights"], rtol=0, atol=atol)


def pytest_generate_tests(metafunc):
    if metafunc.function is test_scenario:
        cases = scenarios.cases(metafunc.config.getoption("--all-cases"))
        metafunc.parametrize("case", cases, ids=str)


def test_scenario(request, case):
    size, name, kind = case
    # Which layers keep an old basis depends on which ones the failing rank had.
    expected = None if "failed decomposition" in name else reference(name, kind)
    # The gradient of attention's key bias is rounding error, which Adam's step length magnifies.
    atol = 1e-5 if (name, kind) == ("fsdp, attention", "DiagGGN") else 1e-7
    ranks = request.getfixturevalue(f"on_{size}")
    assert_in_step([rank[name, kind] for rank in ranks], expected, atol)


@pytest.mark.parametrize("name", scenarios.IN_A_GROUP)
def test_a_sub_group(on_3, name):
    ranks = [rank[f"group: {name}"] for rank in on_3[1:]]
    assert_in_step(ranks, reference(name, "EKFAC"))
