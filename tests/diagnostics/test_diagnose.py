"""The report against values worked by hand, dense matrices, SciPy and real SGD."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt.diagnostics import diagnose, measures
from tests import oracles, zoo
from tests.helpers import hook_count, mlp


def classified(count=12):
    return mlp(3, 4, 3), torch.randn(count, 3), torch.randint(3, (count,))


def test_the_integer_toy():
    """With two outputs, the mean squared error is the mean over samples of ½‖y‖²."""
    model, x = zoo.integer_toy()
    own = diagnose(model, [(x, torch.zeros(2, 2))], "mse", lr=1e-3).layers["0"]
    expected = {
        "ggn/trace": 1690 / 2,
        "ggn/effective_rank": 2.08641975,
        "gradient/dots": [-1308400] * 2,
        "gradient/cosines": [-0.22466888] * 2,
        "squared_norms/zero_order": [3493250, 9708800],
        "squared_norms/ggn_kfac": [833322250, 3435088000],
        "squared_norms/ggn_full": [833322250, 3435088000],
        "squared_norms/fisher_kfac": [6641648603125, 32313644200000],
        "squared_norms/fisher_isserlis": [6969454851562.5, 51897958500000],
        "squared_norms/fisher_full": [6957353061250, 47986354000000],
        "decrease/other": [-3025.944, -1725.061125],
        "decrease/other_best": [249.180015, 1027.159997],
        "activations/mean": 1.5,
        "activations/sparsity": 0.25,
        "backprops/mean": -431.25,
    }
    for key, value in expected.items():
        assert torch.as_tensor(own[key]).tolist() == pytest.approx(value, rel=1e-7), key
    assert own["ggn/kronecker_error"] < 1e-12


@pytest.mark.parametrize("loss", ["cross_entropy", nn.CrossEntropyLoss(reduction="sum")])
def test_every_figure_against_dense_matrices(loss):
    model, x, y = classified()
    y[:9] = 0  # so that the mean gradient stands out of the noise
    report = diagnose(model, [(x[:5], y[:5]), (x[5:], y[5:])], loss, lr=0.1, batch_size=4)
    assert report.total["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    for own, module in (report.layers["0"], model[0]), (report.total, model):
        parameters = list(module.parameters())
        h = oracles.ggn(model(x), lambda z: F.cross_entropy(z, y), parameters)
        j = oracles.jacobian(model(x), parameters)
        g = oracles.jacobian(F.cross_entropy(model(x), y, reduction="none"), parameters)
        for name, matrix in ("ggn", h), ("jacobian", j.T @ j / 12), ("fisher", g.T @ g / 12):
            values = torch.linalg.eigvalsh(matrix).flip(0)
            assert_close(own[f"{name}/spectrum"][:12], values[:12], check_device=False)
            assert own[f"{name}/frobenius"] == pytest.approx(matrix.norm().item())
        mean, sigma, top = g.mean(0), g.T.cov(), torch.linalg.eigvalsh(h)[-1]
        along, diversity = mean @ h @ mean / (mean @ mean), g.square().sum() / 12 / (mean @ mean)
        expected = {
            "gradient/curvature": along,
            "gradient/diversity": diversity,
            "noise/scale": sigma.trace() / (mean @ mean - sigma.trace() / 12),
            "noise/weighted_scale": (hs := (h @ sigma).trace()) / (mean @ h @ mean - hs / 12),
            "noise/band_yaida": 0.1 * sigma.trace() / 16,
            "noise/band_bottou": 0.1 * top * sigma.trace() / (8 * along),
            "step/diversity": 2 / top / (1 + (diversity - 1) / 4),
            "step/stable": 2 / ((h.trace() + 2 * top) / 4 + top * 3 / 4),
        }
        for key, value in expected.items():
            assert own[key] == pytest.approx(value.item() if value > 0 else math.inf), key
        assert own["gradient/norm_quantiles"][3] == pytest.approx(
            g.norm(dim=1).quantile(0.5).item()
        )


def numbers(own):
    return {key: x for key, x in own.items() if not torch.is_tensor(x)}


def test_batching_and_padding_change_nothing():
    model, x, y = mlp(3, 4, 3), torch.randn(6, 4, 3), torch.randint(3, (6, 4))
    y[0], y[1, 2:] = -100, -100
    options = {
        "class_dim": -1,
        "batch_size": 4,
        "loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9])),
    }
    whole = diagnose(model, [(x, y)], **options)
    x, y = torch.cat([x, x], dim=1), F.pad(y, (0, 4), value=-100)
    split = diagnose(model, zip(x.split([1, 2, 3]), y.split([1, 2, 3]), strict=True), **options)
    assert whole.total["loss"] == pytest.approx(options["loss"](model(x).mT, y).item())
    assert numbers(split.layers["0"]) == pytest.approx(numbers(whole.layers["0"]))


@pytest.mark.float32
def test_dropout_masked_logits_and_buffers():
    norm = nn.InstanceNorm1d(1, track_running_stats=True)
    model = zoo.stack(norm, nn.Flatten(), nn.Dropout(), nn.Linear(5, 3))
    x, y = torch.randn(8, 1, 5), torch.randint(2, (8,))
    own = diagnose(model, [(x, torch.randn(8, 3))], "mse").layers["3"]
    assert_close(own["squared_norms/ggn_kfac"], own["squared_norms/ggn_full"], rtol=1e-4, atol=0)
    assert not norm.running_mean.any()
    masked = zoo.Net(lambda m, x: m.f(x) + torch.tensor([0, 0, -math.inf]), f=model)
    assert 0 < diagnose(masked, [(x, y)], "cross_entropy").total["ggn/top"] < math.inf


def test_the_predicted_decrease_is_exact_for_one_quadratic_sample():
    model, x, y = nn.Linear(3, 1), torch.randn(1, 3).expand(2, 3), torch.ones(2, 1)
    predicted = diagnose(model, [(x, y)], "mse", lr=0.05).total
    (before := F.mse_loss(model(x), y)).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert predicted["decrease/same"][0] == pytest.approx((before - F.mse_loss(model(x), y)).item())
    assert predicted["decrease/same_best"][0] == pytest.approx(before.item())


@pytest.mark.parametrize("positions", [2, 7])
def test_kronecker_measures_under_weight_sharing(positions):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(3 * positions, 4))
    x, y = torch.randn(6, positions, 2), torch.randn(6, 4)
    own = diagnose(model, [(x, y)], "mse").layers["0"]

    def loss(z):
        return F.mse_loss(z, y)

    bb, aa = oracles.kronecker_factors(model, x, loss, model[0])
    exact, product = oracles.ggn_block(model(x), loss, model[0]).diag(), torch.kron(bb, aa)
    error = (product.diag() - exact).norm() / exact.norm()
    assert own["ggn/kronecker_error"] == pytest.approx(error.item())

    (b,) = torch.autograd.grad(6 * loss(model[1:](hidden := model[0](x))), hidden)
    a = F.pad(x, (0, 1), value=1)
    g = b.mT @ a
    metric = (g.flatten(1) @ product * g.flatten(1)).sum(1)
    assert_close(own["squared_norms/ggn_kfac"], metric, check_device=False)

    b, a = b.flatten(0, 1), a.flatten(0, 1)
    fisher_bb, ba, means = b.T @ b / len(b), b.T @ a / len(b), torch.outer(b.mean(0), a.mean(0))
    pairings = [("lk,ij", fisher_bb, aa), ("li,kj", ba, ba), ("lj,ki", ba, ba)]
    fourth = sum(torch.einsum(f"{axes}->likj", *two) for axes, *two in pairings)
    fourth -= 2 * torch.einsum("li,kj->likj", means, means)
    metric = positions * torch.einsum("nli,likj,nkj->n", g, fourth, g)
    assert_close(own["squared_norms/fisher_isserlis"], metric, check_device=False)

    linalg = pytest.importorskip("scipy.linalg")
    solution = linalg.solve_continuous_lyapunov(bb.cpu(), 2 * fisher_bb.cpu())
    values = linalg.eigvalsh(solution)
    assert own["mismatch"] == pytest.approx(3 / (values.sum() / values.max()))


def test_labels_from_the_model_itself_leave_no_mismatch():
    model, x, _ = classified(3000)
    y = torch.multinomial(model(x).softmax(1), 1).squeeze(1)
    report = diagnose(model, [(x, y)], "cross_entropy", samples=1)
    assert all(1 <= own["mismatch"] < 1.15 for own in report.layers.values())


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_sgd_converges_below_the_stable_step_and_diverges_above_it(batch_size):
    scales = torch.arange(1.0, 31).pow(-0.25)
    model, x = nn.Linear(30, 1, bias=False), torch.randn(2000, 30) * scales
    step = diagnose(model, [(x, torch.zeros(2000, 1))], "mse").stable_step(batch_size)

    def growth(lr):
        w = torch.ones(30, 1)
        for a in torch.randn(1500, batch_size, 30) * scales:
            w -= lr * 2 * a.T @ (a @ w) / batch_size
        return w.norm().nan_to_num(math.inf)

    assert growth(0.8 * step) < 1e-3
    assert growth(1.8 * step) > 1e3


def test_large_layers_are_sketched_and_many_outputs_sampled():
    model, x, y = nn.Linear(300, 40, bias=False), torch.randn(100, 300) + 1, torch.randn(100, 40)
    report = diagnose(model, [(x, y)], "mse")
    own = report.total
    assert "samples=20 passes, so top is too high" in str(report)
    g = torch.einsum("no,ni->noi", (model(x) - y).detach() / 20, x).flatten(1)
    assert_close(own["gradient/norms"], g.norm(dim=1), check_device=False)
    cosines = F.cosine_similarity(g, g.roll(1, 0)).cpu()
    assert (own["gradient/cosines"] - cosines).square().mean().sqrt() < 0.02
    assert own["fisher/top"] == pytest.approx(
        torch.linalg.svdvals(g)[0].item() ** 2 / 100, rel=0.03
    )
    assert own["ggn/trace"] == pytest.approx(2 * x.square().sum(1).mean().item())
    assert 1 <= own["ggn/top"] / (torch.linalg.svdvals(x)[0].item() ** 2 / 2000) < 1.6


@pytest.mark.parametrize("case", [*zoo.KNOWN, "bare parameter", "lstm", "gpt2"])
def test_any_model_and_no_trace_left(case):
    model, x = zoo.EXACT[case]()
    y, state = torch.randn_like(model(x)), torch.get_rng_state()
    report = diagnose(model, [(x, y)], "mse")
    j = oracles.jacobian(model(x), [p for p in model.parameters() if p.requires_grad])
    assert report.total["jacobian/trace"] == pytest.approx(j.square().sum().item() / len(x))
    assert "whole model" in str(report)
    assert torch.equal(state, torch.get_rng_state())
    assert hook_count(model) == 0
    assert all(p.grad is None for p in model.parameters())


def test_the_exports(tmp_path):
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    model, x, y = classified()
    report = diagnose(model, [(x, y)], "cross_entropy")
    assert report.lr == report.stable_step(12) / 2
    plain = json.loads(json.dumps(report.to_dict()))
    assert plain["layers"]["2"]["ggn/spectrum"][0] == report.layers["2"]["ggn/top"]
    with SummaryWriter(tmp_path) as writer:
        report.log(writer, 7)
    events = EventAccumulator(str(tmp_path)).Reload()
    (scalar,) = events.Scalars("ggn_top/whole_model")
    assert (scalar.step, scalar.value) == (7, pytest.approx(report.total["ggn/top"]))
    assert events.Histograms("gradient_norms/0")[0].histogram_value.num == 12
    figure = report.plot("2")
    figure.savefig(tmp_path / "report.png")
    assert figure.axes[1].lines[0].get_ydata()[0] == report.layers["2"]["ggn/top"]


def test_a_dead_layer_is_reported_and_drawn(tmp_path):
    model, x, y = classified()
    nn.init.zeros_(model[2].weight)
    report = diagnose(model, [(x, y)], "cross_entropy")
    assert (report.layers["0"]["ggn/top"], report.stable_step(1, "0")) == (0, math.inf)
    report.plot().savefig(tmp_path / "report.png")


def test_refusals():
    model, x, y = classified()
    with pytest.raises(ValueError, match="at least two samples"):
        diagnose(model, [(x[:1], y[:1])], "cross_entropy")
    with pytest.raises(ValueError, match="is nan"):
        diagnose(model, [(x * math.nan, y)], "cross_entropy")
    with pytest.raises(MemoryError, match="max_bytes"):
        diagnose(model, [(x, y)], "cross_entropy", max_bytes=1000)
    with pytest.raises(RuntimeError, match="eval mode"):
        diagnose(model.append(nn.BatchNorm1d(3)), [(x, y)], "cross_entropy")
    assert hook_count(model) == 0


def test_a_wide_layers_mismatch_comes_from_its_few_rows():
    h, sigma = (x.mT @ x for x in torch.randn(2, 1, 5, 60))
    whole, projected = (measures.lyapunov_mismatch(h, sigma, rank) for rank in (60, 10))
    assert projected == pytest.approx(whole)
