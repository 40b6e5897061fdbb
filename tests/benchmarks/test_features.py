"""The peers that are timed beside kfacopt compute what it does."""

from functools import partial

import pytest
import torch

from benchmarks.features import privacy, rounds, stats
from benchmarks.features.equations import EQUATIONS

pytestmark = pytest.mark.float32


TINY = rounds.Case(
    partial(rounds.GPTWithBatchedPositions, 9, 5, 8, 1),
    lambda: (torch.randint(9, (6, 5)), torch.randint(9, (6, 5))),
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("peer", ["Opacus, hooks", "Opacus, ghost", "vmap"])
def test_the_private_contestants_take_the_same_step(peer, monkeypatch):
    def moved(name):
        def task(model, x, y):
            before = torch.nn.utils.parameters_to_vector(model.parameters())
            privacy.TASKS[name](model, x, y)()
            return (torch.nn.utils.parameters_to_vector(model.parameters()) - before) / privacy.LR

        return TINY.start(task, torch.get_default_device())

    monkeypatch.setattr(privacy, "NOISE", 0.0)
    torch.testing.assert_close(moved(peer), moved("kfacopt"), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_contestants_find_the_same_norms():
    device = torch.get_default_device()
    ours, peer = (TINY.start(stats.TASKS[f"norms: {x}"], device)() for x in ("kfacopt", "vmap"))
    torch.testing.assert_close(6 * ours, peer)


@pytest.mark.parametrize("name", EQUATIONS)
def test_each_equations_known_solution_has_no_residuals(name):
    torch.set_default_dtype(torch.float64)
    equation = EQUATIONS[name]
    inside, edge = equation.residuals(equation.solution, 64)
    assert max(inside.abs().median(), edge.abs().max()) < 1e-8
