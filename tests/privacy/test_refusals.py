"""Where the guarantee would not hold, a call raises before any weight moves."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests import zoo
from tests.helpers import assert_same_state, assert_same_weights, hook_count, mlp, train
from tests.privacy.mechanism import clipped, gradient_rows, private, step_on


def mixing(run, shape=(3,)):
    return lambda: (zoo.Net(run, f=nn.Linear(3, 3)), zoo.noise(*shape))


REFUSED = zoo.INEXACT | {
    "input centred": (mixing(lambda m, x: m.f(x - x.mean(0))), "changes when other samples"),
    "centred behind a detach": (
        mixing(lambda m, x: (h := m.f(x)) - h.mean(0).detach()),
        "changes when other samples",
    ),
    "centred, beside a mask's huge entries": (
        mixing(
            lambda m, x: ((h := m.f(x)) - h.mean(0).detach()).index_fill(1, torch.tensor(0), -1e9)
        ),
        "changes when other samples",
    ),
    "frozen, with the wrong axis": (
        lambda: (
            zoo.stack(
                nn.Embedding(7, 4).requires_grad_(False),
                nn.TransformerEncoderLayer(4, 2, 6).requires_grad_(False),
                nn.Linear(4, 2),
            ),
            zoo.ids(),
        ),
        "not its own",
    ),
    "initialized from the data": (
        lambda: (
            zoo.Net(
                lambda m, x: x + (m.shift.data.copy_(x[0]), m.shift)[1],
                shift=nn.Parameter(torch.zeros(3)),
            ),
            zoo.noise(3),
        ),
        "The forward changed 'shift'",
    ),
    "one pair mixed": (
        mixing(lambda m, x: (h := m.f(x)) + h[[0, 1, 2, 0]]),
        "one sample's gradient reaches another",
    ),
    "running statistics": (
        lambda: (
            zoo.stack(nn.InstanceNorm1d(2, track_running_stats=True), nn.Linear(3, 2)),
            zoo.noise(2, 3),
        ),
        "changed '0.running_mean'",
    ),
    "renormalized embedding": (lambda: (nn.Embedding(7, 3, max_norm=0.1), zoo.ids()), "max_norm"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_models(case):
    build, message = REFUSED[case]
    model, x = build()
    before = copy.deepcopy(model.state_dict())
    optimizer = private(model, torch.optim.SGD(model.parameters(), lr=1))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=message):
            optimizer.backward(zoo.losses_of(model(x)))
    optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


LOSSES = {
    "mean": (lambda model, each: each.mean(), "one loss for each example"),
    "per output": (lambda model, each: each.unsqueeze(1), "one loss for each example"),
    "some of them": (lambda model, each: each[:2], "each of the 2 samples"),
    "expanded mean": (lambda model, each: each.mean().expand(4), "reaches another"),
    "normalized": (lambda model, each: each / each.sum(), "reaches another"),
    "penalty": (lambda model, each: each + model[0].weight.sum(), "'0.weight' is used outside"),
    "detached": (lambda model, each: each.detach(), "no layer that this optimizer trains"),
}


@pytest.mark.parametrize("case", LOSSES)
def test_losses(case):
    spoil, message = LOSSES[case]
    model = mlp(3, 4, 2)
    optimizer = private(model)
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.backward(spoil(model, zoo.losses_of(model(zoo.noise(3)))))
    assert not step_on(optimizer, model).any()


def test_padding_trimmed_to_the_longest_example_is_no_mixing():
    def run(m, ids):
        ids = ids[:, : int(ids.count_nonzero(1).max())]
        return (m.conv(m.tokens(ids).mT) * (ids != 0).unsqueeze(1)).sum(2)

    parts = {"tokens": nn.Embedding(9, 4, padding_idx=0), "conv": nn.Conv1d(4, 3, 3, padding=1)}
    model, lengths = zoo.Net(run, **parts), torch.arange(12, 20).unsqueeze(1)
    ids = torch.randint(1, 9, (8, 20)) * (torch.arange(20) < lengths)
    expected = clipped(gradient_rows(model, ids).values(), 0.1)
    assert_close(step_on(private(model), model, ids), expected)


def test_a_part_that_starts_to_track_statistics_later():
    norm = nn.InstanceNorm1d(2, track_running_stats=True).eval()
    parts, x = nn.ModuleList([norm, nn.Linear(3, 2)]), zoo.noise(2, 3)
    optimizer = private(parts)
    for _ in range(5):
        optimizer.backward(zoo.losses_of(parts[1](parts[0](x))))
    with pytest.raises(RuntimeError, match=r"changed '0\.running_mean'"):
        norm.train()(x)
    assert not norm.running_mean.any()


def test_the_wrapped_optimizer_cannot_be_stepped_directly():
    model = mlp(3, 2)
    optimizer = private(model, inner := torch.optim.SGD(model.parameters(), lr=1))
    model(zoo.noise(3)).sum().backward()
    with pytest.raises(RuntimeError, match="stepped directly"):
        inner.step()
    optimizer.close()
    inner.step()


def test_mixing_that_begins_later():
    model, x = mixing(lambda m, x: (h := m.f(x)) + h.mean(0) if m.mixes else m.f(x))()
    model.mixes, optimizer = False, private(model)
    for _ in range(5):
        step_on(optimizer, model, x)
    model.mixes = True
    with pytest.raises(RuntimeError, match="reaches another"):
        step_on(optimizer, model, x)


def test_a_layer_is_probed_when_its_first_gradient_comes():
    parts = {"f": nn.Embedding(7, 3), "g": nn.Linear(3, 2)}
    # This mixes gradients and not values.
    model = zoo.Net(lambda m, x: m.g((h := m.f(x)) + (h - h.detach()).mean(0)), **parts)
    nn.init.zeros_(model.g.weight)
    optimizer = private(model)
    for _ in range(5):
        step_on(optimizer, model, zoo.ids())
    nn.init.ones_(model.g.weight)
    with pytest.raises(RuntimeError, match="reaches another"):
        step_on(optimizer, model, zoo.ids())


@pytest.mark.parametrize("through_model", [True, False])
def test_an_ordinary_backward_is_never_released(through_model):
    model, x = mlp(3, 4, 2), zoo.noise(3)
    plain = copy.deepcopy(model)
    optimizer = private(model, torch.optim.SGD(model.parameters(), lr=1))
    (model(x) if through_model else model[0].weight).sum().backward()
    with pytest.raises(RuntimeError, match="ordinary backward"):
        optimizer.step()
    optimizer.zero_grad()
    model[0].weight.grad = torch.ones(4, 3)
    optimizer.step()
    assert_same_weights(model, plain, atol=0)


@pytest.mark.float32
@pytest.mark.parametrize("unscales", [False, True])
def test_a_grad_scaler(unscales):
    model, x = mlp(3, 2), zoo.noise(3)
    optimizer, scaler = private(model), torch.amp.GradScaler(x.device.type)
    optimizer.backward(scaler.scale(zoo.losses_of(model(x))))
    if unscales:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="bfloat16 autocast"):
        scaler.step(optimizer)
    assert not step_on(optimizer, model).any()


def test_our_optimizers_never_hold_private_curvature(kind):
    model, x, y = mlp(3, 4, 3), torch.randn(8, 3), torch.randint(3, (8,))
    whiten = {"whiten": [torch.randn(8, 3)], "loss": "cross_entropy"}
    used = kind(model, loss="cross_entropy")
    train(model, used, [(x, y)])
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        private(model, used, **whiten)
    used.close()
    with pytest.raises(ValueError, match="pass whiten="):
        private(model, kind(model, loss="cross_entropy"))

    twin = copy.deepcopy(model)
    adam = torch.optim.Adam(twin.parameters(), 3e-3, eps=1e-16)
    optimizer = private(model, inner := kind(model, loss="cross_entropy"), **whiten)
    for net, wrapper in (model, optimizer), (twin, private(twin, adam, **whiten)):
        for _ in range(3):
            step_on(wrapper, net, x, losses_of=lambda z: F.cross_entropy(z, y, reduction="none"))
    assert_same_weights(model, twin)
    assert inner.summary().coverage == 0

    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        optimizer.load_state_dict(before | {"state": used.state_dict()["state"]})
    assert_same_state(optimizer.state_dict(), before)
    inner.load_state_dict(used.state_dict())
    with pytest.raises(ValueError, match="curvature from earlier batches"):
        optimizer.step()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_norm": 0}, "max_norm must"),
        ({"max_norm": {"0": 1}}, "no bound for '2.weight'"),
        ({"max_norm": {"head": 1}}, "'head', which is no module"),
        ({"noise_multiplier": -1}, "noise_multiplier must"),
        ({"noise_multiplier": 1}, "dataset_size must"),
        ({"expected_batch_size": 9, "dataset_size": 8}, "exceeds dataset_size"),
        ({"whiten": []}, "needs loss="),
        ({"whiten": [], "loss": nn.L1Loss()}, "known Hessian"),
        ({"loss": "mse"}, "need whiten="),
        ({"damping": 0.1}, "need whiten="),
    ],
)
def test_arguments(options, message):
    model = mlp(3, 4, 2)
    with pytest.raises(ValueError, match=message):
        private(model, **options)
    assert hook_count(model) == 0


def test_the_class_axis_of_sequences_is_not_guessed():
    model, x = nn.Linear(3, 3), zoo.noise(3, 3)
    with pytest.raises(ValueError, match="class_dim="):
        private(model, whiten=[x], loss="cross_entropy")


def test_hooks_go_with_the_optimizer():
    model = mlp(3, 2)
    optimizer = private(model)
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(optimizer)
    optimizer.close()
    with pytest.raises(RuntimeError, match="closed"):
        optimizer.step()
    gc.disable()
    step_on(private(model), model, zoo.noise(3))
    gc.enable()
    assert hook_count(model) == 0
