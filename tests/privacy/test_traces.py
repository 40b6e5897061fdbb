"""A forward pass may write nothing that it has seen into the model."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from kfacopt.privacy import replace_batch_norm
from tests import zoo
from tests.helpers import flat
from tests.privacy.mechanism import private, released, step_on


class Remembering(nn.Linear):
    def __init__(self, write):
        super().__init__(3, 2)
        self.write, self.seen = write, torch.zeros(3)
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.large = nn.Parameter(torch.randn(600, 600), requires_grad=False)
        self.register_buffer("lazy", None)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.write(self, x.detach().mean(0))
        return super().forward(x)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


WRITES = {
    "frozen": lambda m, x: m.frozen.data.lerp_(x, 0.1),
    "weight": lambda m, x: m.weight.data[0].copy_(x),
    "large": lambda m, x: m.large.data[7, :3].copy_(x),
    "lazy": lambda m, x: setattr(m, "lazy", x),
    "mean": lambda m, x: setattr(m, "mean", x),
    "_extra_state": lambda m, x: setattr(m, "seen", x),
}


@pytest.mark.parametrize("key", WRITES)
def test_a_forward_that_writes_into_the_state_is_refused(key):
    model, x = nn.Sequential(Remembering(WRITES[key])), zoo.noise(3)
    optimizer, before = private(model), copy.deepcopy(model.state_dict())
    is_dropped = key == "_extra_state"  # a plain attribute does not outlast its example
    with nullcontext() if is_dropped else pytest.raises(RuntimeError, match=f"changed '0.{key}'"):
        optimizer.backward(lambda one: model(one).sum(), x)
    optimizer.step()
    assert is_dropped or not released(model).any()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_swap_within_a_large_parameter_is_found(axis, is_first):
    def swap(module, x):
        rows = module.large.data.movedim(axis, 0)
        if x[0].item() > 9:
            rows[[0, 1]] = rows[[1, 0]]

    model, x = Remembering(swap), torch.ones(1, 3)
    optimizer, before = private(model), model.large.clone()
    if not is_first:
        step_on(optimizer, model, x)
    with pytest.raises(RuntimeError, match="changed 'large'" if is_first else "Load .'large'"):
        step_on(optimizer, model, 10 * x)
    assert torch.equal(model.large, before) == is_first


def test_a_count_of_forwards_is_put_back_with_a_warning():
    model = Remembering(lambda m, x: setattr(m, "calls", m.calls + 1))
    model.calls = 0
    with pytest.warns(UserWarning, match="Remembering.calls seems to count"):
        step_on(private(model), model, zoo.noise(3))
    assert model.calls == 0


def test_a_cache_that_grows_with_its_examples_is_no_trace():
    def grow(module, x):
        if len(x) > module.length:
            module.length, module.cache = len(x), torch.arange(len(x))

    model = Remembering(grow)
    model.length = 0
    model.register_buffer("cache", torch.arange(0), persistent=False)
    optimizer = private(model)
    for length in 4, 7:
        assert step_on(optimizer, model, zoo.noise(length, 3)).any()
    assert model.length == len(model.cache) == 0


def test_a_model_whose_batch_norms_were_replaced_trains():
    norms = nn.BatchNorm2d(12), nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48, affine=False))
    model, x = nn.Sequential(nn.Conv2d(1, 12, 2), *norms), zoo.noise(1, 3, 3)
    inner, before = torch.optim.SGD(model.parameters(), 1), flat(model)
    assert replace_batch_norm(model) is model
    step_on(private(model, inner), model, x)
    assert (flat(model) != before).all()


@pytest.mark.parametrize(
    ("empty", "write"),
    [
        ([], lambda seen, x: seen.append(x.tolist())),
        ({}, lambda seen, x: seen.update({x[0].item(): []})),
        (torch.zeros(9999, device="cpu").numpy(), lambda seen, x: seen.put(5000, x[0].item())),
    ],
    ids=["list", "keys", "array"],
)
def test_extra_state_that_grows_or_changes_within_is_refused(empty, write):
    model = Remembering(lambda module, x: write(store["seen"], x))
    store = {"seen": copy.deepcopy(empty)}
    model.get_extra_state, model.set_extra_state = lambda: store, store.update
    with pytest.raises(RuntimeError, match="changed '_extra_state'"):
        private(model).backward(lambda one: model(one).sum(), zoo.noise(3))
    assert list(store["seen"]) == list(empty)


def test_a_batch_norm_that_is_used_twice_is_replaced_twice():
    first, second = replace_batch_norm(nn.Sequential(norm := nn.BatchNorm1d(3), norm))
    assert type(first) is type(second) is nn.GroupNorm
    assert first.weight is second.weight is norm.weight
