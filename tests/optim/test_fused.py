"""`fused=True`, compiled by inductor for a CPU that is treated as an accelerator."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

from kfacopt import EKFAC, KFAC, DiagGGN, devices
from kfacopt.preconditioners import fused
from tests.helpers import assert_same_weights, flat


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(compiles=True))
    monkeypatch.setattr(fused, "_graphs", {})


@pytest.fixture
def traced_only(monkeypatch):
    """This runs the traced graphs without generating code, which takes seconds for each."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **x: compile_(f, backend="eager", **x))


def network():
    layers = nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3, bias=False)
    return nn.Sequential(*layers)


def train(model, optimizer, steps, shape=(16, 6)):
    """Every setting changes at every step."""
    for step in steps:
        for index, group in enumerate(optimizer.param_groups):
            group.update(lr=0.01 / (1 + step + index), weight_decay=0.1 * step)
            group.update(momentum=0.9 - 0.05 * step, damping=0.03 * (1 + step))
        x = torch.randn(shape, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x.to(next(model.parameters()))).sin().mean().backward()
        optimizer.step()


def test_the_compiled_step_equals_the_eager_one_resumes_exactly_and_compiles_once():
    eager, before = network(), counters["stats"]["unique_graphs"]
    model = copy.deepcopy(eager)
    train(eager, KFAC(eager), range(6))
    train(model, optimizer := KFAC(model, fused=True), range(3))
    resumed, saved = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, range(3, 6))
    assert_close(flat(model), flat(eager), rtol=1e-9, atol=1e-12)
    (optimizer := KFAC(resumed, fused=True)).load_state_dict(saved)
    train(resumed, optimizer, range(3, 6))
    assert torch.equal(flat(resumed), flat(model))
    assert counters["stats"]["unique_graphs"] - before == 2  # the hidden layers, and the head


@pytest.mark.parametrize("kind", [KFAC, EKFAC, DiagGGN])
def test_groups_of_their_own_and_kernels_in_channels_last(kind, traced_only):
    eager = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.Tanh(), nn.Conv2d(4, 3, 2))
    models = [eager.to(memory_format=torch.channels_last), copy.deepcopy(eager)]
    for model, is_fused in zip(models, (False, True), strict=True):
        parameters = list(model.parameters())
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "maximize": True}]
        optimizer = kind(groups, model=model, curvature="empirical", fused=is_fused)
        train(model, optimizer, range(4), (8, 2, 5, 5))
    assert len(fused._graphs) == 2
    assert_same_weights(*models)


def test_there_may_be_more_shapes_than_torch_recompiles_a_function_for(traced_only):
    model = nn.Sequential(*(nn.Linear(n, n + 1, bias=False) for n in range(6, 15)))
    before = counters["stats"]["unique_graphs"]
    train(model, KFAC(model, fused=True), range(2))
    assert counters["stats"]["unique_graphs"] - before == 9


@pytest.mark.float32
@pytest.mark.parametrize("case", ["bfloat16", "frozen"])
def test_a_bucket_that_cannot_move_in_one_graph_compiles_its_direction(case, traced_only):
    eager = network().bfloat16() if case == "bfloat16" else network()
    models = eager, copy.deepcopy(eager)
    for model, is_fused in zip(models, (False, True), strict=True):
        train(model, optimizer := KFAC(model, fused=is_fused), range(2))
        model[0].requires_grad_(case != "frozen")
        train(model, optimizer, range(2, 4))
    assert any(key[0].__name__ == "_sized_step" for key in fused._graphs)
    assert_close(*map(flat, models), rtol=1e-2 if case == "bfloat16" else 1e-4, atol=1e-5)


@pytest.mark.parametrize("is_put_off", [False, True])
def test_without_a_compiler_it_warns_and_takes_the_same_steps(is_put_off, monkeypatch):
    def backend(graph, inputs):
        raise OSError("no compiler")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **x: compile_(f, backend=backend, **x))
    model = copy.deepcopy(eager := network())
    train(eager, KFAC(eager), range(3))
    if is_put_off:
        with torch.compiler.set_stance("force_eager"):
            train(other := network(), optimizer := KFAC(other, fused=True), range(3))
            optimizer.close()
    with pytest.warns(UserWarning, match="steps eagerly"):
        train(model, KFAC(model, fused=True), range(3))
    assert_same_weights(model, eager)


def test_a_cpu_compiles_nothing(monkeypatch):
    monkeypatch.setattr(devices, "CPU", devices.CPU._replace(compiles=False))
    train(model := network(), KFAC(model, fused=True), range(2))
    assert not fused._graphs
