"""Padded and masked positions change no factor and no step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from tests.helpers import assert_same_weights, token_loss, train
from tests.stats.test_collect import collected
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def causal():
    return Net(
        lambda m, x: m.head(m.f(m.tokens(x)).cumsum(1).tanh()),
        tokens=nn.Embedding(5, 4),
        f=nn.Linear(4, 4),
        head=nn.Linear(4, 5),
    )


def padded_and_not():
    """The first position is a prompt: the loss ignores it, but it counts."""
    x, y = torch.randint(5, (2, 2, 3))
    y[:, 0] = -100
    return (x, y), (F.pad(x, (0, 9)), F.pad(y, (0, 9), value=-100))


@pytest.mark.parametrize("matrix", ["fisher", "ggn"])
def test_padding_changes_no_factor(matrix):
    model, pair = causal(), padded_and_not()

    def factors(x, y):
        def run():
            if matrix == "ggn":
                return stats.backward_ggn(model(x), "cross_entropy", target=y)
            return token_loss(model(x), y).backward()

        return collected(model, run, stats.KroneckerFactors())

    short, long = (factors(*batch) for batch in pair)
    assert_close(long, short)
    rows = F.pad(model.tokens(pair[0][0]).flatten(0, 1), (0, 1), value=1)
    assert_close(long["f"][0], rows.T @ rows / 6)


@pytest.mark.parametrize("curvature", ["empirical", "exact"])
def test_padding_changes_no_step(kind, curvature):
    models = [model := causal(), copy.deepcopy(model)]
    for model, batch in zip(models, padded_and_not(), strict=True):
        loss = "cross_entropy" if curvature == "exact" else None
        train(model, kind(model, loss=loss, curvature=curvature), [batch] * 3)
    assert_same_weights(*models)


@pytest.mark.parametrize("cause", ["max pool", "zero head", "hinge"])
def test_other_rows_without_a_gradient_are_no_padding(cause):
    def forward(m, x):
        return m.head(m.f(x).amax(1) if cause == "max pool" else m.f(x))

    model = Net(forward, f=nn.Linear(2, 2), head=nn.Linear(2, 3))
    x = torch.randn(16, 2) if cause == "hinge" else torch.randn(16, 5, 2)
    if cause == "zero head":
        nn.init.zeros_(model.head.weight)
    with stats.collect(model, factors := stats.KroneckerFactors(), only=[model.f]):
        y = model(x)
        ((y[:, 0] - y[:, 0].median()).relu() if cause == "hinge" else y).sum().backward()
    rows = F.pad(x.view(-1, 2), (0, 1), value=1)
    assert_close(factors.result()["f"][0], rows.T @ rows / len(rows))


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.head = nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x, attention_mask):
        return self.head((self.f(x).tanh() * attention_mask.unsqueeze(2)).sum(1))


def test_a_classifiers_masked_tokens_change_nothing(kind):
    start, x, y = Pooling(), torch.randn(4, 7, 3), torch.randint(2, (4,))
    mask = (torch.arange(7) < 3).expand(4, 7).long()

    def results(length):
        model = copy.deepcopy(start)

        def run():
            logits = model(x[:, :length], attention_mask=mask[:, :length])
            F.cross_entropy(logits, y).backward()

        factors = collected(model, run, stats.KroneckerFactors())
        model.zero_grad()
        optimizer = kind(model, loss="cross_entropy")
        run()
        optimizer.step()
        return factors, model.state_dict()

    assert_close(results(7), results(3))
