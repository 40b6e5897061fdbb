"""What all three optimizers promise as `torch.optim.Optimizer`s."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import DiagGGN
from kfacopt.layers.roles import Role
from kfacopt.optim.checkpoint import describe_layout
from kfacopt.preconditioners.policy import STEP_RMS
from tests.helpers import (
    INTERVALS,
    UPDATES,
    Tagger,
    assert_same_weights,
    flat,
    hook_count,
    mlp,
    tagger_batches,
    token_loss,
    train,
)

CE = {"loss": "cross_entropy"}


@pytest.mark.float32
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("update", UPDATES)
def test_it_learns(kind, curvature, update):
    model, options = Tagger(), {"lr": 0.03}
    if update == "natural":
        options = {"lr": 0.03, "damping": 0.01, "kl_clip": 0.01}
    before = copy.deepcopy(model)
    optimizer = kind(model, curvature=curvature, update=update, **options, **CE)
    losses = train(model, optimizer, [(x, x.roll(1, 1)) for x, _ in tagger_batches(40, size=32)])
    assert losses[-1] < 0.5 * losses[0]
    assert all(
        (old != new).all() for old, new in zip(before.parameters(), model.parameters(), strict=True)
    )


@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize(("update", "scale"), [(None, 1024), (None, 1e-3), ("normalized", 1024)])
def test_the_losss_scale_does_not_matter(kind, curvature, update, scale):
    model = Tagger()
    twin = copy.deepcopy(model)
    for net, factor in (model, 1), (twin, scale):
        optimizer = kind(net, curvature=curvature, update=update, **CE)
        train(net, optimizer, tagger_batches(12), lambda z, y, c=factor: c * token_loss(z, y))
    assert_same_weights(model, twin)


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
def test_a_zero_gradient_gives_a_zero_step(kind, update, curvature):
    model = Tagger()
    before, optimizer = flat(model), kind(model, update=update, curvature=curvature, **CE)
    train(model, optimizer, tagger_batches(3), lambda z, y: 0 * token_loss(z, y))
    assert torch.equal(flat(model), before)
    train(model, optimizer, tagger_batches(2))
    assert flat(model).isfinite().all()
    assert optimizer.summary().coverage > 0.9


def test_weight_and_bias_in_different_groups(kind):
    model, batch = mlp(3, 4, 3), [(torch.randn(8, 3), torch.randint(3, (8,)))]
    start, split = copy.deepcopy(model), copy.deepcopy(model)
    train(model, kind(model, lr=0.1, **CE), batch)
    groups = [
        {"params": [split[0].bias, split[2].bias], "lr": 0.3},
        {"params": [split[0].weight, split[2].weight], "weight_decay": 0.5},
    ]
    train(split, kind(groups, lr=0.1, **CE), batch)
    for old, joint, apart in zip(*(net[::2] for net in (start, model, split)), strict=True):
        torch.testing.assert_close(apart.bias - old.bias, 3 * (joint.bias - old.bias))
        torch.testing.assert_close(apart.weight, joint.weight - 0.05 * old.weight)


def test_schedulers_and_changed_options_take_effect_at_once(kind):
    model, batches = nn.Linear(3, 4), [(torch.randn(8, 3), torch.randint(3, (8,)))]
    optimizer = kind(model, momentum=0, factor_every=9, eigen_every=9, **CE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10, cycle_momentum=False)
    for _ in range(2):
        train(model, optimizer, batches)
        scheduler.step()
    group, before = optimizer.param_groups[0], flat(model)
    group.update(damping=1e12)
    train(model, optimizer, batches)
    # So much damping leaves a head its plain gradient.
    step, grad = before - flat(model), torch.cat([p.grad.flatten() for p in model.parameters()])
    size = group["lr"] * STEP_RMS[Role.HEAD] / grad.square().mean().sqrt()
    torch.testing.assert_close(step, size * grad)


@pytest.mark.parametrize("how", ["add_param_group", "add a bias", "thaw"])
@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
def test_parameters_that_join_later(kind, how, given):
    model, batches = mlp(3, 4, 3), [(torch.randn(8, 3), torch.randint(3, (8,)))] * 3
    late = [model[0].bias] if how == "add a bias" else list(model[0].parameters())
    first = [p for p in model.parameters() if how == "thaw" or p not in set(late)]
    for parameter in late:
        parameter.requires_grad_(how != "thaw")
    optimizer = kind(first, model=model if given else None, factor_every=50, **CE)
    before = late[0].clone()
    train(model, optimizer, batches)
    assert torch.equal(late[0], before)
    if how == "thaw":
        model.requires_grad_()
    else:
        model.zero_grad()
        optimizer.add_param_group({"params": late, "lr": 0.01})
    train(model, optimizer, batches)
    assert not torch.equal(late[0], before)
    assert optimizer.state[model[0].weight]["ready"]
    assert "weight and bias" in describe_layout(optimizer.state[model[0].weight]["layout"])
    assert optimizer.summary().coverage == 1


def test_a_step_without_gradients_does_nothing(kind):
    optimizer = kind(Tagger(), **CE)
    assert optimizer.step(lambda: 3) == 3
    assert optimizer.param_groups[0]["step"] == 0


def test_hooks_are_on_only_for_steps_that_collect(kind, monkeypatch):
    model, seen, decomposed = Tagger(), [], []
    eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: decomposed.append(len(seen) - 1) or eigh(x))
    optimizer = kind(model, factor_every=3, eigen_every=5, **CE)
    for batch in tagger_batches(11):
        seen.append(hook_count(model) > 0)
        train(model, optimizer, [batch])
    assert [step for step, hooked in enumerate(seen) if hooked] == [0, 3, 6, 9]
    assert set(decomposed) == (set() if kind is DiagGGN else {0, 5, 10})


def test_layers_that_take_turns_all_stay_fresh(kind):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
    optimizer = kind(layers, loss="mse")
    optimizer.param_groups[0]["step"] = 1000
    for step in range(80):
        train(layers[step % 2], optimizer, [(torch.randn(4, 2), torch.randn(4, 2))], F.mse_loss)
    assert all(optimizer.state[layer.weight]["collections"] for layer in layers)


@pytest.mark.parametrize("how", ["close", "drop"])
@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
def test_hooks_go_with_the_optimizer(kind, how, given):
    model = Tagger()
    optimizer = kind(model if given else model.parameters(), factor_every=1, **CE)
    loss = token_loss(model(tagger_batches(1)[0][0]), tagger_batches(1)[0][1])
    assert hook_count(model) > 0
    gc.disable()
    try:
        if how == "close":
            optimizer.close()
            with pytest.raises(RuntimeError, match="closed"):
                optimizer.step()
        else:
            gone, optimizer = weakref.ref(optimizer), None
            assert gone() is None
    finally:
        gc.enable()
    assert hook_count(model) == 0
    assert not nn.modules.module._global_forward_pre_hooks
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    loss.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, r"lr must be a number in \[0, inf\)"),
        ({"lr": float("nan")}, "lr must"),
        ({"momentum": 1}, r"momentum must be a number in \[0, 1\)"),
        ({"weight_decay": -0.1}, "weight_decay"),
        ({"damping": 0}, r"damping must be a number in \(0, inf\)"),
        ({"damping": "adaptive"}, '"auto"'),
        ({"damping": "auto"}, 'needs update="natural"'),
        ({"kl_clip": 0.1}, 'needs update="natural"'),
        ({"kl_clip": 0, "update": "natural"}, "kl_clip"),
        ({"curvature": "fisher"}, "'empirical', 'sampled', 'exact'"),
        ({"update": "newton"}, "'orthogonal', 'normalized', 'natural'"),
        ({"sharing": "sum"}, "'expand', 'reduce'"),
        ({"loss": "l1", "curvature": "empirical"}, "'cross_entropy', 'mse', 'bce_with_logits'"),
        ({"loss": nn.L1Loss(), "curvature": "exact"}, 'L1Loss.*curvature="empirical"'),
        ({"loss": ("mse", "l1")}, "'cross_entropy'.*not 'l1'"),
        ({"loss": None, "curvature": "exact"}, "Pass loss="),
        ({"loss": nn.MSELoss(reduction="none"), "update": "natural"}, "reduction"),
        ({"factor_every": 0}, "factor_every must be an integer of 1 or more"),
        ({"eigen_every": 2.5}, "eigen_every"),
        ({"factor_decay": 1}, "factor_decay"),
        ({"max_factor_dim": 0}, "max_factor_dim"),
        ({"max_patches": "all"}, "max_patches"),
        ({"class_dim": "last"}, "class_dim"),
        ({"output": "logits"}, "output must be a function"),
        ({"grad_scaler": True}, "grad_scaler"),
        ({"process_group": 0}, "process_group"),
        ({"skip": ["hed"]}, "'hed' is none"),
        ({"model": nn.Linear(1, 1)}, "None of the parameters"),
        ({"model": "tagger"}, "model must"),
    ],
)
def test_bad_arguments(kind, options, message):
    model = Tagger()
    with pytest.raises((ValueError, TypeError), match=message):
        kind(model, **CE | options)
    assert hook_count(model) == 0


@pytest.mark.parametrize("group", [{"lr": -1}, {"damping": "auto"}, {"factor_every": 2}])
def test_a_bad_group_is_not_added(kind, group):
    optimizer = kind(Tagger(), **INTERVALS, **CE)
    with pytest.raises(ValueError, match=next(iter(group))):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], **group})
    assert len(optimizer.param_groups) == 1


def test_lazy_layers_are_refused(kind):
    with pytest.raises(ValueError, match="Run it once"):
        kind(nn.LazyLinear(3), **CE)


def test_diag_ggn_asks_for_a_loss():
    with pytest.raises(ValueError, match=r'loss=.*curvature="empirical"'):
        DiagGGN(Tagger())
