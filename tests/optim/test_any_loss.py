"""`loss=` in all its forms, and what stands in where no Hessian is known."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC, stats
from tests.helpers import assert_same_weights, factors, mlp, natural_step, train

EXACT = {"curvature": "exact", "damping": 0.1}


def classes(count=6):
    return [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(count)]


@pytest.mark.parametrize(
    ("function", "module"),
    [
        (F.cross_entropy, nn.CrossEntropyLoss()),
        (
            partial(F.cross_entropy, reduction="sum", label_smoothing=0.1),
            nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1),
        ),
        (F.mse_loss, nn.MSELoss()),
        (F.binary_cross_entropy_with_logits, nn.BCEWithLogitsLoss()),
    ],
)
def test_a_function_means_its_module(function, module):
    model, x, y = mlp(4, 5, 3), torch.randn(8, 4), torch.rand(8, 3).softmax(1)
    steps = [
        natural_step(KFAC, model, x, lambda out: module(out, y), loss=loss, **EXACT)[1]
        for loss in (function, module)
    ]
    torch.testing.assert_close(*(list(own.values()) for own in steps))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("named", [nn.NLLLoss, nn.CrossEntropyLoss])
def test_log_probabilities_give_the_step_that_logits_do(named, weighted):
    model, ((x, y),) = mlp(4, 5, 3), classes(1)
    weight, y[0] = torch.rand(3) + 0.5 if weighted else None, -100
    plain = nn.CrossEntropyLoss(weight)
    _, expected = natural_step(KFAC, model, x, lambda out: plain(out, y), loss=plain, **EXACT)
    ended, nll = (
        nn.Sequential(model, nn.LogSoftmax(1)),
        partial(F.nll_loss, target=y, weight=weight),
    )
    _, actual = natural_step(KFAC, ended, x, nll, loss=named(weight), **EXACT)
    torch.testing.assert_close(list(actual.values()), list(expected.values()))


@pytest.mark.parametrize("loss", [nn.HuberLoss(delta=0.7), nn.SmoothL1Loss(beta=0.5), F.huber_loss])
def test_hubers_kin_have_their_exact_hessian_given_the_target(loss):
    model, x, y = nn.Linear(4, 2, bias=False), torch.randn(20, 4), torch.randn(20, 2)
    with stats.collect(model, diagonal := stats.Diagonal()):
        stats.backward_ggn(model(x), loss, target=y)
    hessian = torch.autograd.functional.hessian(lambda w: loss(x @ w.T, y), model.weight)
    torch.testing.assert_close(diagonal.result()["weight"].flatten(), hessian.view(8, 8).diagonal())


def test_the_optimizer_takes_huber_as_quadratic():
    model, batches = mlp(4, 5, 3), [(torch.randn(16, 4), 2 * torch.randn(16, 3))] * 4
    twin = copy.deepcopy(model)
    for own, loss in (model, "huber"), (twin, "mse"):
        train(own, KFAC(own, loss=loss), batches, F.huber_loss)
    assert_same_weights(model, twin)


class TwoHeads(nn.Module):
    def __init__(self, arrange=tuple):
        super().__init__()
        self.trunk, self.arrange = mlp(4, 6, 5), arrange
        self.policy_head, self.value_head = nn.Linear(5, 3), nn.Linear(5, 2)

    def forward(self, x):
        h = self.trunk(x)
        return self.arrange([self.policy_head(h), self.value_head(h)])


def two_losses(output, y):
    policy, value = output.values() if isinstance(output, dict) else output
    return F.cross_entropy(policy, y) + 0.5 * value.sub(1).square().mean()


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(4, 6, 5), nn.Linear(5, 3, bias=False)

    def forward(self, x):
        return F.cross_entropy(F.linear(self.body(x), self.head.weight), (x[:, 0] > 0).long())


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(4, 6, 5), mlp(4, 6, 5)

    def forward(self, x):
        return self.left(x) @ self.right(x).T


def both_ways(scores, _):
    pairs = torch.arange(len(scores))
    return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)


UNKNOWN = {
    "fused": (Fused, lambda loss, _: loss, "not cross-entropy's"),
    "contrastive": (Contrastive, both_ways, "not cross-entropy's"),
    "two heads": (TwoHeads, two_losses, "holds no logits"),
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_the_empirical_fisher_stands_in_and_says_so_once(case):
    build, criterion, cause = UNKNOWN[case]
    model, batches = build(), classes()
    twin, optimizer = copy.deepcopy(model), KFAC(model, lr=1e-9, loss="cross_entropy")
    with pytest.warns(RuntimeWarning, match=f"empirical Fisher.*{cause}") as caught:
        train(model, optimizer, batches, criterion)
    assert len(caught) == 1
    assert optimizer.summary().coverage == 1
    train(twin, empirical := KFAC(twin, lr=1e-9), batches, criterion)
    for own, other in zip(model.parameters(), twin.parameters(), strict=True):
        if own.dim() == 2:
            expected = factors(empirical.state[other])
            torch.testing.assert_close(factors(optimizer.state[own]), expected)


@pytest.mark.parametrize("update", ["orthogonal", "normalized"])
@pytest.mark.parametrize("case", ["contrastive", "two heads"])
def test_such_a_loss_falls(kind, case, update):
    build, criterion, _ = UNKNOWN[case]
    model = build()
    optimizer = kind(model, lr=0.03, loss="cross_entropy", update=update)
    with pytest.warns(RuntimeWarning, match="empirical Fisher"):
        losses = train(model, optimizer, classes(1) * 30, criterion)
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("options", [{"curvature": "exact"}, {"update": "natural"}])
def test_what_must_be_exact_still_refuses(options):
    for build, criterion, _ in UNKNOWN.values():
        model = build()
        with pytest.raises(ValueError, match="loss="):
            train(model, KFAC(model, loss="cross_entropy", **options), classes(1), criterion)
    for loss in nn.L1Loss(), "huber", ("cross_entropy", "mse"):
        with pytest.raises(ValueError, match="Hessian"):
            KFAC(TwoHeads(), loss=loss, **options)


def test_a_loss_with_no_known_hessian_is_as_none(kind):
    model, batches = mlp(4, 5, 3), classes()
    twin = copy.deepcopy(model)
    with pytest.warns(RuntimeWarning, match="No Hessian is known") as caught:
        train(model, kind(model, loss=F.multi_margin_loss), batches, F.multi_margin_loss)
    train(twin, kind(twin, curvature="empirical"), batches, F.multi_margin_loss)
    assert len(caught) == 1
    assert_same_weights(model, twin, atol=0)


@pytest.mark.parametrize("by_name", [False, True])
def test_each_of_several_heads_has_its_own_ggn(by_name):
    arrange = (lambda two: dict(zip("ab", two, strict=True))) if by_name else tuple
    model, x = TwoHeads(arrange), torch.randn(20_000, 4)
    loss = arrange([F.cross_entropy, "mse"])
    optimizer = KFAC(model, lr=0, loss=loss, max_patches=None)
    train(model, optimizer, [(x, torch.zeros(len(x), dtype=torch.long))], two_losses)
    p = model.policy_head(model.trunk(x)).softmax(1)
    hessians = {model.policy_head: p.sum(0).diag() - p.T @ p, model.value_head: torch.eye(2)}
    for head, hessian in hessians.items():
        bb = factors(optimizer.state[head.weight])[0][0]
        torch.testing.assert_close(bb, hessian / hessian.trace(), atol=0.02, rtol=0)


def test_a_head_that_the_output_lacks_is_named():
    model = TwoHeads()
    optimizer = KFAC(model, loss={"policy": "cross_entropy"})
    with pytest.raises(ValueError, match="head 'policy'"):
        train(model, optimizer, classes(1), two_losses)


@pytest.mark.parametrize("one_by_one", [False, True])
def test_only_the_head_without_a_hessian_takes_the_empirical_fisher(one_by_one):
    model = TwoHeads()
    optimizer = KFAC(model, loss="cross_entropy", output=lambda two: two[0])
    with pytest.warns(RuntimeWarning, match="curvature of 'value_head' is the empirical"):
        train(model.forward if one_by_one else model, optimizer, classes(), two_losses)
    assert optimizer.summary().coverage == 1


@pytest.mark.parametrize(
    ("function", "module"), [(F.cross_entropy, nn.CrossEntropyLoss), (F.l1_loss, nn.L1Loss)]
)
def test_a_partial_keeps_its_reduction_under_the_natural_update(function, module):
    model, x, y = nn.Linear(3, 2), torch.randn(8, 3), torch.randn(8, 2).softmax(1)
    summed = partial(function, reduction="sum")
    steps = [
        natural_step(KFAC, model, x, lambda z: summed(z, y), curvature="empirical", loss=loss)[1]
        for loss in (summed, module(reduction="sum"))
    ]
    torch.testing.assert_close(*(list(step.values()) for step in steps))
