"""Adding one example moves the noiseless sum by at most `max_norm`."""

import logging
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from kfacopt.privacy import causal_lm_loss
from tests import zoo
from tests.helpers import mlp
from tests.integration.test_hugging_face_models import gpt2
from tests.privacy.mechanism import private, released

BOUND = 0.1 * (1 + 1e-9)


@dataclass
class Record:
    x: torch.Tensor
    t: torch.Tensor


class WithLength(Record):
    """What is no field must not pass from one example to the others either."""

    def __init__(self, x, t):
        super().__init__(x, t)
        self.largest = float(x.abs().max())


def with_running_scale(m, b):
    m.scale = 0.5 * getattr(m, "scale", 1.0) + 0.5 * float(b.x.abs().mean())
    return m.f(b.x / m.scale)


def by_first_input(m, b):
    if getattr(m, "first", None) is None:
        m.register_buffer("first", torch.tensor(b.x.mean().item()), persistent=False)
    return m.f(b.x / m.first)


FORWARDS = {
    "plain": lambda m, b: m.f(b.x * b.t[:, None, None] / getattr(b, "largest", 1)),
    "folded": lambda m, b: m.f(torch.stack([b.x, -b.x], 1).flatten(0, 1)).view(len(b.x), -1),
    "read directly": lambda m, b: m.f(b.x) + b.x[..., :1] * m.f[0].weight.sum(),
    "by a later input": lambda m, b: m.f(b.x) * (b.t / b.t.max())[:, None, None],
    "centred": lambda m, b: m.f(b.x - b.x.mean(0)),
    "centred behind a detach": lambda m, b: (h := m.f(b.x)) - h.mean(0).detach(),
    "clamped": lambda m, b: m.f(b.x / b.x.abs().max().clamp(min=10)),
    "shifted": lambda m, b: m.f(b.x + b.x.roll(1, 0)),
    "by the count": lambda m, b: m.f(b.x * len(b.x)),
    "behind a gate at zero": lambda m, b: m.f(b.x) + m.gate * m.f(b.x.mean(0, keepdim=True)),
    "trimmed to the longest": lambda m, b: m.f(b.x[:, : int(b.t.max().clamp(1, 9))]),
    "by the losses' mean": lambda m, b: (h := m.f(b.x)) / h.detach().abs().mean(),
    "with a running scale": with_running_scale,
    "scaled by its first input": by_first_input,
}

# Each takes a batch's sequences, and lets any one of them change all the others.
PREPARATIONS = [
    lambda rows: pad_sequence(rows, batch_first=True, padding_side="left"),
    lambda rows: pad_sequence(rows, batch_first=True, padding_value=3),
    lambda rows: [x[: min(map(len, rows))] for x in rows],
    lambda rows: [x / max(x.abs().max() for x in rows) for x in rows],
    lambda rows: [x + rows[0][:1] + len(rows) for x in rows],
    lambda rows: sorted(rows, key=len),
    list,
]


class FetchedInBatches(list):
    """As a Hugging Face data set with a transform."""

    def __getitems__(self, indices):
        return list(self.transform([self[index] for index in indices]))


@pytest.mark.parametrize("seed", range(8 * len(FORWARDS)))
def test_over_random_models_loaders_and_outliers(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    width, count = pick.randint(2, 6), pick.randint(2, 20)
    body = mlp(width, *(pick.randint(2, 9) for _ in range(pick.randint(1, 3))))
    forward = list(FORWARDS.values())[seed % len(FORWARDS)]
    model = zoo.Net(forward, f=body, gate=nn.Parameter(torch.zeros(())))
    lengths = pick.choice([[3], [2, 3], [1, 2, 5]])
    rows = [1 + 0.01 * torch.randn(pick.choice(lengths), width) for _ in range(count)]
    size = pick.choice([-1, 1]) * 10 ** pick.uniform(2, 8)
    outlier, place = size * torch.rand(pick.choice([1, 3, 9]), width), pick.randint(0, count)
    transform, prepare = pick.choices(PREPARATIONS, k=2)
    kind, record = pick.choice([list, FetchedInBatches]), pick.choice([Record, WithLength])
    options = {"alone": pick.random() < 0.3, "accumulation_steps": pick.randint(1, 3)}
    physical_batch_size = pick.choice([None, 2, 5])

    def collate(rows):
        x = pad_sequence(list(prepare(rows)), batch_first=True)
        return record(x, x.abs().amax((1, 2)))

    def total(rows):
        if (dataset := kind(rows)).__class__ is FetchedInBatches:
            dataset.transform = transform
        sizes = {"dataset_size": len(rows), "expected_batch_size": len(rows)}
        optimizer = private(model, physical_batch_size=physical_batch_size, **sizes)
        for batch in optimizer.loader(dataset, collate_fn=collate, **options):
            optimizer.backward(lambda one: zoo.losses_of(model(one)), batch)
        optimizer.step()
        optimizer.close()
        return released(model) * len(rows)

    without = total(rows)
    assert (total([*rows[:place], outlier, *rows[place:]]) - without).norm() <= BOUND
    assert without.any()


@pytest.mark.parametrize("in_a_loop", [False, True])
@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, one, x: model(x).mean(), "reads the whole batch"),
        (lambda model, one, x: model(one - x.mean(0)).sum(), "reads the whole batch"),
        (lambda model, one, x: model(one).sum() / len(x), "reads the whole batch"),
        (lambda model, one, x: model(torch.cat([one, x])).sum(), "reads the whole batch"),
        (lambda model, one, x: model(torch.ones(1, 3)).sum(), "ignores its example"),
    ],
)
def test_a_function_that_reads_anything_but_its_example_is_refused(loss, message, in_a_loop):
    model, x = nn.Linear(3, 1), zoo.noise(3)
    if in_a_loop:
        model.weight.register_hook(torch.clone)
    optimizer = private(model)
    optimizer.backward(lambda one: model(one.to(x.device, x.dtype)).sum(), x)
    optimizer.zero_grad()
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            optimizer.backward(lambda one: loss(model, one, x), x)
    optimizer.step()
    assert not released(model).any()


def test_a_function_that_ignores_a_text_too_is_refused():
    model, x = nn.Linear(3, 1), torch.ones(2, 3)
    with pytest.raises(ValueError, match="ignores its example"):
        private(model).backward(lambda one: model(x).sum(), {"x": x.clone(), "id": ["a", "b"]})


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, one: torch.vmap(model)(one).sum(),
        lambda model, one: model(torch.jit.trace(torch.neg, torch.ones(1))(one)).sum(),
    ],
)
def test_a_function_may_read_its_example_where_torch_does_not_show_it(loss):
    model, x = nn.Linear(3, 1), zoo.noise(3)
    losses = private(model).backward(lambda one: loss(model, one), x)
    torch.testing.assert_close(losses, torch.stack([loss(model, one) for one in x.split(1)]))


def test_an_example_may_be_left_out_by_a_loss_of_zero(caplog):
    model, x = nn.Linear(3, 1, bias=False), torch.tensor([[0.0, 0, 0], [3, 4, 0]])
    optimizer = private(model, max_norm=9)
    with caplog.at_level(logging.INFO, "kfacopt"):
        for batch in x[:1], x:
            optimizer.backward(lambda one: model(one) if one.any() else torch.zeros(()), batch)
    optimizer.step()
    assert torch.equal(released(model), x[1])
    assert not caplog.text


def test_a_function_may_read_a_text_alone():
    model = nn.Linear(1, 1)
    batch = {"text": ["a", "abc"], "unused": torch.ones(2)}
    losses = private(model).backward(lambda one: model(torch.ones(1)) * len(one["text"][0]), batch)
    assert losses[1] == 3 * losses[0]


def test_the_losses_of_a_whole_batch_are_refused_with_the_upgrade():
    model, x = nn.Linear(3, 1), zoo.noise(3)
    with pytest.raises(TypeError, match=r"optimizer\.backward\(lambda one: "):
        private(model).backward(model(x).flatten())


@pytest.mark.parametrize("alone", [False, True])
def test_a_language_model_may_be_padded_on_the_left(alone):
    def collate(sequences):
        ids = pad_sequence(sequences, batch_first=True, padding_side="left")
        return {"input_ids": ids, "attention_mask": ids != 0}

    def loss_of(one):
        return causal_lm_loss(model(**one).logits, one["input_ids"])

    model, sums = gpt2(), []
    data = [torch.randint(1, 20, (length,)) for length in [3, 2] * 6 + [8]]
    for dataset in data, data[:-1]:
        optimizer = private(model, dataset_size=len(dataset), expected_batch_size=len(dataset))
        (batch,) = optimizer.loader(dataset, collate_fn=collate, alone=alone)
        losses = optimizer.backward(loss_of, batch)
        optimizer.step()
        optimizer.close()
        sums.append(released(model) * len(dataset))
    assert (sums[0] - sums[1]).norm() <= BOUND
    expected = torch.cat([loss_of(collate([ids])) for ids in dataset])
    torch.testing.assert_close(losses, expected, rtol=1e-6, atol=0)


def test_a_batch_that_could_carry_more_than_its_examples_is_refused():
    model, x = nn.Linear(3, 1), zoo.noise(3)
    optimizer = private(model)
    for extra in 7, torch.tensor(7), torch.ones(9):
        with pytest.raises(ValueError, match="one row for each example"):
            optimizer.backward(lambda one: model(one[0]), (x, extra))
    with pytest.raises(ValueError, match="one example's loss"):
        optimizer.backward(lambda one: model(one).expand(1, 2), x)
    with pytest.raises(ValueError, match="no parameter that is trained"):
        optimizer.backward(lambda one: model(one).detach(), x)


def test_examples_that_differ_in_structure_are_not_stacked():
    model = nn.Linear(3, 1)
    data = [(torch.ones(3), {key: 1.0}) for key in ("down", "up", "up")]
    optimizer = private(model, dataset_size=3, expected_batch_size=3)
    (batch,) = optimizer.loader(data, alone=True)
    losses = optimizer.backward(lambda one: model(one[0]) * (1 if "up" in one[1] else -1), batch)
    assert losses[0] == -losses[1] == -losses[2] != 0


@pytest.mark.parametrize("alone", [False, True])
def test_each_example_keeps_its_own_attributes(alone):
    model, sizes = nn.Linear(1, 1, bias=False), torch.tensor([1.0, 2, 3])
    optimizer = private(model, dataset_size=3, expected_batch_size=3)
    (batch,) = optimizer.loader(
        sizes, alone=alone, collate_fn=lambda rows: WithLength(*[torch.stack(rows)] * 2)
    )
    losses = optimizer.backward(lambda one: model(one.x) * one.largest, batch)
    torch.testing.assert_close(losses, model.weight.item() * sizes**2)


def test_a_random_branch_keeps_its_odds():
    model = nn.Linear(1, 1)
    optimizer = private(model)
    for draw in lambda: torch.rand(()), random.random:

        def loss_of(one, draw=draw):
            return model(one) * 0 + (1 if draw() < 0.3 else 0)

        assert 0.22 < optimizer.backward(loss_of, torch.ones(600, 1)).mean() < 0.38
