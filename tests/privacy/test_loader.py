"""The loader's batches, and what `epsilon` does when a step has any other."""

import pickle
from collections import namedtuple
from dataclasses import dataclass
from itertools import cycle, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests import zoo
from tests.helpers import flat, mlp
from tests.privacy.mechanism import SIZES, private, spent, step_on

Pair = namedtuple("Pair", "x name")


def everything(dataset, **options):
    """A model, its optimizer, and a batch that holds the whole data set."""
    model = nn.Linear(3, 1)
    optimizer = private(model, expected_batch_size=len(dataset), dataset_size=len(dataset))
    (batch,) = optimizer.loader(dataset, **options)
    return model, optimizer, batch


def test_each_example_is_drawn_on_its_own():
    optimizer = private(mlp(3, 2), expected_batch_size=2.5, dataset_size=10)
    assert len(optimizer.loader(range(10))) == 4
    drawn = torch.zeros(4000, 10)
    for row, batch in zip(drawn, optimizer.loader(range(10), steps=4000), strict=True):
        row[batch] = 1
    assert (drawn.mean(0) - 0.25).abs().max() < 0.042
    assert (drawn.T.corrcoef() - torch.eye(10)).abs().max() < 0.1
    assert (drawn.sum(1) == 0).double().mean() == pytest.approx(0.75**10, abs=0.022)


def test_an_empty_batch_has_the_structure_of_a_full_one():
    optimizer = private(mlp(3, 2), expected_batch_size=1e-12, dataset_size=2)
    dataset = [{"pair": Pair(torch.ones(3), "name"), "label": 1}] * 2
    (batch,) = optimizer.loader(dataset, steps=1)
    assert (batch["pair"].x.shape, batch["pair"].name, batch["label"].shape) == ((0, 3), (), (0,))
    assert list(optimizer.loader(range(2), steps=1, collate_fn=list)) == [[]]
    with pytest.warns(RuntimeWarning, match="far from dataset_size"):
        optimizer.loader(dataset[:1])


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


def test_examples_of_one_shape_come_as_an_ordinary_batch():
    dataset = [{"pair": Pair(torch.randn(3), f"name {n}"), "ids": [n, 2 * n]} for n in range(5)]
    *_, batch = everything(dataset)
    expected = default_collate(dataset)
    assert_close((batch["pair"].x, batch["ids"]), (expected["pair"].x, expected["ids"]))
    assert batch["pair"].name == expected["pair"].name


@pytest.mark.parametrize(
    ("collate", "rows_of"),
    [
        (lambda rows: pad_sequence(rows, batch_first=True), lambda x: x[0]),
        (pad_sequence, lambda x: x[:, 0]),
        (pack_sequence, lambda x: x.data),
        (torch.cat, lambda x: x),
        (list, lambda x: x[0]),
        (lambda rows: rows[0].cpu().numpy(), torch.tensor),
    ],
)
def test_ragged_parts_may_be_unpacked_and_moved(collate, rows_of):
    dataset = [(torch.randn(length, 3), n) for n, length in enumerate([2, 1, 2, 4])]

    def collate_both(pairs):
        return collate([x for x, _ in pairs]), torch.tensor([y for _, y in pairs])

    model, optimizer, (x, y) = everything(dataset, collate_fn=collate_both)
    x = x if isinstance(x, list) else x.to(model.weight.device)
    losses = optimizer.backward(lambda one: model(rows_of(one[0])).sum() * one[1], (x, y))
    assert_close(losses, torch.stack([model(x).sum() * y for x, y in dataset]))
    with pytest.raises(AttributeError, match="within loss_of"):
        (x[0] if isinstance(x, list) else x).flatten(1)


def test_a_batch_in_parts_is_one_step():
    model, x = mlp(3, 2), torch.randn(20, 3)
    optimizer = private(model, dataset_size=20, expected_batch_size=20)
    parts = list(optimizer.loader(x, 1, accumulation_steps=3))
    assert [len(part) for part in parts] == [6, 7, 7]
    torch.testing.assert_close(step_on(optimizer, model, *parts), step_on(optimizer, model, x))


@pytest.mark.parametrize("alone", [False, True])
def test_workers_may_draw_ahead(alone):
    if torch.get_default_device().type != "cpu":
        torch.set_default_device(None)
    model, dataset = mlp(3, 2), torch.randn(20, 3)
    optimizer = private(model, **SIZES)
    loader = optimizer.loader(dataset, 30, alone=alone, num_workers=1, persistent_workers=True)
    for steps in 3, 30:  # the first pass is broken off
        for x in islice(loader, steps):
            step_on(optimizer, model, x)
    assert optimizer.epsilon(1e-5) == spent((0.1, 2, 33))


UNDRAWN = {
    "an ordinary loader": lambda loader, data: DataLoader(data, 10, shuffle=True),
    "an epoch that is replayed": lambda loader, data: islice(cycle(loader), 11),
    "each batch twice": lambda loader, data: (x for x in loader for _ in range(2)),
    "another optimizer's loader": lambda loader, data: private(mlp(3, 2), **SIZES).loader(data),
}


@pytest.mark.parametrize("case", UNDRAWN)
def test_epsilon_raises_after_a_step_on_a_batch_that_was_not_drawn(case):
    model, data = mlp(3, 2), torch.randn(20, 3)
    optimizer = private(model, **SIZES)
    with pytest.warns(UserWarning, match="will raise"):  # noqa: PT031
        for x in UNDRAWN[case](optimizer.loader(data), data):
            step_on(optimizer, model, x)
    resumed = private(mlp(3, 2), **SIZES)
    resumed.load_state_dict(optimizer.state_dict())
    for one in optimizer, resumed:
        with pytest.raises(RuntimeError, match="Epsilon is unknown"):
            one.epsilon(1e-5)


@pytest.mark.parametrize(
    "parts",
    [lambda x: [x, x], lambda x: [x[:5]], lambda x: [], lambda x: [torch.cat([x, x[:1]])]],
    ids=["twice", "cut short", "left out", "with one more"],
)
def test_a_step_with_more_or_less_than_was_drawn_is_refused(parts):
    model, data = mlp(3, 2), torch.randn(20, 3)
    inner, before = torch.optim.SGD(model.parameters(), 1), flat(model)
    optimizer = private(model, inner, **SIZES | {"expected_batch_size": 20})
    (x,) = optimizer.loader(data)
    with pytest.raises(RuntimeError, match="but 20 were drawn"):
        step_on(optimizer, model, *parts(x))
    assert torch.equal(flat(model), before)
    optimizer.zero_grad()
    step_on(optimizer, model, x)
    assert optimizer.epsilon(1e-5) == spent((1, 2, 1))


LOOPS = {
    "one pass": lambda loader: loader,
    "a pass for each step": lambda loader: (next(iter(loader)) for _ in range(len(loader))),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_skips_empty_batches_is_refused(loop):
    model = mlp(3, 2)
    optimizer = private(model, **SIZES)
    with pytest.raises(RuntimeError, match="even if it is empty"):  # noqa: PT012
        for (x,) in LOOPS[loop](optimizer.loader(TensorDataset(torch.randn(20, 3)), 1000)):
            if len(x):
                step_on(optimizer, model, x)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_pads_the_batch_itself_is_refused(loop):
    model, texts = nn.Linear(3, 1), [torch.randn(length, 3) for length in range(1, 41)]
    optimizer = private(model, expected_batch_size=20, dataset_size=40)
    with pytest.raises(ValueError, match="pads or trims"):  # noqa: PT012
        for rows in LOOPS[loop](optimizer.loader(range(40), 40)):
            x = pad_sequence([texts[n] for n in rows], batch_first=True)
            optimizer.backward(lambda one: model(one[0]).sum(), (x, list(map(str, rows))))
            optimizer.step()


class Resizable:
    length = 2

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.ones(self.length, 3)


def test_the_data_set_may_be_looked_at_and_changed_between_epochs():
    model = mlp(3, 2)
    optimizer = private(model, **SIZES)
    loader = optimizer.loader(Resizable(), 3)
    for loader.dataset.length in 4, 6:
        assert next(iter(loader)).shape[1:] == loader.dataset[0].shape
        for x in loader:
            assert x.shape[1] == loader.dataset.length
            step_on(optimizer, model, x)
    assert optimizer.epsilon(1e-5) == spent((0.1, 2, 6))
    assert pickle.loads(pickle.dumps(loader.dataset)).length == 6


def test_arrays_of_one_shape_come_as_an_array():
    *_, batch = everything(np.eye(3), collate_fn=np.stack)
    assert np.array_equal(batch, np.eye(3))
