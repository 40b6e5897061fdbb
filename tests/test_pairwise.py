from itertools import combinations, product

from tests.pairwise import thinned


def test_every_two_values_meet_in_far_fewer_cases():
    grid = list(product(range(3), range(4), range(2), range(3)))
    kept = thinned({case: case for case in grid})
    assert len(kept) < len(grid) / 4
    for i, j in combinations(range(4), 2):
        assert {(x[i], x[j]) for x in kept} == {(x[i], x[j]) for x in grid}


def test_a_grid_of_two_parameters_stays_whole():
    grid = list(product(range(3), range(4)))
    assert thinned({case: case for case in grid}) == grid
