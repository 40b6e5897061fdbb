"""Adding one example moves the noiseless sum by at most `max_norm`, or the step is refused."""

import random
from collections import UserDict
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from kfacopt.privacy import causal_lm_loss
from tests import zoo
from tests.helpers import mlp
from tests.integration.test_hugging_face_models import gpt2
from tests.privacy.mechanism import private, released

pytestmark = pytest.mark.filterwarnings("ignore:Some layer's rows", "ignore:The examples' shapes")

BOUND = 0.1 * (1 + 1e-9)


@dataclass
class Record:
    x: torch.Tensor
    t: torch.Tensor


def with_running_scale(m, b):
    m.scale = 0.5 * getattr(m, "scale", 1.0) + 0.5 * float(b.x.abs().mean())
    return m.f(b.x / m.scale)


HARMLESS = {
    "plain": lambda m, b: m.f(b.x * b.t[:, None]),
    "folded": lambda m, b: m.f(torch.stack([b.x, -b.x], 1).flatten(0, 1)).view(len(b.x), -1),
    "gated": lambda m, b: m.f(b.x) * (1 + m.gate),
    "read directly": lambda m, b: m.f(b.x) + b.x[:, :1] * m.f[0].weight.sum(),
}
MIXING = {
    "by a later input": lambda m, b: m.f(b.x) * (b.t / b.t.max())[:, None],
    "centred": lambda m, b: m.f(b.x - b.x.mean(0)),
    "in a tuple": lambda m, b: ((h := m.f(b.x)) - h.mean(0).detach(), h),
    "clamped": lambda m, b: m.f(b.x / b.x.abs().max().clamp(min=10)),
    "shifted": lambda m, b: m.f(b.x + b.x.roll(1, 0)),
    "by the count": lambda m, b: m.f(b.x * len(b.x)),
    "behind a gate at zero": lambda m, b: m.f(b.x) + m.gate * m.f(b.x.mean(0, keepdim=True)),
    "at random": lambda m, b: m.f(b.x - b.x.mean(0) if torch.rand(()) < 0.7 else b.x),
    "with dropout": lambda m, b: m.f(b.x - b.x.mean(0)) + 0 * F.dropout(b.t[:, None]),
}
# Python's own state is the user's to keep apart, so these are for `backward(losses)` alone.
STATEFUL = {
    "with Python's randomness": lambda m, b: m.f((b.x - b.x.mean(0)) * random.uniform(0.9, 1.1)),
    "with a running scale": with_running_scale,
}


def losses_of(model, batch):
    output = model(batch)
    return zoo.losses_of(output[0] if isinstance(output, tuple) else output)


def sum_of(optimizer, model, batch, is_function):
    if is_function:
        optimizer.backward(lambda one: losses_of(model, one), batch)
    else:
        optimizer.backward(losses_of(model, batch))
    optimizer.step()
    return released(model)


@pytest.mark.parametrize("is_function", [True, False], ids=["function", "losses"])
@pytest.mark.parametrize("seed", range(60))
def test_over_random_models_batches_and_outliers(seed, is_function):
    pick, runs = random.Random(seed), HARMLESS | MIXING | ({} if is_function else STATEFUL)
    torch.manual_seed(seed)
    name, width, count = list(runs)[seed % len(runs)], pick.randint(2, 6), pick.randint(5, 40)
    body = mlp(width, *(pick.randint(2, 9) for _ in range(pick.randint(1, 3))))
    model = zoo.Net(runs[name], f=body, gate=nn.Parameter(torch.zeros(())))
    x, t = 1 + 0.01 * torch.randn(count + 1, width), torch.ones(count + 1)
    place, size = pick.randrange(count + 1), pick.choice([-1, 1]) * 10 ** pick.uniform(2, 8)
    x[place], t[place], others = size, abs(size), torch.arange(count + 1) != place
    optimizer = private(model)
    if name == "at random":  # the two sums must take the same branch
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(3) and None)
    try:
        for _ in range(pick.randint(1, 6)):  # so that the outlier may come between two probes
            without = sum_of(optimizer, model, Record(x[others], t[others]), is_function)
        moved = sum_of(optimizer, model, Record(x, t), is_function) - without
    except RuntimeError as error:
        refusal = str(error)
    else:
        assert moved.norm() <= BOUND
        return
    assert "backward(loss_of, batch)" in refusal
    assert not is_function
    assert name not in HARMLESS


def test_a_length_that_follows_the_longest_is_refused():
    class Trimming(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(9, 4), nn.Linear(4, 2)

        def forward(self, batch):
            return self.head(self.tokens(batch["ids"])[:, : batch["lengths"].max()].mean(1))

    model, lengths = Trimming(), torch.tensor([2] * 15 + [50])
    batch = UserDict(ids=torch.randint(9, (16, 50)), lengths=lengths)
    with pytest.raises(RuntimeError, match="changes when other samples do"):
        sum_of(private(model), model, batch, is_function=False)


def test_in_batch_negatives_are_refused_but_as_many_classes_as_examples_are_not():
    model, keys = nn.Linear(5, 3), torch.randn(8, 3)
    optimizer = private(model)

    def backward(count):
        scores = model(torch.randn(count, 5)) @ keys.T
        optimizer.backward(F.cross_entropy(scores, torch.arange(count) % 8, reduction="none"))

    with pytest.raises(RuntimeError, match="compare each with the others"):
        backward(8)
    backward(9)
    backward(8)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda m, _: m.f(m.hidden), "no input of its forward"),
        (lambda m, x: m.f(x + m.hidden), "fails on some of the samples"),
    ],
)
def test_a_check_that_cannot_tell_says_so(run, message):
    model, x = zoo.Net(run, f=nn.Linear(3, 2), hidden=zoo.noise(3)), zoo.noise(3)
    optimizer = private(model)
    with pytest.raises(RuntimeError, match=f"{message}.*backward.loss_of, batch"):
        optimizer.backward(zoo.losses_of(model(x if "fails" in message else object())))


@pytest.mark.parametrize(
    "noisy",
    [
        lambda h: F.dropout(h),
        lambda h: h + torch.randn_like(h),
        lambda h: h * (torch.rand(len(h), 1) + 0.5).floor(),
        lambda h: h * random.random(),
        lambda h: h + torch.randint(9, (len(h), 1)),
        lambda h: h * F.gumbel_softmax(h),
        lambda h: F.scaled_dot_product_attention(*[h[:, :, None]] * 3, dropout_p=0.5),
    ],
)
def test_randomness_is_no_mixing(noisy):
    model = zoo.Net(lambda m, x: noisy(m.f(x)), f=nn.Linear(3, 5))
    optimizer = private(model)
    for _ in range(3):
        assert sum_of(optimizer, model, torch.randn(9, 3), is_function=False).norm() <= 9 * BOUND


def test_a_loader_that_collates_alone_makes_any_padding_safe():
    def collate(sequences):
        ids = pad_sequence(sequences, batch_first=True, padding_side="left")
        return {"input_ids": ids, "attention_mask": ids != 0}

    def loss_of(one):
        return causal_lm_loss(model(**one).logits, one["input_ids"])

    model, sums = gpt2(), []
    data = [torch.randint(1, 20, (length,)) for length in [3, 2] * 6 + [8]]
    for dataset in data, data[:-1]:
        optimizer = private(model, dataset_size=len(dataset), expected_batch_size=len(dataset))
        (batch,) = optimizer.loader(dataset, collate_fn=collate, alone=True)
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
    optimizer.backward(lambda_ := lambda one: model(one.flatten(0, -2)).sum(), x)
    with pytest.warns(UserWarning, match="padded to the longest"):
        optimizer.backward(lambda_, zoo.noise(2, 3))


def test_examples_that_differ_in_structure_are_not_stacked():
    model = nn.Linear(3, 1)
    data = [(torch.ones(3), {key: 1.0}) for key in ("down", "up", "up")]
    optimizer = private(model, dataset_size=3, expected_batch_size=3)
    (batch,) = optimizer.loader(data, alone=True)
    losses = optimizer.backward(lambda one: model(one[0]) * (1 if "up" in one[1] else -1), batch)
    assert losses[0] == -losses[1] == -losses[2] != 0


def test_a_random_branch_keeps_its_odds():
    model = nn.Linear(1, 1)
    optimizer = private(model)
    for draw in lambda: torch.rand(()), random.random:

        def loss_of(one, draw=draw):
            return model(one) * 0 + (1 if draw() < 0.3 else 0)

        assert 0.22 < optimizer.backward(loss_of, torch.ones(600, 1)).mean() < 0.38
