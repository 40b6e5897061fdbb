"""The model, the ledger and the loader's batches tell nothing that the noise does not cover."""

import copy
import json
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from kfacopt.privacy import noise_multiplier_for, replace_batch_norm
from tests import zoo
from tests.helpers import flat, mlp
from tests.privacy.mechanism import private, released, step_on
from tests.privacy.test_mechanism import SIZES, epsilon_of, run, saved


class Remembering(nn.Linear):
    def __init__(self, write):
        super().__init__(3, 2)
        self.write, self.seen = write, torch.zeros(3)
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.large = nn.Parameter(torch.zeros(300, 300), requires_grad=False)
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
    "large": lambda m, x: m.large.data[7, :3].copy_(1e-30 * x),
    "lazy": lambda m, x: setattr(m, "lazy", x),
    "mean": lambda m, x: setattr(m, "mean", x),
    "_extra_state": lambda m, x: setattr(m, "seen", x),
}


@pytest.mark.parametrize("is_function", [True, False])
@pytest.mark.parametrize("key", WRITES)
def test_a_forward_that_writes_into_the_state_is_refused(key, is_function):
    model, x = nn.Sequential(Remembering(WRITES[key])), zoo.noise(3)
    optimizer, before = private(model), copy.deepcopy(model.state_dict())
    is_dropped = is_function and key == "_extra_state"  # a plain attribute does not outlast vmap
    with nullcontext() if is_dropped else pytest.raises(RuntimeError, match=f"changed '0.{key}'"):
        optimizer.backward(lambda one: model(one).sum(), x) if is_function else model(x)
    optimizer.step()
    assert is_dropped or not released(model).any()
    if key != "large":
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_ledger_does_not_tell_whether_the_loop_dropped_rows():
    model = mlp(3, 2)
    optimizer = private(model, **SIZES | {"expected_batch_size": 10})
    for (x,) in optimizer.loader(TensorDataset(torch.randn(20, 3)), 10):
        step_on(optimizer, model, x[x[:, 0] > 0])
    (entry,) = json.loads(saved(optimizer)["param_groups"][0]["privacy_ledger"])["entries"]
    assert entry[1:] == [0.5, 2, True, 10]


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    names: list


@pytest.mark.parametrize("kind", [Record, SimpleNamespace, dict])
def test_an_empty_batch_holds_no_example(kind):
    def collate(rows):
        return kind(x=torch.stack(rows), names=["name"] * len(rows))

    optimizer = private(mlp(3, 2), expected_batch_size=1e-9, dataset_size=4)
    (batch,) = optimizer.loader(zoo.noise(3), 1, collate_fn=collate)
    parts = batch if kind is dict else vars(batch)
    assert (type(batch), parts["x"].shape, parts["names"]) == (kind, (0, 3), [])
    assert not len(optimizer.backward(lambda one: 1 / 0, batch))
    with pytest.raises(TypeError, match="cannot be emptied"):
        list(optimizer.loader(zoo.noise(3), 1, collate_fn=lambda rows: (x for x in rows)))


def test_the_ledger_stays_with_the_weights():
    model = mlp(3, 2)
    run(optimizer := private(model, **SIZES), model, 10)
    optimizer.close()
    for again in model, copy.deepcopy(model), nn.Sequential(model[0], nn.Linear(2, 2)):
        optimizer = private(again, torch.optim.Adam(again.parameters()), **SIZES)
        assert optimizer.epsilon(1e-5) == epsilon_of((0.1, 2, 10))
        optimizer.close()
    optimizer = private(model, **SIZES)
    optimizer.reset_ledger()
    run(optimizer, model, 3)
    assert optimizer.epsilon(1e-5) == epsilon_of((0.1, 2, 3))


def test_assigned_noise_and_bounds_take_effect_and_are_accounted():
    model = nn.Linear(300, 100)
    optimizer, loader = private(model, **SIZES), torch.zeros(20, 300)
    for noise, bound, name in (2, 0.1, "max_norm"), (8, 4, "max_norm"), (8, 1, "max_grad_norm"):
        optimizer.noise_multiplier = noise
        setattr(optimizer, name, bound)
        next(iter(optimizer.loader(loader)))
        assert step_on(optimizer, model).std() == pytest.approx(noise * bound / 2, rel=0.03)
    assert optimizer.epsilon(1e-5) == pytest.approx(epsilon_of((0.1, 2, 1), (0.1, 8, 2)))
    with pytest.raises(AttributeError):
        optimizer.expected_batch_size = 3
    optimizer.backward(model(loader[:2]).sum(1))
    with pytest.raises(RuntimeError, match="between backward"):
        optimizer.max_norm = 0.01


def test_a_long_schedule_of_noise_is_bounded_closely():
    model, levels = mlp(3, 2), [5 + n / 1000 for n in range(40)]
    optimizer = private(model, **SIZES)
    for optimizer.noise_multiplier in levels:
        run(optimizer, model, 1)
    least, most = epsilon_of((0.1, levels[0], 40)), epsilon_of((0.1, levels[0] / 1.02, 40))
    assert least <= optimizer.epsilon(1e-5) <= most


def test_adaptive_clipping_finds_its_quantile_at_no_more_cost():
    model, x = nn.Linear(1, 20_000, bias=False), torch.arange(1.0, 201).unsqueeze(1)
    sizes = {"expected_batch_size": 200, "dataset_size": 200, "clip_quantile": 0.25}
    optimizer = private(model, max_norm=1, noise_multiplier=5, **sizes)
    for batch in optimizer.loader(x, 150):
        optimizer.backward(lambda one: model(one)[0, 0], batch)  # whose gradient's norm is x
        bound = optimizer.max_norm
        optimizer.step()
    assert 38 < optimizer.max_norm < 62
    # The count's noise has deviation 10 for a sensitivity of 1/2.
    multiplier = float(released(model)[1:].std()) * 200 / bound
    assert (multiplier**-2 + 20**-2) ** -0.5 == pytest.approx(5, rel=0.02)
    assert optimizer.epsilon(1e-5) == epsilon_of((1, 5, 150))
    resumed = private(copy.deepcopy(model), max_norm=1, noise_multiplier=5, **sizes)
    resumed.load_state_dict(saved(optimizer))
    assert resumed.max_norm == optimizer.max_norm


def test_epochs_are_the_loaders():
    sizes = {"expected_batch_size": 30, "dataset_size": 100}
    steps = 4 * len(private(mlp(3, 2), **sizes).loader(torch.zeros(100, 3)))
    by_epochs = noise_multiplier_for(0.5, 1e-5, epochs=4, **sizes)
    assert by_epochs == noise_multiplier_for(0.5, 1e-5, steps=steps, **sizes)


def test_a_batch_in_parts_is_one_step():
    model, x = mlp(3, 2), torch.randn(20, 3)
    optimizer = private(model, dataset_size=20, expected_batch_size=20)
    parts = list(optimizer.loader(x, 1, accumulation_steps=3))
    assert [len(part) for part in parts] == [6, 7, 7]
    torch.testing.assert_close(step_on(optimizer, model, *parts), step_on(optimizer, model, x))


def test_a_model_whose_batch_norms_were_replaced_trains():
    norms = nn.BatchNorm2d(12), nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48, affine=False))
    model, x = nn.Sequential(nn.Conv2d(1, 12, 2), *norms), zoo.noise(1, 3, 3)
    inner, before = torch.optim.SGD(model.parameters(), 1), flat(model)
    assert replace_batch_norm(model) is model
    step_on(private(model, inner), model, x)
    assert (flat(model) != before).all()
