"""Ranks end bit-identical to each other, and equal to one process on the whole batch."""

from functools import cache

import pytest
import torch

from tests.distributed import scenarios
from tests.distributed.launch import launch

reference = cache(scenarios.run)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return cache(lambda size: launch(scenarios.run_all, size, tmp_path_factory.mktemp("ranks")))


def assert_in_step(ranks, expected):
    for rank in ranks[1:]:
        assert torch.equal(rank["weights"], ranks[0]["weights"])
        assert torch.equal(rank["state"], ranks[0]["state"])
    assert ranks[0]["weights"].isfinite().all()
    if expected is not None:
        torch.testing.assert_close(ranks[0]["weights"], expected["weights"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("kind", scenarios.KINDS)
@pytest.mark.parametrize("name", scenarios.SCENARIOS)
@pytest.mark.parametrize("size", [2, 3])
def test_scenario(results, size, name, kind):
    # Which layers keep an old basis depends on which ones the failing rank had.
    expected = None if name == "failed decomposition" else reference(name, kind)
    assert_in_step([rank[name, kind] for rank in results(size)], expected)


@pytest.mark.parametrize("kind", scenarios.KINDS)
@pytest.mark.parametrize("name", ["wrapper", "parameters"])
def test_a_sub_group(results, name, kind):
    assert_in_step([rank[f"group: {name}", kind] for rank in results(3)[1:]], reference(name, kind))
