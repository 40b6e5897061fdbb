"""The curvature passes: their scale for every loss, and what they leave alone."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC, DiagGGN
from tests import oracles
from tests.helpers import assert_same_weights, factors, flat, mlp, natural_step, token_loss, train
from tests.zoo import Net


def labels(*shape, ignore=None):
    y = torch.randint(3, shape)
    if ignore is not None:
        y.view(-1)[1::3] = ignore
    return y


def weights():
    return torch.tensor([0.3, 1.0, 2.5])


# The loss module's class, its options, and its targets for logits [4, 3] or [4, 2, 3].
LOSSES = {
    "ce": (nn.CrossEntropyLoss, dict, labels),
    "soft ce": (nn.CrossEntropyLoss, dict, lambda *s: torch.randn(*s, 3).softmax(-1)),
    "ignored": (nn.CrossEntropyLoss, dict, lambda *s: labels(*s, ignore=-100)),
    "smoothed": (nn.CrossEntropyLoss, lambda: {"label_smoothing": 0.2}, labels),
    "weighted": (nn.CrossEntropyLoss, lambda: {"weight": weights()}, labels),
    "all at once": (
        nn.CrossEntropyLoss,
        lambda: {"weight": weights(), "label_smoothing": 0.3, "ignore_index": 7},
        lambda *s: labels(*s, ignore=7),
    ),
    "mse": (nn.MSELoss, dict, lambda *s: torch.randn(*s, 3)),
    "bce": (nn.BCEWithLogitsLoss, dict, lambda *s: torch.rand(*s, 3)),
    "weighted bce": (
        nn.BCEWithLogitsLoss,
        lambda: {"weight": weights().flip(0), "pos_weight": weights()},
        lambda *s: torch.rand(*s, 3).round(),
    ),
}


@pytest.mark.parametrize("sequence", [False, True], ids=["vector", "sequence"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("case", LOSSES)
def test_exact_curvature_has_the_losss_true_scale(case, reduction, sequence):
    module, options, targets = LOSSES[case]
    criterion = module(reduction=reduction, **options())
    # The first layer has five positions, the output two or none.
    pool = (
        (lambda h: torch.stack([h[:, :3].sum(1), h[:, 2:].prod(1)], 1))
        if sequence
        else (lambda h: h.mean(1))
    )
    model = Net(lambda m, x: m.g(pool(m.f(x).tanh())), f=nn.Linear(2, 4), g=nn.Linear(4, 3))
    x, y = torch.randn(4, 5, 2), targets(*(4, 2)[: 1 + sequence])

    def loss_of(z):
        if module is nn.CrossEntropyLoss:
            return criterion(z.flatten(0, -2), y.flatten(0, int(sequence)))
        return criterion(z, y)

    states, _ = natural_step(DiagGGN, model, x, loss_of, loss=criterion, curvature="exact")
    for layer in model.f, model.g:
        expected = oracles.ggn_block(model(x), loss_of, layer).diag()
        torch.testing.assert_close(states[layer.weight]["diagonal"].flatten(), expected)


@pytest.mark.parametrize(
    "loss", [None, "mse", nn.MSELoss(reduction="sum")], ids=["none", "mean", "sum"]
)
def test_empirical_fisher_has_true_scale(loss):
    model, x, y = nn.Linear(3, 2, bias=False), torch.randn(5, 3), torch.randn(5, 2)
    reduce = torch.sum if isinstance(loss, nn.Module) else torch.mean
    options = {"loss": loss, "curvature": "empirical"}
    states, _ = natural_step(DiagGGN, model, x, lambda z: reduce((z - y).square()), **options)
    per_sample = oracles.jacobian(reduce((model(x) - y).square(), dim=1), [model.weight])
    expected = reduce(per_sample.square(), dim=0)
    torch.testing.assert_close(states[model.weight]["diagonal"].flatten(), expected)


@pytest.mark.parametrize("case", ["all at once", "mse", "bce"])
def test_sampled_converges_to_exact(case, kind):
    module, options, targets = LOSSES[case]
    criterion, model, x, y = module(**options()), mlp(3, 4, 3), torch.randn(6, 3), targets(6)

    def step(curvature, copies):
        loss_of = lambda z: criterion(z, torch.cat([y] * copies))  # noqa: E731
        options = {"loss": criterion, "curvature": curvature, "damping": 0.01}
        _, steps = natural_step(kind, model, x.repeat(copies, 1), loss_of, **options)
        return torch.cat([step.flatten() for step in steps.values()])

    exact = step("exact", 1)
    few, many = ((step("sampled", copies) - exact).norm() / exact.norm() for copies in (2, 5000))
    assert many < 0.02 < few


@pytest.mark.parametrize("curvature", ["sampled", "exact"])
def test_gradients_and_the_random_stream_are_untouched(curvature, kind):
    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Dropout(), nn.Flatten(), nn.Linear(10, 3))
    twin, x, y = copy.deepcopy(model), torch.randn(4, 2, 6), labels(4)
    torch.manual_seed(1)
    F.cross_entropy(twin(x), y).backward()
    expected = torch.get_rng_state()
    torch.manual_seed(1)
    optimizer = kind(model, loss="cross_entropy", curvature=curvature, max_patches=4)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert torch.equal(torch.get_rng_state(), expected)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("curvature", ["sampled", "exact"])
@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_what_lies_at_ignored_positions_does_not_matter(curvature, loss, kind):
    model, x, y = mlp(3, 4, 3), torch.randn(4, 6, 3), labels(4, 6, ignore=-100)
    twin, other = (
        copy.deepcopy(model),
        torch.where((y < 0).unsqueeze(-1), 5 * torch.randn_like(x), x),
    )

    def masked_mse(z, y):
        return ((z - 1).square() * (y >= 0).unsqueeze(-1)).mean()

    for net, inputs in (model, x), (twin, other):
        optimizer = kind(net, loss=loss, curvature=curvature)
        train(net, optimizer, [(inputs, y)] * 3, masked_mse if loss == "mse" else token_loss)
    assert_same_weights(model, twin)


def test_an_ignored_position_that_feeds_others_counts():
    model = Net(lambda m, x: m.f(x).cumsum(1), f=nn.Linear(2, 3, bias=False))
    x, y = torch.randn(4, 3, 2), labels(4, 3)
    y[:, 0] = y[:, 2] = -100
    states, _ = natural_step(KFAC, model, x, lambda z: token_loss(z, y), loss="cross_entropy")
    used = x[:, :2].flatten(0, 1)
    torch.testing.assert_close(factors(states[model.f.weight])[1][0], used.T @ used / 8)


@pytest.mark.parametrize(("axis", "class_dim"), [(1, None), (3, None), (2, 2)])
def test_the_class_axis_is_found_not_guessed(axis, class_dim):
    model, x, y = nn.Conv2d(2, 3, 1), torch.randn(2, 2, 3, 3), labels(2, 3, 3)

    def loss_of(z):
        return F.cross_entropy(z.movedim(axis, 1), y)

    options = {"loss": "cross_entropy", "curvature": "exact", "class_dim": class_dim}
    states, _ = natural_step(DiagGGN, model, x, loss_of, **options)
    expected = oracles.ggn_block(model(x), loss_of, model).diag()
    torch.testing.assert_close(states[model.weight]["diagonal"].flatten(), expected)


@pytest.mark.float32
def test_certain_predictions_pass_the_class_axis_check():
    model, x = nn.Linear(3, 3, bias=False), torch.eye(3)
    model.weight.data = 17 * torch.eye(3)
    optimizer = KFAC(model, loss="cross_entropy")
    train(model, optimizer, [(x, torch.arange(3))])
    assert optimizer.summary().coverage == 1


@pytest.mark.parametrize(
    ("wrap", "pick"),
    [
        (lambda z: {"logits": z}, None),
        (lambda z: {"loss": z.sum()}, None),
        (lambda z: SimpleNamespace(logits=z), None),
        (lambda z: (z.sum(), z), lambda output: output[1]),
    ],
)
def test_logits_are_found(wrap, pick):
    plain, x = nn.Linear(3, 3), torch.randn(4, 3)
    kept = []
    model = Net(lambda m, x: kept.append(m.f(x)) or wrap(kept[-1]), f=copy.deepcopy(plain))
    optimizer = KFAC(model, loss="mse", output=pick)
    model(x)
    F.mse_loss(kept[-1], x).backward()
    optimizer.step()
    train(plain, KFAC(plain, loss="mse"), [(x, x)], F.mse_loss)
    assert_same_weights(model, plain)


@pytest.mark.parametrize(
    ("wiring", "criterion", "options", "message"),
    [
        (lambda m, x: (m.f(x), x), None, {"loss": "mse"}, "tuple.*output="),
        (lambda m, x: m.f(x), lambda z: z.square().sum(), {"loss": "cross_entropy"}, "class_dim="),
        (
            lambda m, x: m.f(x).repeat(1, 400),
            torch.sum,
            {"loss": "mse", "curvature": "exact"},
            '1,200 outputs.*1,024.*"sampled"',
        ),
        (
            lambda m, x: m.f(x),
            lambda z: F.cross_entropy(z, torch.randn_like(z).softmax(1), weight=weights()),
            {
                "loss": nn.CrossEntropyLoss(weight=torch.tensor([0.3, 1.0, 2.5])),
                "update": "natural",
            },
            "hard labels",
        ),
    ],
)
def test_refusals(wiring, criterion, options, message, kind):
    model = Net(wiring, f=nn.Linear(3, 3))
    optimizer, before = kind(model, **{"update": "natural"} | options), flat(model)
    with pytest.raises(ValueError, match=message):
        train(model, optimizer, [(torch.randn(8, 3), None)], lambda z, _: criterion(z))
    assert torch.equal(flat(model), before)
