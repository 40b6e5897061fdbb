"""GaussNewton's Jacobian against autograd, its step against a dense solve, and its refusals."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from kfacopt import KFAC, GaussNewton
from kfacopt.least_squares import jacobian as jacobians
from kfacopt.least_squares import optimizer as levenberg
from tests.helpers import flat, hook_count, mlp


def physics(model, x, constant=1.0):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return slope[:, 1] - constant * bend[:, 0] - 1, model(x[:3].detach().round())


# Each has the parameters that the layers' rows cannot give, and so take batched passes.
PROBLEMS = {
    "regression": (lambda m, x, c: m(x) - x, 0),
    "physics": (lambda m, x, c: physics(m, x), 0),
    "two calls": (lambda m, x, c: m(x) - m(-x).sin(), 0),
    "an unknown constant": (lambda m, x, c: physics(m, x, c), 1),
    "a penalty": (lambda m, x, c: (m(x), 0.1 * m[0].weight), 1),
    "a scalar": (lambda m, x, c: (m(x), m(x).mean()), 4),
    "rows that mix": (lambda m, x, c: m(x).cumsum(0).sin(), 4),
    "rows in another order": (lambda m, x, c: m(x).flip(0), 3),
    "a checkpoint": (lambda m, x, c: checkpoint(m, x, use_reentrant=False), 0),
    "complex": (lambda m, x, c: torch.view_as_complex(m(x)) ** 2, 0),
}


def dense(residuals, parameters):
    values = torch.cat([term.flatten() for term in levenberg._terms(residuals())])
    rows = (
        torch.autograd.grad(r, parameters, retain_graph=True, materialize_grads=True)
        for r in values
    )
    return values.detach(), torch.stack([torch.cat([x.flatten() for x in row]) for row in rows])


@pytest.mark.parametrize("points", [4, 40], ids=["fewer residuals", "fewer parameters"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_step_is_a_dense_solves(name, points, monkeypatch):
    def batched(columns, residuals):
        slow.update(columns)
        fill(columns, residuals)

    (function, slow_count), slow, fill = PROBLEMS[name], set(), jacobians._fill_by_batched_passes
    monkeypatch.setattr(jacobians, "_fill_by_batched_passes", batched)
    monkeypatch.setattr(levenberg, "MOST_CORRECTIONS", 0)
    model, x, constant = mlp(2, 5, 2), torch.randn(points, 2), nn.Parameter(torch.tensor(0.5))
    everything = nn.ParameterList([*model.parameters(), constant])
    values, jacobian = dense(lambda: function(model, x, constant), list(everything))
    optimizer, before = GaussNewton(everything.parameters()), flat(everything)
    optimizer.param_groups[0]["damping"] = damping = 30.0
    assert_close(optimizer.step(lambda: function(model, x, constant)), values.square().sum())
    squares = jacobian.square().sum(0)
    scales = F.pad(torch.ones(len(before) - 1), (0, 1), value=squares[-1] / squares[:-1].max() or 1)
    damped = jacobian.T @ jacobian + damping * scales.diag()
    assert_close(flat(everything) - before, -torch.linalg.solve(damped, values @ jacobian))
    assert len(slow) == slow_count
    assert not hook_count(model)
    assert all(parameter.grad is None for parameter in everything)


T = torch.arange(1.0, 17.0, dtype=torch.float64, device="cpu")

# From Moré, Garbow and Hillstrom (1981), but for the last three, whose data are made up here.
CLASSICAL = {
    "Rosenbrock": (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1]),
    "Powell, badly scaled": (lambda x: [1e4 * x[0] * x[1] - 1, (-x).exp().sum() - 1.0001], [0, 1]),
    "Brown, badly scaled": (lambda x: [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2], [1, 1]),
    "Powell, singular": (
        lambda x: [
            x[0] + 10 * x[1],
            5**0.5 * (x[2] - x[3]),
            (x[1] - 2 * x[2]) ** 2,
            10**0.5 * (x[0] - x[3]) ** 2,
        ],
        [3, -1, 0, 1],
    ),
    "Freudenstein and Roth": (
        lambda x: [
            x[0] - 13 + ((5 - x[1]) * x[1] - 2) * x[1],
            x[0] - 29 + ((x[1] + 1) * x[1] - 14) * x[1],
        ],
        [0.5, -2],
    ),
    "Jennrich and Sampson": (
        lambda x: [2 + 2 * T[:10] - (T[:10, None] * x).exp().sum(1)],
        [0.3, 0.4],
    ),
    "Brown and Dennis": (
        lambda x: [
            (x[0] + T / 5 * x[1] - (T / 5).exp()) ** 2
            + (x[2] + x[3] * (T / 5).sin() - (T / 5).cos()) ** 2
        ],
        [25, 5, -5, -1],
    ),
    "Meyer's model": (
        lambda x: [
            x[0] * (x[1] / (45 + 5 * T + x[2])).exp()
            - 0.0056 * (6181 / (390 + 5 * T)).exp()
            - T.sin()
        ],
        [0.02, 4000, 250],
    ),
    "a decay in other units": (
        lambda x: [x[0] * (-x[1] * 1e4 * T).exp() - 3e6 * (-T / 5).exp() - 1e4 * T.cos()],
        [1e5, 1e-4],
    ),
    "a line": (lambda x: [x[0] * 1e-6 * T + x[1] * 1e3 - T.sqrt()], [0, 0]),
}


@pytest.mark.parametrize("name", CLASSICAL)
def test_minima_are_minpacks(name):
    scipy = pytest.importorskip("scipy.optimize")
    function, start = CLASSICAL[name]
    steps = 400 if name == "Brown and Dennis" else 60  # its residuals stay large, which is slow

    def values(x):
        return torch.cat([term.flatten() for term in function(torch.as_tensor(x))])

    with torch.device("cpu"):
        tight = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
        peer = scipy.least_squares(values, start, method="lm", max_nfev=10**4, **tight)
        optimizer = GaussNewton([x := nn.Parameter(torch.tensor(start, dtype=torch.float64))])
        losses = [float(optimizer.step(lambda: function(x))) for _ in range(steps)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] == pytest.approx(2 * peer.cost, rel=1e-6, abs=1e-20)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-2), (torch.float64, 1e-4)])
def test_an_unknown_constant_is_found_from_new_points_at_each_step(dtype, error):
    def residuals():
        x = torch.rand(32, 1, requires_grad=True)
        (slope,) = torch.autograd.grad((u := model(x)).sum(), x, create_graph=True)
        return slope + rate * u, u - (-2 * x).exp()

    torch.set_default_dtype(dtype)
    model, rate = mlp(1, 16, 1), nn.Parameter(torch.zeros(()))
    optimizer = GaussNewton([*model.parameters(), rate])
    for _ in range(25):
        optimizer.step(residuals)
    assert rate.item() == pytest.approx(2, abs=error)


def test_a_step_draws_and_counts_as_one_call_does():
    model, draws = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)), []

    def residuals():
        draws.append(torch.randn(8, 2))
        return model(draws[-1]) - 1

    GaussNewton(model.parameters()).step(residuals)
    assert all(torch.equal(draw, draws[0]) for draw in draws[1:])
    assert not torch.equal(torch.randn(8, 2), draws[0])
    assert model[1].num_batches_tracked == 1


def test_a_run_resumes_exactly():
    model, x = mlp(2, 5, 1), torch.randn(20, 2)
    model.constant = nn.Parameter(torch.ones(()))
    (optimizer := GaussNewton(model)).step(lambda: physics(model, x, model.constant))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = GaussNewton(twin := copy.deepcopy(model))
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    optimizer.step(lambda: physics(model, x, model.constant))
    resumed.step(lambda: physics(twin, x, twin.constant))
    assert torch.equal(flat(twin), flat(model))


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda m, x: m(x) / 0, ValueError, "residual is not finite"),
        (lambda m, x: (m(x) - m(x).detach()).abs().sqrt(), ValueError, "derivative is not finite"),
        (lambda m, x: m(x).detach(), ValueError, "no trainable parameter"),
        (lambda m, x: None, TypeError, "must return a tensor"),
        (lambda m, x: m(x.repeat(10**4, 1)), MemoryError, "max_bytes"),
    ],
)
def test_a_refusal_leaves_the_weights(function, error, cause):
    model, x = mlp(2, 5, 1), torch.randn(8, 2)
    optimizer, before = GaussNewton(model, max_bytes=10**6), flat(model)
    with pytest.raises(error, match=cause):
        optimizer.step(lambda: function(model, x))
    assert torch.equal(flat(model), before)
    assert not hook_count(model)


def test_an_interrupted_step_leaves_the_weights():
    def residuals():
        if not torch.equal(flat(model), before):
            raise KeyboardInterrupt
        return F.softplus(model(torch.ones(3, 2)))

    before = flat(model := mlp(2, 5, 1))
    with pytest.raises(KeyboardInterrupt):
        GaussNewton(model).step(residuals)
    assert torch.equal(flat(model), before)


def test_a_trial_that_leaves_the_domain_is_shortened():
    optimizer = GaussNewton([x := nn.Parameter(torch.tensor(10.0))])
    for _ in range(30):
        optimizer.step(lambda: x.log() + 5)
    assert_close(x.log(), torch.tensor(-5.0))


def test_sparse_gradients_give_the_step_of_dense_ones():
    table, ids = nn.Embedding(5, 2), torch.randint(5, (3, 2))
    (sparse := copy.deepcopy(table)).sparse = True
    GaussNewton(table).step(lambda: table(ids).flatten().sin())
    GaussNewton(sparse).step(lambda: sparse(ids).flatten().sin())
    assert_close(sparse.weight, table.weight)


def test_the_number_of_residuals_may_follow_the_weights_down_to_none():
    def violations():
        excess = model(x) - x[:, :1]
        return excess[excess > 0]

    optimizer, x = GaussNewton(model := mlp(2, 5, 1)), torch.randn(40, 2)
    for _ in range(20):
        optimizer.step(violations)
    assert not len(violations())


@pytest.mark.float32
def test_a_damping_that_leaves_the_weights_as_they_are_falls():
    x, y = torch.linspace(2000, 2001, 50).unsqueeze(1), torch.linspace(0, 3, 50).unsqueeze(1)
    optimizer = GaussNewton(line := nn.Linear(1, 1))
    optimizer.step(lambda: 1e6 * (line(x) - y))
    for _ in range(40):
        optimizer.step(lambda: line(x) - y)
    assert line.weight.item() == pytest.approx(3, abs=0.01)


@pytest.mark.float32
def test_trials_under_autocast_see_their_own_weights():
    optimizer, x = GaussNewton(line := nn.Linear(2, 1)), torch.randn(8, 2)
    with torch.autocast(x.device.type, torch.bfloat16):
        losses = [optimizer.step(lambda: line(x) - x[:, :1]) for _ in range(3)]
    assert losses[2] < losses[0] / 100


def test_an_unused_parameter_does_not_hide_why_a_step_is_refused():
    used, unused = nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(2))
    with pytest.raises(ValueError, match="derivative is not finite"):
        GaussNewton([*(model := nn.Linear(2, 1)).parameters(), used, unused]).step(
            lambda: (0 * model(used.expand(3, 2))).sqrt()
        )


def test_it_takes_over_from_a_kfac_that_is_still_open():
    model, x = mlp(2, 5, 1), torch.randn(20, 2)
    first = KFAC(model)
    sum(term.square().sum() for term in physics(model, x)).backward()
    first.step()
    (twin := mlp(2, 5, 1)).load_state_dict(model.state_dict())
    for network in model, twin:
        GaussNewton(network).step(partial(physics, network, x))
    assert_close(flat(model), flat(twin))
