"""A step lengthens while its gradient agrees with itself, and shortens as that vanishes."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.everyday import runs, tasks
from benchmarks.features import past_the_fit
from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.preconditioners import orthogonal, policy
from tests.helpers import mlp, train
from tests.preconditioners.references import by_svd


def rms(x):
    return x.square().mean().sqrt()


def steps_under(gradients, rows=128, **options):
    """A hidden weight's steps under these gradients, at `lr=1` and with no trace of curvature."""
    model = nn.Sequential(nn.Linear(20, 16, bias=False), nn.Linear(16, 2))
    optimizer = KFAC(model, lr=1, factor_every=10_000, damping=1e14, **options)
    model(torch.randn(rows, 20)).square().sum().backward()
    steps, weight = [], model[0].weight
    for gradient in gradients:
        before, weight.grad = weight.detach().clone(), gradient
        optimizer.step()
        steps.append(before - weight.detach())
    return steps


@pytest.mark.parametrize("seed", range(6))
def test_the_steps_follow_the_manuals_rule(seed):
    draw = random.Random(seed)
    beta1, signal, gradients = draw.choice([0.5, 0.9, 0.95]), torch.randn(16, 20), []
    for _ in range(4):  # spells of agreement or none, in which the gradient may fade
        sign, noise, fading = draw.choice([1, 1, -1]), draw.choice([0.1, 9]), draw.choice([1, 0.8])
        for _ in range(30):
            signal = signal * sign * fading
            gradients.append(signal + noise * rms(signal) * torch.randn(16, 20))
    beta, mean, squares, share = beta1**2, torch.zeros(16, 20), [], 0
    for g, step in zip(gradients, steps_under(gradients, momentum=beta1), strict=True):
        share = min(max(share + 0.05 * ((g * mean).sum().sign() - 0.5), 0), 1)
        mean = beta * mean + (1 - beta) * g
        ahead = beta * mean + (1 - beta) * g
        squares.append(g.square().sum())
        scale = min(1, 16 * ahead.norm() / torch.stack(squares).mean().sqrt())
        direction = by_svd(ahead)
        plain = ahead / (ahead.square().mean(0) / ahead.square().mean() + 1e-4) ** 0.75
        expected = scale * (0.7 * direction / rms(direction) + 1.5 * share * plain / rms(plain))
        assert (step - expected).norm() < 1e-6 + 5e-3 * expected.norm()


def test_a_lasting_direction_is_followed_further_than_adamw_would_and_a_swinging_one_is_not():
    gradient = torch.randn(16, 1) * torch.randn(20)
    *_, lasting = steps_under(
        [gradient + 10 * rms(gradient) * torch.randn(16, 20) for _ in "." * 200]
    )
    assert rms(lasting) > 1
    *_, swinging = steps_under([gradient * (-1) ** step for step in range(200)])
    assert rms(swinging).item() == pytest.approx(0.7)


@pytest.mark.float32
@pytest.mark.parametrize("scale", [0, 1e21])
def test_a_gradient_of_zero_or_too_large_to_square_takes_no_step_and_stalls_none(scale):
    gradient = torch.randn(16, 20)
    *_, idle, last = steps_under([gradient] + [scale * gradient] * 60 + [gradient], momentum=0)
    assert not idle.any()
    assert rms(last).item() == pytest.approx(0.7, rel=1e-4)


@pytest.mark.parametrize("rows", [4, 64, 1024])
def test_the_size_is_the_same_in_a_small_and_a_large_model_at_every_step(rows, monkeypatch):
    monkeypatch.setattr(policy, "NARROW", 4)
    monkeypatch.setattr(policy, "BASE_RANK", 8)
    gradient, sizes = torch.randn(16, 20), []
    for small_model in 2**20, 0:
        monkeypatch.setattr(orthogonal, "SMALL_MODEL", small_model)
        steps = steps_under([gradient * (-1) ** step for step in range(100)], rows)
        sizes += [rms(step).item() for step in steps]
    assert sizes == pytest.approx([{4: 0.35, 64: 0.7, 1024: 0.7 * 2**0.5}[rows]] * 200)


MASKS = {
    "entries": (2, lambda shape: torch.rand(shape) < 0.3),
    "rows": (2, lambda shape: (torch.arange(shape[0]) < 3).unsqueeze(1).expand(shape)),
    "a row of the head": (4, lambda shape: (torch.arange(shape[0]) < 1).unsqueeze(1).expand(shape)),
    "an embedding's entries": (0, lambda shape: torch.rand(shape) < 0.5),
}


@pytest.mark.parametrize("update", ["orthogonal", "normalized"])
@pytest.mark.parametrize("mask", MASKS)
def test_masked_entries_stay_and_the_others_move_as_far_as_they_would(kind, update, mask):
    (index, choose), moves = MASKS[mask], []
    for is_masked in True, False:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(100, 32), nn.Tanh(), *mlp(32, 32, 8))
        weight, batches = model[index].weight, [(x, x % 8) for x in torch.randint(100, (10, 64))]
        free, before = choose(weight.shape), weight.detach().clone()
        if is_masked:
            weight.register_hook(partial(torch.mul, free))
        train(model, kind(model, loss="cross_entropy", update=update), batches)
        assert (weight - before)[~free].any() != is_masked
        moves.append(rms((weight - before)[free]))
    assert 0.7 < moves[0] / moves[1] < 1.4


@pytest.mark.float32
@pytest.mark.parametrize(
    ("kind", "name"), [(KFAC, "friedman"), (KFAC, "value"), (EKFAC, "friedman"), (DiagGGN, "value")]
)
def test_at_a_customary_rate_it_is_ahead_of_adamw(kind, name):
    task = tasks.load(name, None)
    ours = runs.train(task, partial(kind, curvature="empirical"), 1e-3, "constant", seed=0)
    assert ours < runs.train(task, torch.optim.AdamW, 1e-3, "constant", seed=0)


@pytest.mark.float32
def test_past_the_fit_it_keeps_up_with_adamw():
    (ours, our_logit), (theirs, their_logit) = (
        torch.tensor([past_the_fit.train(name, 0.01, 200, seed) for seed in range(3)]).mean(0)
        for name in ("kfac", "adamw")
    )
    assert ours > theirs - 4
    assert our_logit < 3 * their_logit


@pytest.mark.float32
def test_long_past_the_fit_the_logits_do_not_run_away():
    ours, theirs = (past_the_fit.train(name, 0.03, 2500, 0)[1] for name in ("kfac", "adamw"))
    assert ours < 3 * theirs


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


@pytest.mark.parametrize(
    ("width", "rows", "hidden", "embedding"),
    [(16, 4096, 0.7, 2.8), (64, 512, 0.99, 3.96), (256, 4096, 1.4, 5.6), (256, 32, 0.35, 2.8)],
)
def test_the_size_grows_with_the_width_as_far_as_the_rows_allow(width, rows, hidden, embedding):
    model = nn.Sequential(nn.Embedding(300, width), nn.Linear(width, width), nn.Linear(width, 2))
    optimizer = KFAC(model)
    model(torch.randint(300, (rows,))).square().sum().backward()
    optimizer.step()
    sizes = [treatment.step_rms for treatment in optimizer._planner.plan.treatments.values()]
    assert sizes == pytest.approx([embedding, hidden, 0.7], rel=0.01)
