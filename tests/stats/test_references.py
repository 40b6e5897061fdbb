"""Values worked by hand, dense matrices, and BackPACK."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt import stats
from tests import oracles, zoo
from tests.helpers import mlp

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook is firing")


def test_the_integer_toy():
    model, x = zoo.integer_toy()
    grads, norms, fisher, dots = (
        stats.SampleGradients(),
        stats.SampleNorms(),
        stats.Diagonal(),
        stats.DotProducts(),
    )
    with stats.collect(model, grads, norms, fisher, dots, only="0"):
        (model(x).square().sum() / 2).backward()
    assert grads.result()["0.weight"].tolist() == [
        [[35, -105], [590, -1770]],
        [[-2320, 0], [-2080, 0]],
    ]
    assert_close(norms.result().square(), torch.tensor([3493250.0, 9708800]))
    assert fisher.result()["0.weight"].flatten().tolist() == [5383625, 11025, 4674500, 3132900]
    assert dots.result()[0, 1] == -1308400

    diagonal, blocks, factors = stats.Diagonal(), stats.Blocks(), stats.KroneckerFactors()
    with stats.collect(model, diagonal, blocks, factors):
        stats.backward_jacobian(model(x))
    bb, aa = torch.tensor([[25.0, 10], [10, 40]]), torch.tensor([[17.0, -3], [-3, 9]])
    assert diagonal.result()["0.weight"].flatten().tolist() == [425, 225, 680, 360]
    assert torch.equal(blocks.result()["0.weight"], torch.kron(bb, aa))
    assert_close(factors.result()["0"], (aa / 2, bb * 2))
    true = stats.hessian_diagonal(model, x, lambda y: y.square().sum() / 2)
    assert true["0.weight"].flatten().tolist() == [425, 225, 680, 360]


LABELS = torch.tensor([[0, 2], [1, -100], [2, 2], [-100, -100]])
LOSSES = {
    "mean": lambda: (nn.CrossEntropyLoss(), LABELS),
    "weights and smoothing": lambda: (
        nn.CrossEntropyLoss(torch.rand(3), label_smoothing=0.2),
        LABELS,
    ),
    "soft labels": lambda: (
        nn.CrossEntropyLoss(torch.rand(3), reduction="sum"),
        torch.rand(4, 3, 2),
    ),
    "unreduced": lambda: (nn.CrossEntropyLoss(reduction="none"), LABELS),
    "mse": lambda: (nn.MSELoss(), torch.randn(4, 3, 2)),
    "bce": lambda: (
        nn.BCEWithLogitsLoss(torch.rand(2), pos_weight=torch.rand(3, 2)),
        torch.rand(4, 3, 2),
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_the_ggn_of_each_loss(case):
    (loss, target), model, x = LOSSES[case](), mlp(2, 3, 2), torch.randn(4, 3, 2)
    exact, sampled = stats.Blocks(), stats.Blocks()
    for blocks, samples in (exact, None), (sampled, 400):
        with stats.collect(model, blocks, only="0.weight"):
            stats.backward_ggn(model(x), loss, target=target, samples=samples, class_dim=1)
    expected = oracles.ggn(model(x), lambda z: loss(z, target).sum(), [model[0].weight])
    assert_close(exact.result()["0.weight"], expected)
    assert 0 < (sampled.result()["0.weight"] - expected).norm() < 0.15 * expected.norm()


def test_classes_on_the_last_axis():
    model, x, blocks = mlp(2, 3, 3), torch.randn(4, 2, 2), stats.Blocks()
    with stats.collect(model, blocks):
        stats.backward_ggn(model(x), "cross_entropy", target=LABELS, class_dim=-1)
    expected = oracles.ggn(model(x), lambda z: F.cross_entropy(z.mT, LABELS), [model[0].weight])
    assert_close(blocks.result()["0.weight"], expected)


def test_factors_of_a_convolution_add_up_over_batches():
    model, x, factors = zoo.lenet(), torch.randn(3, 1, 28, 28), stats.KroneckerFactors()
    with stats.collect(model, factors):
        for batch in x.split(2):
            stats.backward_ggn(model(batch), nn.MSELoss(reduction="sum"))
    model[4].inplace = False  # the oracle holds the convolution's output
    bb, aa = oracles.kronecker_factors(model, x, lambda z: z.square().sum(), model[3])
    assert_close(factors.result()["3"], (aa, bb))


def test_the_shapes_and_names_of_factors():
    model, factors = zoo.encoder(True), stats.KroneckerFactors()
    with stats.collect(model, factors):
        model(ids := zoo.ids()).sum().backward()
    result = factors.result()
    shapes = {name: (*aa.shape, *bb.shape) for name, (aa, bb) in result.items()}
    assert shapes["encoder.layers.0.self_attn.in_proj"] == (5, 5, 12, 12)
    assert shapes["encoder.layers.0.norm1"] == (4, 2, 2, 4, 1, 1)
    assert_close(result["tokens"][0], ids.flatten().bincount(minlength=7) / 16)

    model, factors = zoo.stack(zoo.tied(), nn.BatchNorm1d(4)), stats.KroneckerFactors()
    with stats.collect(model, factors):
        model(ids).sin().sum().backward()
    assert set(factors.result()) == {"0.head", "0.positions", "1"}


def test_the_hutchinson_estimate_converges():
    model, x = zoo.stack(mlp(3, 4, 3), nn.BatchNorm1d(3)), torch.randn(6, 3)

    def loss(z):
        return z.sin().sum()

    exact, estimate = (
        torch.cat([d.flatten() for d in stats.hessian_diagonal(model, x, loss, samples=k).values()])
        for k in (None, 2000)
    )
    grads = torch.autograd.grad(loss(model(x)), list(model.parameters()), create_graph=True)
    dense = oracles.jacobian(torch.cat([g.flatten() for g in grads]), list(model.parameters()))
    assert_close(exact, dense.diag())
    assert 0 < (estimate - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss_type", [nn.CrossEntropyLoss, nn.MSELoss])
@pytest.mark.parametrize("convolutional", [False, True], ids=["mlp", "lenet"])
def test_backpack_agrees(convolutional, loss_type, reduction):
    pytest.importorskip("backpack")
    from backpack import backpack, extend, extensions

    model, x = (
        (zoo.lenet(), torch.randn(5, 1, 28, 28))
        if convolutional
        else (mlp(4, 5, 4, 3), torch.randn(5, 4))
    )
    for module in model:
        module.inplace = False
    y = torch.randn(5, 3) if loss_type is nn.MSELoss else torch.randint(3, (5,))
    loss, peer = loss_type(reduction=reduction), extend(copy.deepcopy(model))
    wanted = [
        "BatchGrad",
        "BatchL2Grad",
        "SumGradSquared",
        "Variance",
        "DiagGGNExact",
        "DiagHessian",
    ]
    with backpack(
        *(getattr(extensions, name)() for name in wanted + ["KFLR", "KFRA"] * (not convolutional))
    ):
        extend(copy.deepcopy(loss))(peer(x), y).backward()

    def theirs(attribute):
        return {name: getattr(p, attribute) for name, p in peer.named_parameters()}

    first = grads, norms, moment, variance = (
        stats.SampleGradients(),
        stats.SampleNorms(),
        stats.SecondMoment(),
        stats.Variance(),
    )
    with stats.collect(model, *first):
        loss(model(x), y).backward()
    diagonal, factors = stats.Diagonal(), stats.KroneckerFactors()
    with stats.collect(model, diagonal, factors):
        stats.backward_ggn(model(x), loss)
    assert_close(grads.result(), theirs("grad_batch"))
    assert_close({k: v**2 for k, v in norms.by_parameter().items()}, theirs("batch_l2"))
    assert_close(moment.result(), theirs("sum_grad_squared"))
    assert_close(variance.result(), theirs("variance"))
    assert_close(diagonal.result(), theirs("diag_ggn_exact"))
    assert_close(stats.hessian_diagonal(model, x, lambda z: loss(z, y)), theirs("diag_h"))
    if not convolutional:
        for attribute, ours in ("kflr", factors.result()), ("kfra", stats.kfra(model, x, loss)):
            assert list(ours) == ["0", "2", "4"]
            for name, (aa, bb) in ours.items():
                assert_close([bb, aa[:-1, :-1]], theirs(attribute)[f"{name}.weight"])
