"""A step slows down as its gradient vanishes, and only then."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import past_the_fit
from kfacopt import KFAC
from kfacopt.preconditioners import orthogonal
from tests.helpers import mlp, train
from tests.preconditioners.references import unit


def steps_under(gradients):
    """A hidden weight's steps under these gradients, at `lr=1`."""
    model = nn.Sequential(nn.Linear(20, 16, bias=False), nn.Linear(16, 2))
    optimizer, weight = KFAC(model, lr=1, factor_every=10_000), model[0].weight
    model(torch.randn(8, 20)).square().sum().backward()
    steps = []
    for gradient in gradients:
        before, weight.grad = weight.detach().clone(), gradient
        optimizer.step()
        steps.append(before - weight.detach())
    return steps


@pytest.mark.parametrize("is_steady", [True, False])
@pytest.mark.parametrize(("small_model", "size"), [(2**20, 0.7), (0, 0.3)], ids=["whole", "bands"])
def test_a_vanishing_gradient_shortens_the_step(is_steady, small_model, size, monkeypatch):
    monkeypatch.setattr(orthogonal, "SMALL_MODEL", small_model)
    direction = unit(torch.randn(16, 20) * torch.logspace(0, -1, 20))
    norms = [0.95**step for step in range(80)]
    signs = [1 if is_steady else (-1) ** step for step in range(80)]
    steps = steps_under([direction * norm * sign for norm, sign in zip(norms, signs, strict=True)])
    fast = sum(norms[:10]) / 10
    for norm in norms[10:]:
        fast = 0.9 * fast + 0.1 * norm
    rms = [step.square().mean().sqrt().item() for step in steps]
    assert rms[:20] == pytest.approx([size] * 20)
    assert rms[-1] == pytest.approx(size * 2 * fast / (sum(norms) / 80))
    # Only a steady gradient is followed as it is.
    assert torch.allclose(unit(steps[-1]), direction) is is_steady
    assert not torch.allclose(unit(steps[10]), direction, atol=0.01)


def test_steps_without_a_gradient_do_not_count_as_vanishing():
    gradient = torch.randn(16, 20)
    *_, idle, last = steps_under([gradient] * 5 + [0 * gradient] * 60 + [gradient])
    assert not idle.any()
    assert last.square().mean().sqrt().item() == pytest.approx(0.7)


@pytest.mark.float32
def test_past_the_fit_it_keeps_up_with_adamw():
    (ours, our_logit), (theirs, their_logit) = (
        torch.tensor([past_the_fit.train(name, 0.01, 200, seed) for seed in range(3)]).mean(0)
        for name in ("kfac", "adamw")
    )
    assert ours > theirs - 2
    assert our_logit < 3 * their_logit


def test_an_ill_conditioned_regression_still_converges_further_than_under_adamw():
    x = 2 * torch.rand(128, 2) - 1
    batches, ends = [(x, (4 * x[:, :1]).sin() * (3 * x[:, 1:]).cos())] * 300, []
    for kind in KFAC, torch.optim.AdamW:
        model = mlp(2, 32, 32, 1)
        optimizer = kind(model.parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
        optimizer.register_step_post_hook(lambda *_, schedule=schedule: schedule.step())
        ends.append(train(model, optimizer, batches, F.mse_loss)[-1])
    assert ends[0] < ends[1] / 10
