"""Degenerate data and failing arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import EKFAC, KFAC, DiagGGN
from tests.helpers import UPDATES, Tagger, flat, mlp, tagger_batches, train

pytestmark = pytest.mark.float32

INPUTS = {
    "rank 1": lambda: torch.randn(1, 2, 4).expand(8, 2, 4),
    "zero": lambda: torch.zeros(8, 2, 4),
    "tiny": lambda: 1e-6 * torch.randn(8, 2, 4),
    "huge": lambda: 1e6 * torch.randn(8, 2, 4),
    "huge, rank 1": lambda: 1e6 * torch.randn(1, 2, 4),
    "one sample": lambda: torch.randn(1, 2, 4),
    "no samples": lambda: torch.randn(0, 2, 4),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize(
    ("loss", "curvature"), [("mse", "empirical"), ("cross_entropy", "sampled"), ("mse", "exact")]
)
@pytest.mark.parametrize("inputs", INPUTS)
def test_weights_stay_finite(kind, inputs, loss, curvature, update):
    model = nn.Sequential(
        nn.Conv1d(2, 4, 2, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(12, 5, bias=False),
        nn.LayerNorm(5), nn.Linear(5, 3),
    )  # fmt: skip
    optimizer = kind(model, loss=loss, curvature=curvature, update=update)
    x = INPUTS[inputs]()
    y = torch.randn(len(x), 3).softmax(1)
    train(model, optimizer, [(x, y)] * 5, F.mse_loss if loss == "mse" else F.cross_entropy)
    assert flat(model).isfinite().all()


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_failed_decomposition_keeps_the_last_basis(kind, update, good_steps, monkeypatch):
    def fail(matrices):
        raise torch.linalg.LinAlgError("did not converge")

    model = Tagger()
    optimizer = kind(model, loss="cross_entropy", update=update, factor_every=1, eigen_every=1)
    train(model, optimizer, tagger_batches(good_steps))
    state = optimizer.state[model.head.weight]
    key = "input_root" if "input_root" in state else "input_basis"
    basis, before = state[key].clone(), model.head.weight.clone()
    with monkeypatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", fail)
        with pytest.warns(RuntimeWarning, match="eigendecomposition failed for 'tokens'"):
            train(model, optimizer, tagger_batches(2))
    assert torch.equal(state[key], basis)
    assert flat(model).isfinite().all()
    assert not torch.equal(model.head.weight, before)
    train(model, optimizer, tagger_batches(1))
    assert not torch.equal(state[key], basis)


def test_statistics_that_overflow_are_left_out(kind):
    model = nn.Linear(3, 2)
    optimizer = kind(model, loss="mse", factor_every=1)
    train(model, optimizer, [(torch.randn(4, 3), None)], lambda z, _: z.sum())
    with pytest.warns(RuntimeWarning, match="not finite"):
        train(model, optimizer, [(1e25 * torch.randn(4, 3), None)], lambda z, _: 1e-25 * z.sum())
    assert optimizer.state[model.weight]["collections"] == 1
    assert flat(model).isfinite().all()


@pytest.mark.parametrize(("update", "most"), [("orthogonal", 10.01), ("normalized", 3.3)])
def test_a_few_tokens_of_a_large_table_take_a_modest_step(kind, update, most):
    model = nn.Embedding(100_000, 4)
    before = model.weight.clone()
    optimizer = kind(model, lr=1, loss="mse", update=update)
    train(model, optimizer, [(torch.arange(4), torch.ones(4, 4))], F.mse_loss)
    assert 0.39 < (model.weight - before)[:4].square().mean().sqrt() < most
    assert torch.equal(model.weight[4:], before[4:])


@pytest.mark.parametrize("update", ["orthogonal", "normalized"])
def test_a_token_that_the_diagonal_has_not_met_takes_a_modest_step(update):
    model = nn.Sequential(nn.Embedding(50, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    optimizer = DiagGGN(model, 1e-3, loss="cross_entropy", update=update, factor_every=100)
    train(model, optimizer, [(torch.randint(49, (200,)), torch.randint(4, (200,)))])
    before = model[0].weight.clone()
    train(model, optimizer, [(torch.arange(200) % 50, torch.randint(4, (200,)))])
    steps = (model[0].weight - before).abs().amax(1)
    assert 0 < steps[49] < 10 * 1e-3
    assert steps[:49].median() > 0.1 * 1e-3


@pytest.mark.parametrize(("kind", "dropout"), [(KFAC, 0.1), (EKFAC, 0), (DiagGGN, 0)])
def test_auto_damping_recovers_from_a_start_far_too_high(kind, dropout):
    x = torch.randn(128, 4)
    y = (x @ torch.randn(4, 2)).sin()

    def final(start, adapt, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(mlp(4, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 2))
        options = {"loss": "mse", "curvature": "exact", "update": "natural", "momentum": 0}
        optimizer = kind(model, lr=0.5, damping="auto" if adapt else start, **options)
        optimizer.param_groups[0]["damping"] = start

        def closure():
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), y)
            loss.backward()
            return loss

        for _ in range(80):
            optimizer.step(closure)
        return F.mse_loss(model.eval()(x), y).item(), optimizer.param_groups[0]["damping"]

    def finals(start, adapt):
        """Dropout's noise in a single run is as large as the margin allowed."""
        return torch.tensor([final(start, adapt, seed) for seed in range(4 if dropout else 1)]).T

    tuned, stuck = finals(0.1, adapt=True)[0].mean(), finals(1000.0, adapt=False)[0].mean()
    recovered, damping = finals(1000.0, adapt=True)
    assert recovered.mean() - tuned < 0.02 * (stuck - tuned)
    assert damping.max() < 10


def test_auto_damping_takes_back_a_bad_step_and_leaves_no_other_trace(kind):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    x, before, after_first = torch.randn(8, 3), flat(model), []
    optimizer = kind(model, lr=1e4, loss="mse", update="natural", damping="auto")
    with pytest.raises(ValueError, match="closure"):
        optimizer.step()

    def closure():
        loss = model(x).square().mean()
        loss.backward()
        after_first.append(
            (model[0].weight.grad.clone(), model[1].running_mean.clone(), torch.get_rng_state())
        )
        return loss

    optimizer.step(closure)
    assert torch.equal(flat(model), before)
    assert optimizer.param_groups[0]["damping"] > optimizer.defaults["damping"]
    now = model[0].weight.grad, model[1].running_mean, torch.get_rng_state()
    assert all(map(torch.equal, now, after_first[0]))
