"""What each layer earns, and the steps of those that earn less, against float64 references."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC, devices
from kfacopt.preconditioners import orthogonal, policy, step_size
from kfacopt.preconditioners.curvature import shrinkage
from kfacopt.privacy.wrapped import check_state
from tests import oracles
from tests.helpers import Adapted, assert_same_state, flat, hook_count, mlp, train
from tests.preconditioners.references import by_svd, root, unit


@pytest.fixture
def large(monkeypatch):
    """Every model counts as large."""
    monkeypatch.setattr(orthogonal, "SMALL_MODEL", 0)


def regression(count, rows, inputs, outputs):
    return [(torch.randn(rows, inputs), torch.randn(rows, outputs)) for _ in range(count)]


def last_step(model, optimizer, batch):
    """The first layer's gradient and step, as `[weight | bias]`."""
    before = oracles.as_matrix(model[0], torch.clone).detach()
    train(model, optimizer, [batch], F.mse_loss)
    step = before - oracles.as_matrix(model[0], torch.clone).detach()
    rows = model[0].out_features
    return oracles.as_matrix(model[0], lambda p: p.grad).view(rows, -1), step.view(rows, -1)


def by_bands(matrix, height):
    return torch.cat([by_svd(band) for band in matrix.split(height)])


@pytest.mark.parametrize(("outputs", "height"), [(24, 8), (20, 7)])
def test_with_few_rows_a_large_model_is_orthogonalised_in_bands(kind, large, outputs, height):
    model = mlp(30, outputs, 3)
    optimizer = kind(model, lr=0.1, loss="mse")
    grad, step = last_step(model, optimizer, *regression(1, 64, 30, 3))
    torch.testing.assert_close(step, 0.07 * step.numel() ** 0.5 * unit(by_bands(grad, height)))
    summary = str(optimizer.summary())
    assert "about 64 rows: too few to pay" in summary
    assert "8 rows at a time" in summary
    assert optimizer.summary().coverage == 1


@pytest.mark.parametrize(
    ("layer", "shape", "size", "powers"),
    [
        (partial(nn.Linear, 20, 6), (20,), 0.07, [4, 3.5, 3, 2.5, 2, 2]),
        (partial(nn.Conv1d, 5, 6, 4), (5, 4), 0.07, [2] * 6),
    ],
    ids=["matrix", "kernel"],
)
def test_the_momentum_and_size_without_curvature(large, layer, shape, size, powers, monkeypatch):
    monkeypatch.setattr(orthogonal, "MOMENTUM_WARM_UP", 4)
    monkeypatch.setattr(step_size, "LONGER", 0)
    model = nn.Sequential(layer(), nn.Flatten(), nn.Linear(6, 3))
    optimizer, mean = KFAC(model, lr=0.1, loss="mse"), 0
    for power in powers:
        before = oracles.as_matrix(model[0], torch.clone).detach().view(6, -1)
        train(model, optimizer, [(torch.randn(32, *shape), 9 * torch.randn(32, 3))], F.mse_loss)
        grad, beta = oracles.as_matrix(model[0], lambda p: p.grad).view(6, -1), 0.9**power
        mean = beta * mean + (1 - beta) * grad
        step = size * grad.numel() ** 0.5 * unit(by_svd(beta * mean + (1 - beta) * grad))
        after = oracles.as_matrix(model[0], torch.clone).view(6, -1)
        torch.testing.assert_close(after, before - step)


@pytest.mark.parametrize(("inputs", "outputs"), [(40, 32), (31, 48)])
def test_whitening_goes_with_bands_along_the_short_side(large, inputs, outputs):
    model, batches = mlp(inputs, outputs, 3), regression(2, 256, inputs, 3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "ROWS_PER_WIDTH", 1)
        optimizer = KFAC(model, lr=0.1, momentum=0, factor_every=1)
        train(model, optimizer, batches[:1], F.mse_loss)
        grad, step = last_step(model, optimizer, batches[1])
    state = optimizer.state[model[0].weight]
    factors = (state[f"{side}_factor"][0, 0] for side in ("output", "input"))
    left, right = (root(factor, 0.25, 0.03, rows=256) for factor in factors)
    white = left @ grad @ right
    middle = by_bands(white, 16) if outputs < inputs else by_bands(white.T, 16).T
    torch.testing.assert_close(step, 0.07 * step.numel() ** 0.5 * unit(left @ middle @ right))


def test_a_layer_that_earns_nothing_is_never_measured_nor_sent_a_pass(large):
    model, passes = mlp(30, 24, 3), []
    model[1].register_full_backward_hook(lambda *_: passes.append(1))
    optimizer = KFAC(model, loss="mse")
    train(model, optimizer, regression(9, 16, 30, 3), F.mse_loss)
    assert len(passes) == 9
    assert [optimizer.state[model[i].weight]["collections"] for i in (0, 2)] == [0, 4]


def test_a_large_model_collects_as_soon_as_its_rows_are_known(kind, large):
    model, counts = mlp(6, 5, 3), []
    optimizer = kind(model, loss="mse")
    for batch in regression(9, 64, 6, 3):
        train(model, optimizer, [batch], F.mse_loss)
        counts.append(optimizer.state[model[0].weight]["collections"])
    assert [counts.index(count) for count in range(counts[-1] + 1)] == [0, 1, 2, 4, 8]


@pytest.mark.parametrize("stop", range(1, 8))
def test_the_choice_follows_the_batch_and_survives_a_resume(kind, large, stop):
    sizes = [8, 8, 512, 512, 2, 2, 2, 2, 2]
    model, batches = mlp(16, 12, 3), [regression(1, size, 16, 3)[0] for size in sizes]
    optimizer, earned = kind(model, loss="mse", factor_every=1), []
    for index, batch in enumerate(batches):
        if index == stop:
            twin, saved = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
        train(model, optimizer, [batch], F.mse_loss)
        earned.append("too few" not in str(optimizer.summary()))
    assert earned == [False, False, True, True, True, True, False, False, False]
    resumed = kind(twin, loss="mse", factor_every=1)
    resumed.load_state_dict(saved)
    train(twin, resumed, batches[stop:], F.mse_loss)
    assert torch.equal(flat(twin), flat(model))
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_micro_batches_count_together(large):
    model = mlp(16, 12, 3)
    optimizer = KFAC(model)
    for x, y in regression(8, 16, 16, 3):
        F.mse_loss(model(x), y).backward()
    optimizer.step()
    assert "about 128 rows: orthogonalised 8" in str(optimizer.summary())


@pytest.mark.parametrize("build", [lambda: mlp(30, 24, 3), lambda: Adapted(30, 3)])
def test_max_factor_dim_overrides_every_choice(large, build):
    model = build()
    optimizer = KFAC(model, loss="mse", max_factor_dim=16)
    train(model, optimizer, regression(1, 4, 30, 3), F.mse_loss)
    blocks = [state for state in optimizer.state.values() if "layout" in state]
    assert all(state["collections"] == 1 for state in blocks)
    assert optimizer.summary().shares["whitened"] == 1


def test_adapters_take_muons_step_with_no_hooks_and_half_of_adamws_state(kind):
    model = Adapted(30, 20)
    optimizer, before = kind(model, lr=0.1, loss="mse"), copy.deepcopy(model)
    train(model, optimizer, regression(1, 16, 30, 20), F.mse_loss)
    assert hook_count(model) == 0
    for old, new in (before.down, model.down), (before.up, model.up):
        expected = 0.03 * new.weight.numel() ** 0.5 * unit(by_svd(new.weight.grad))
        torch.testing.assert_close(old.weight - new.weight, expected)
        held = [x for x in optimizer.state[new.weight].values() if torch.is_tensor(x)]
        assert sum(x.numel() for x in held) == new.weight.numel() + 3
    assert str(optimizer.summary()).count("half of a low-rank adapter") == 2


def resumed_run(kind, build, change, loop=None):
    """Both ends of a run that is changed at step 3: unbroken, and resumed at step 5."""
    ends, model, batches = [], build(), regression(10, 16, 32, 3)
    for resumes in False, True:
        net = copy.deepcopy(model)
        optimizer = kind(net.parameters(), loss="mse", model=None if loop else net)
        for step, (x, y) in enumerate(batches):
            if step == 3:
                change(net)
            if step == 5 and resumes:
                saved = optimizer.state_dict()
                optimizer.close()
                optimizer = kind(net.parameters(), loss="mse", model=None if loop else net)
                optimizer.load_state_dict(saved)
            train(partial(loop, net) if loop else net, optimizer, [(x, y)], F.mse_loss)
        optimizer.close()
        ends.append(flat(net))
    return ends


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (lambda: mlp(32, 32, 8, 32, 3), lambda net: net[0].requires_grad_(False)),
        (lambda: nn.Sequential(Adapted(32, 20), nn.Linear(20, 3)), nn.Module.requires_grad_),
    ],
    ids=["frozen", "thawed"],
)
def test_a_layer_keeps_its_role_when_a_neighbour_changes(kind, build, change, monkeypatch):
    monkeypatch.setattr(orthogonal, "SMALL_MODEL", 600)
    assert torch.equal(*resumed_run(kind, build, change))


def test_an_embedding_that_is_found_before_the_norm_keeps_its_curvature():
    def build():
        return nn.ModuleList([nn.Embedding(2, 4), nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3))])

    def loop(net, x):
        return net[1](net[0]((x[:, 0] > 0).long()))

    def empirical(params, loss, model):
        return KFAC(params)

    assert torch.equal(*resumed_run(empirical, build, lambda net: None, loop))


def test_a_skipped_layer_makes_no_adapter_of_a_bottleneck():
    assert "adapter" not in str(KFAC(mlp(32, 32, 8, 32), skip=["0"]).summary())


def test_a_convolution_is_shrunk_by_the_patches_that_were_taken():
    model = nn.Conv2d(2, 2, 3)
    optimizer = KFAC(model, max_patches=16)
    train(model, optimizer, [(torch.randn(4, 2, 9, 9), None)], lambda z, _: z.square().sum())
    assert optimizer.state[model.weight]["variance"].item() == 1 / 16


def test_private_training_refuses_an_optimizer_that_has_stepped_without_curvature():
    model = Adapted(30, 20)
    train(model, optimizer := KFAC(model), regression(1, 4, 30, 20), F.mse_loss)
    with pytest.raises(ValueError, match="no noise protects"):
        check_state(optimizer.state)


@pytest.mark.parametrize("with_norm", [False, True])
def test_a_table_of_rare_rows_steps_by_its_rows_running_squares(kind, with_norm):
    model = nn.Sequential(nn.Embedding(400, 4), *[nn.LayerNorm(4)] * with_norm)
    optimizer, table = kind(model, lr=0.1, weight_decay=0.5, loss="mse"), model[0].weight
    squares, is_capped = torch.zeros(400), False
    for count in range(1, 106):
        before = table.detach().clone()
        ids = torch.randint(400 if count == 105 else 3, (4,))
        train(model, optimizer, [(ids, torch.randn(4, 4))], F.mse_loss)
        new = table.grad.square().mean(1)
        squares += (new - squares) / min(count, 100)
        free = (squares * squares.mean()) ** -0.25
        scales = torch.minimum(free, 10 / new.sqrt()).nan_to_num(posinf=0)
        is_capped |= bool((scales < free)[ids].any())
        expected = 0.95 * before - 0.1 * scales.unsqueeze(1) * table.grad
        torch.testing.assert_close(table, expected)
    assert is_capped
    assert "row-wise" in str(optimizer.summary())


@pytest.mark.parametrize("rows", [8, 64, 4096])
def test_shrinking_brings_a_factor_nearer_to_the_truth(rows):
    """By Stein's loss, which is what a whitening that misses a direction suffers from."""
    truth = torch.logspace(0, -1, 32)
    x = torch.randn(rows, 32) * truth.sqrt()
    values, basis = torch.linalg.eigh(x.T @ x / rows)
    found = values.lerp(
        values.mean(), shrinkage((x.T @ x / rows)[None, None], 32, torch.tensor([1 / rows]))
    )

    def loss(values):
        ratios = torch.linalg.eigvals(basis / (values + 1e-3) @ basis.T * truth).real
        return (ratios - ratios.log() - 1).sum()

    assert loss(found) < (0.5 if rows < 100 else 1.5) * loss(values)


@pytest.mark.parametrize("first", ["CPU", "ACCELERATOR"])
def test_only_a_cpu_is_thrifty_and_a_resume_elsewhere_keeps_the_choice(first, large, monkeypatch):
    kinds = {"CPU": devices.CPU, "ACCELERATOR": devices.ACCELERATOR}
    model, saved = mlp(30, 24, 3), None
    for name in sorted(kinds, key=lambda name: name != first):
        monkeypatch.setattr(devices, "CPU", kinds[name])
        optimizer = KFAC(model)
        if saved is not None:
            optimizer.load_state_dict(saved)
        train(model, optimizer, regression(3, 64, 30, 3), F.mse_loss)
        assert ("8 rows at a time" in str(optimizer.summary())) == (first == "CPU")
        assert bool(optimizer.state[model[0].weight]["collections"]) == (first != "CPU")
        saved = optimizer.state_dict()
        optimizer.close()
