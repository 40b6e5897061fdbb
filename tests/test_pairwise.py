from itertools import combinations, product
from types import SimpleNamespace

import pytest

from tests.pairwise import covering, thinned


def test_every_two_values_meet_in_far_fewer_cases():
    grid = list(product(range(3), range(4), range(2), range(3)))
    kept = thinned({case: case for case in grid})
    assert len(kept) < len(grid) / 4
    for i, j in combinations(range(4), 2):
        assert {(x[i], x[j]) for x in kept} == {(x[i], x[j]) for x in grid}


def test_a_skipped_case_stands_in_for_none_that_runs():
    class Item:
        def __init__(self, *values):
            self.nodeid, self.values = f"test{list(values)}", values
            self.callspec = SimpleNamespace(params=dict(zip("xyz", values, strict=True)))

        def iter_markers(self, name=None):
            return [pytest.mark.skipif(True).mark] if self.values[2] and name is None else []

    kept = covering([Item(*values) for values in product(range(3), range(3), range(2))])
    assert sum(not item.values[2] for item in kept) == 9


def test_a_grid_of_two_parameters_stays_whole():
    grid = list(product(range(3), range(4)))
    assert thinned({case: case for case in grid}) == grid
