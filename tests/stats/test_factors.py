"""KroneckerFactors warns of what it leaves out."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from tests.helpers import mlp
from tests.stats.test_collect import collected
from tests.zoo import Net

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_factors_name_what_they_leave_out():
    model = Net(lambda m, x: m.head(m.rnn(x)[0]), rnn=nn.GRU(2, 3), head=nn.Linear(3, 2))
    with pytest.warns(RuntimeWarning, match="no factors for 'rnn.weight_ih_l0'"):
        found = collected(
            model, lambda: model(torch.randn(4, 5, 2)).sum().backward(), stats.KroneckerFactors()
        )
    assert list(found) == ["head"]


def test_a_vocabularys_side_is_diagonal_where_it_would_not_fit():
    model, x, vector = mlp(2, 3, 50_000), torch.randn(4, 2), torch.randn(4, 50_000)
    with pytest.warns(RuntimeWarning, match="diagonal of the long side of '2'"):
        found = collected(model, lambda: model(x).backward(vector), stats.KroneckerFactors())
    assert_close(found["2"][1], vector.square().sum(0))
    assert found["0"][1].shape == (3, 3)
