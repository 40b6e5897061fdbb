"""Every model of the zoo, under every statistic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from kfacopt.samples import factored
from tests import oracles, zoo
from tests.helpers import hook_count


def tolerance(case):
    """Llama's norm, and some attention, compute in float32 whatever the model's dtype."""
    return (
        {"rtol": 1e-4, "atol": 1e-5} if case in zoo.HUGGING_FACE else {"rtol": 1e-9, "atol": 1e-10}
    )


@pytest.mark.parametrize("part", [1, factored._PART_ELEMENTS], ids=["in parts", "whole"])
@pytest.mark.parametrize("case", zoo.EXACT)
def test_first_order(case, part, monkeypatch):
    monkeypatch.setattr(factored, "_PART_ELEMENTS", part)
    (model, x), close = zoo.EXACT[case](), tolerance(case)
    expected = oracles.sample_gradients(zoo.losses_of(model(x)), model)
    flat = torch.cat([g.reshape(len(x), -1) for g in expected.values()], dim=1)
    hooks = hook_count(model)
    all_ = grads, some, norms, moment, variance, dots = (
        stats.SampleGradients(), stats.SampleGradients(rows=[3, 0, 3]), stats.SampleNorms(),
        stats.SecondMoment(), stats.Variance(), stats.DotProducts(),
    )  # fmt: skip
    with stats.collect(model, *all_):
        for batch in x.tensor_split([3]) if part == 1 else [x]:
            zoo.losses_of(model(batch)).sum().backward()

    assert hook_count(model) == hooks
    assert_close(grads.result(), expected, **close)
    assert_close(grads.flat(), flat, **close)
    assert_close(some.flat(), flat[[3, 0, 3]], **close)
    assert_close(norms.result(), flat.norm(dim=1), **close)
    lengths = {name: g.reshape(len(x), -1).norm(dim=1) for name, g in expected.items()}
    assert_close(norms.by_parameter(), lengths, rtol=close["rtol"], atol=close["atol"] ** 0.5 / 30)
    assert_close(moment.result(), {k: g.square().sum(0) for k, g in expected.items()}, **close)
    assert_close(
        variance.result(), {k: g.var(0, correction=0) for k, g in expected.items()}, **close
    )
    assert_close(dots.result(), flat @ flat.T, **close)
    for name, rows in expected.items():
        grad = model.get_parameter(name).grad
        assert_close(torch.zeros_like(rows[0]) if grad is None else grad, rows.sum(0), **close)


@pytest.mark.parametrize("case", zoo.EXACT)
def test_second_order(case):
    (model, x), close = zoo.EXACT[case](), tolerance(case)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    small = [name for name, p in named.items() if p.numel() <= 300]
    output = model(x)
    j = oracles.jacobian(output, list(named.values()))
    target = torch.rand_like(output)
    h = oracles.loss_hessian(output, lambda z: F.binary_cross_entropy_with_logits(z, target))
    columns = dict(zip(named, j.split([p.numel() for p in named.values()], dim=1), strict=True))

    diagonal, blocks, jacobian = stats.Diagonal(), stats.Blocks(), stats.Jacobian()
    with stats.collect(model):
        output = model(x)
        with stats.collect(model, diagonal):
            stats.backward_ggn(output, "bce_with_logits", retain_graph=True)
        with stats.collect(model, jacobian):
            stats.backward_jacobian(output)
    with stats.collect(model, blocks, only=small):
        stats.backward_ggn(model(x), nn.BCEWithLogitsLoss())

    assert all(p.grad is None for p in model.parameters())
    assert_close(jacobian.result().flatten(0, 1), j, **close)
    expected = {name: (c * (h @ c)).sum(0).view_as(named[name]) for name, c in columns.items()}
    assert_close(diagonal.result(), expected, **close)
    assert_close(blocks.result(), {k: columns[k].T @ h @ columns[k] for k in small}, **close)


@pytest.mark.parametrize(
    "case", [case for case in zoo.KNOWN | zoo.REPLAYED if case != "embedding bag"]
)
def test_hessian_diagonal(case):
    model, x = zoo.EXACT[case]()

    def loss(output):
        return zoo.losses_of(output).sum()

    found = stats.hessian_diagonal(model, x, loss)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        value = loss(model(x))
    for name, diagonal in found.items():
        parameter = model.get_parameter(name)
        (grad,) = torch.autograd.grad(value, parameter, create_graph=True, materialize_grads=True)
        assert_close(diagonal.flatten(), oracles.jacobian(grad, [parameter]).diag())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("sent", [False, True], ids=["backward", "backward_jacobian"])
@pytest.mark.parametrize("case", zoo.INEXACT)
def test_what_cannot_be_exact_is_refused(case, sent):
    build, message = zoo.INEXACT[case]
    (model, x), diagonal = build(), stats.Diagonal()
    backward = stats.backward_jacobian if sent else lambda z: zoo.losses_of(z).sum().backward()
    if sent and case == "flattened":
        message = "first axis of 'f'"
    for _ in range(2):  # no verdict that is remembered may let it through
        with pytest.raises(RuntimeError, match=message), stats.collect(model, diagonal):
            backward(model(x))
    assert hook_count(model) == 0
    with pytest.raises(RuntimeError, match="No backward pass has reached"):
        diagonal.result()
