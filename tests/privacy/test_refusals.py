"""Where the guarantee would not hold, a call raises before any weight moves."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests import zoo
from tests.helpers import assert_same_weights, hook_count, mlp
from tests.privacy.mechanism import private, step_on

REFUSED = {
    **{name: case for name, case in zoo.INEXACT.items() if "batch norm" in name},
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
            step_on(optimizer, model, x)
    optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_part_that_starts_to_track_statistics_later():
    norm = nn.InstanceNorm1d(2, track_running_stats=True).eval()
    model, x = nn.Sequential(norm, nn.Linear(3, 2)), zoo.noise(2, 3)
    step_on(optimizer := private(model), model, x)
    with pytest.raises(RuntimeError, match=r"changed '0\.running_mean'"):
        step_on(optimizer, model.train(), x)
    assert not norm.running_mean.any()


def test_the_wrapped_optimizer_cannot_be_stepped_directly():
    model = mlp(3, 2)
    optimizer = private(model, inner := torch.optim.SGD(model.parameters(), lr=1))
    model(zoo.noise(3)).sum().backward()
    with pytest.raises(RuntimeError, match="stepped directly"):
        inner.step()
    optimizer.close()
    inner.step()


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
    optimizer.backward(lambda one: scaler.scale(zoo.losses_of(model(one))), x)
    scaler.scale(torch.ones(()))
    if unscales:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="bfloat16 autocast"):
        scaler.step(optimizer)
    assert not step_on(optimizer, model).any()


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


def test_compiled_code_runs_eagerly_only_within_backward():
    model, x, graphs = mlp(3, 2), zoo.noise(3), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = private(compiled)
    assert step_on(optimizer, compiled, x).any()
    assert not graphs
    compiled(x)
    assert graphs
