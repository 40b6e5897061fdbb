"""Which passes count, what is refused, and what is left behind."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt import KFAC, stats
from kfacopt.diagnostics import diagnose
from tests import oracles, zoo
from tests.helpers import Tagger, assert_same_weights, mlp, tagger_batches, token_loss, train
from tests.optim.test_resources import Log


def collected(model, run, statistic=None, **options):
    statistic = statistic or stats.SampleGradients()
    with stats.collect(model, statistic, **options):
        run()
    return statistic.result()


def test_a_statistic_of_ones_own():
    class LargestEntry(stats.Statistic):
        def __init__(self):
            self.largest = {}

        def add(self, layer, a, b):
            self.largest[layer.name] = (b.mT @ a).abs().amax((1, 2, 3))

        def result(self):
            return self.largest

    model, x = zoo.KNOWN["called twice"]()
    expected = oracles.sample_gradients(zoo.losses_of(model(x)), model)
    rows = torch.cat([g.flatten(1) for g in expected.values()], dim=1)
    found = collected(model, lambda: zoo.losses_of(model(x)).sum().backward(), LargestEntry())
    assert_close(found, {"f": rows.abs().amax(1)})


FORWARDS = {
    "two batches in one backward": lambda m, x: torch.cat([m(x[:2]), m(x[2:])]),
    "the model fed to itself": lambda m, x: m(m(x)),
    "parts one by one": lambda m, x: m[2](m[0](x)) + m[0](x.sin()),
    "checkpointed whole": lambda m, x: zoo.checkpoint(m, x, use_reentrant=False),
    "beside a forward that goes nowhere": lambda m, x: (m(x[:3]), m(x))[1],
    "compiled": lambda m, x: torch.compile(m, backend="aot_eager")(x),
}


@pytest.mark.parametrize("case", FORWARDS)
def test_forwards_are_sorted_into_samples(case):
    model, x, forward = mlp(3, 3, 3), torch.randn(4, 3), FORWARDS[case]
    found = collected(model, lambda: zoo.losses_of(forward(model, x)).sum().backward())
    plain = model(x) if case == "compiled" else forward(model, x)
    assert_close(found, oracles.sample_gradients(zoo.losses_of(plain), model))


@pytest.mark.float32
@pytest.mark.parametrize("autocast", [False, True])
def test_a_penalty_in_the_loss_is_refused(autocast):
    model, x = zoo.KNOWN["called twice"]()

    def run(penalty):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(x).sum()
            (loss + 1e-3 * F.linear(x, model.f.weight).sum() if penalty else loss).backward()

    expected = oracles.sample_gradients(model(x).sum(1), model)
    assert_close(collected(model, lambda: run(False)), expected, rtol=0, atol=0.05)
    with pytest.raises(RuntimeError, match=r"'f\.weight' is used outside"):
        collected(model, lambda: run(True))


def test_empty_batches_add_nothing():
    model, x = zoo.KNOWN["lenet"]()
    found = collected(
        model, lambda: [model(b).sum().backward() for b in (x[:0], x)], stats.SampleNorms()
    )
    assert_close(found, collected(model, lambda: model(x).sum().backward(), stats.SampleNorms()))


def test_an_optimizer_trains_undisturbed():
    model, batches = Tagger(), tagger_batches(3)
    plain, norms = copy.deepcopy(model), stats.SampleNorms()
    train(plain, KFAC(plain, loss="cross_entropy"), batches)
    optimizer, state = KFAC(model, loss="cross_entropy"), torch.get_rng_state()
    for batch in batches:
        with stats.collect(model, norms):
            train(model, optimizer, [batch])
    assert_same_weights(model, plain)
    assert len(norms.result()) == 24
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.float32
def test_norms_form_no_gradients_and_sums_do_not_grow():
    model, x = nn.Linear(300, 300), torch.randn(64, 2, 300)
    with Log() as log:
        collected(model, lambda: model(x).sum().backward(), stats.SampleNorms())
    assert log.largest <= 300 * 300

    sums, live = (stats.Diagonal(), stats.Variance(), stats.KroneckerFactors()), []
    with stats.collect(model, *sums), Log() as log:
        for _ in range(8):
            model(x).sum().backward()
            gc.collect(0)
            live.append(log.live_bytes())
    assert live[-1] <= live[1] + 1000


@pytest.mark.parametrize(
    "kind",
    [
        stats.SampleGradients,
        stats.Blocks,
        stats.KroneckerFactors,
        stats.DotProducts,
        stats.Jacobian,
    ],
)
def test_a_large_result_is_refused_before_it_is_allocated(kind):
    model, x = nn.Linear(100, 1), torch.randn(50, 100)
    with pytest.raises(MemoryError, match="max_bytes is 10,000"):
        collected(model, lambda: stats.backward_jacobian(model(x)), kind(max_bytes=10_000))


MISUSES = {
    "needs one gradient for each sample": lambda m, x: stats.backward_jacobian(m(x)),
    "Pass samples= to estimate": lambda m, x: stats.backward_jacobian(m(x.repeat(1, 300, 1))),
    "exact matrix would be wrong": lambda m, x: stats.backward_jacobian(m(x).transpose(0, 1)),
    "first axis of '2' has length 4": lambda m, x: stats.backward_jacobian(m(x).flatten(0, 1)),
    "known Hessian": lambda m, x: stats.backward_ggn(m(x), nn.L1Loss()),
    "Pass target=": lambda m, x: stats.backward_ggn(
        m(x), nn.CrossEntropyLoss(torch.ones(4)), class_dim=1
    ),
    "class_dim=3": lambda m, x: stats.backward_ggn(m(x), "cross_entropy", class_dim=3),
    "-1 for a language model": lambda m, x: stats.backward_ggn(
        m(x), "cross_entropy", target=torch.zeros(4, 4, dtype=torch.long), class_dim=1
    ),
    "output alone": lambda m, x: stats.hessian_diagonal(m, x, nn.MSELoss()),
    "must be a function such as": lambda m, x: stats.mean_gradient(m, [(x, x)], "mse"),
    "samples must be": lambda m, x: stats.backward_jacobian(m(x), samples=0),
    "gradients enabled": lambda m, x: stats.backward_jacobian(m(x).detach()),
    "No backward pass has reached": lambda m, x: torch.autograd.grad(m(x).sum(), m[0].weight),
    "nn.Linear or to act on each entry": lambda m, x: stats.kfra(
        zoo.stack(m, nn.Softmax(1)), x[0], "mse"
    ),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_refused(message):
    model, x = mlp(3, 3, 2), torch.randn(4, 4, 3)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        collected(model, lambda: MISUSES[message](model, x))


def test_the_forward_must_be_within_collect():
    model = mlp(3, 3, 2)
    output = model(torch.randn(4, 3))
    with pytest.raises(RuntimeError, match=r"inside stats\.collect"):
        stats.backward_jacobian(output)
    for backward in stats.backward_jacobian, lambda z: z.sum().backward():
        with pytest.raises(RuntimeError, match="before the hooks were on"):
            collected(model, lambda backward=backward: backward(output), stats.Diagonal())


class TokenLoss(nn.CrossEntropyLoss):
    def forward(self, logits, labels):
        return super().forward(logits.mT, labels)


@pytest.mark.parametrize(
    "loss", [token_loss, TokenLoss(torch.arange(1.0, 8).double(), ignore_index=0)]
)
def test_the_mean_over_uneven_batches(loss):
    model, ((x, y),) = Tagger(), tagger_batches(1)
    value, grads = stats.mean_gradient(
        model, zip(x.split([3, 0, 5]), y.split([3, 0, 5]), strict=True), loss
    )
    assert all(p.grad is None for p in model.parameters())
    (expected := loss(model(x), y)).backward()
    assert_close(value, expected.detach())
    assert_close(grads, {name: p.grad for name, p in model.named_parameters()})


def test_backward_loss_feeds_the_statistics_and_not_grad():
    model, x = zoo.EXACT["tied"]()
    with stats.collect(model, norms := stats.SampleNorms()):
        stats.backward_loss(loss := zoo.losses_of(model(x)).mean(), retain_graph=True)
        assert all(p.grad is None for p in model.parameters())
        loss.backward()
        with pytest.raises(RuntimeError, match="is used outside"):
            stats.backward_loss(model(x).sum() + model.tokens.weight.sum())
    assert_close(*norms.result().view(2, -1))


def test_two_forwards_behind_one_output_share_their_samples():
    model, (a, b) = nn.Linear(3, 1), torch.randn(2, 4, 3)
    with stats.collect(model, diagonal := stats.Diagonal()):
        stats.backward_jacobian(model(a) - model(b), samples=2)
    assert_close(diagonal.result()["weight"][0], (a - b).square().sum(0))


@pytest.mark.float32
def test_the_variance_of_nearly_equal_gradients():
    model, x = nn.Linear(3, 1), 100 + 0.01 * torch.randn(50, 3)
    with stats.collect(model, variance := stats.Variance()):
        model(x).sum().backward()
    assert_close(
        variance.result()["weight"][0], x.double().var(0, correction=0).float(), atol=1e-9, rtol=0
    )


def test_kfra_refuses_a_forward_that_it_does_not_know():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    with pytest.raises(ValueError, match="Residual"):
        stats.kfra(nn.Sequential(Residual(nn.Linear(3, 3))), zoo.noise(3), "mse")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_class_axis_is_the_targets_or_it_is_refused():
    model, x = mlp(2, 3), torch.randn(4, 7, 2)

    def diagonal(x, **options):
        return collected(
            model,
            lambda: stats.backward_ggn(model(x), "cross_entropy", **options),
            stats.Diagonal(),
        )

    y = torch.randint(3, (4, 7))
    assert_close(diagonal(x, target=y), diagonal(x, class_dim=-1))
    reports = (diagnose(model, [(x, y)], "cross_entropy", class_dim=d) for d in (None, -1))
    assert len({report.total["ggn/trace"] for report in reports}) == 1
    with pytest.raises(ValueError, match="class_dim="):
        diagonal(x)
    with pytest.raises(ValueError, match="class_dim="):
        diagnose(model, [(x[:, :3], y[:, :3])], "cross_entropy")
