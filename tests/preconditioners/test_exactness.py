"""Natural steps against dense solves, and the settings in which K-FAC is no approximation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.layers.roles import Role
from kfacopt.preconditioners import step_size
from kfacopt.preconditioners.policy import STEP_RMS
from tests import oracles
from tests.helpers import factors, mlp, natural_step, train
from tests.preconditioners import references
from tests.zoo import Net

EXACT = {"loss": "cross_entropy", "curvature": "exact"}


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Linear(3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 3)
    )


def problem(samples=12):
    y = torch.randint(3, (samples,))
    return torch.randn(samples, 2, 4, 4), lambda z: F.cross_entropy(z, y)


def dense_curvature(kind, model, x, loss_of, layer, block_width=1000):
    exact = oracles.ggn_block(model(x), loss_of, layer)
    if kind is DiagGGN:
        return exact.diag().diag()
    blocks = []
    for factor in oracles.kronecker_factors(model, x, loss_of, layer):
        count = -(-len(factor) // block_width)
        parts = torch.arange(len(factor)).split(-(-len(factor) // count))
        blocks.append([factor[part][:, part] for part in parts])
    if kind is KFAC:
        return torch.kron(*(torch.block_diag(*side) for side in blocks))
    basis = torch.kron(
        *(torch.block_diag(*(torch.linalg.eigh(b)[1] for b in side)) for side in blocks)
    )
    return basis @ (basis.T @ exact @ basis).diag().diag() @ basis.T


def dense_step(kind, model, x, loss_of, layer, damping, **options):
    curvature = dense_curvature(kind, model, x, loss_of, layer, **options)
    grad = oracles.as_matrix(layer, lambda p: torch.autograd.grad(loss_of(model(x)), p)[0])
    return torch.linalg.solve(curvature + damping * torch.eye(len(grad)), grad)


@pytest.mark.parametrize("width", [1000, 4, 1])
def test_natural_step_is_a_dense_damped_solve(kind, width):
    model, (x, loss_of) = convnet(), problem()
    _, steps = natural_step(kind, model, x, loss_of, damping=0.01, max_factor_dim=width, **EXACT)
    for layer in model[0], model[2], model[5]:
        expected = dense_step(kind, model, x, loss_of, layer, 0.01, block_width=width)
        torch.testing.assert_close(oracles.as_matrix(layer, steps.get), expected)


def test_later_steps_follow_a_new_basis_with_each_groups_damping(kind):
    model = convnet()
    groups = [{"params": model[0].parameters(), "damping": 0.3}, {"params": model[2:].parameters()}]
    options = {"momentum": 0, "damping": 0.05, "factor_decay": 0, "update": "natural"}
    optimizer = kind(groups, lr=0.5, model=model, **options, **EXACT)
    for _ in range(3):
        before, (x, loss_of) = copy.deepcopy(model), problem()
        train(model, optimizer, [(x, None)], lambda z, _, loss_of=loss_of: loss_of(z))
        for index, damping in (0, 0.3), (5, 0.05):
            old, new = (oracles.as_matrix(net[index], torch.clone) for net in (before, model))
            expected = dense_step(kind, before, x, loss_of, before[index], damping)
            torch.testing.assert_close(old - new, 0.5 * expected)


def test_ekfac_measures_between_decompositions():
    model, (x, loss_of), (later, later_loss) = convnet(), problem(30), problem(30)
    options = {"factor_every": 1, "eigen_every": 9, "factor_decay": 0, "update": "natural"}
    optimizer = EKFAC(model, lr=0, **options, **EXACT)
    train(model, optimizer, [(x, loss_of), (later, later_loss)], lambda z, of: of(z))
    old = oracles.kronecker_factors(model, x, loss_of, model[0])
    basis = torch.kron(*(torch.linalg.eigh(factor)[1].contiguous() for factor in old))
    expected = (basis.T @ oracles.ggn_block(model(later), later_loss, model[0]) @ basis).diag()
    torch.testing.assert_close(optimizer.state[model[0].weight]["scales"].flatten(), expected)


@pytest.mark.parametrize("update", ["natural", "normalized", "orthogonal"])
def test_ekfac_is_blind_to_the_order_of_its_basis(update, monkeypatch):
    model, batches = convnet(), [problem() for _ in range(7)]
    twin, eigh = copy.deepcopy(model), torch.linalg.eigh

    def shuffled(matrices):
        values, basis = eigh(matrices)
        order = torch.randperm(values.shape[-1])
        return values[..., order], -basis[..., order]

    for net in model, twin:
        optimizer = EKFAC(net, lr=0.01, update=update, factor_every=1, eigen_every=2, **EXACT)
        train(net, optimizer, batches, lambda z, of: of(z))
        monkeypatch.setattr(torch.linalg, "eigh", shuffled)
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.parametrize("seed", range(5))
def test_ekfac_is_never_further_from_the_ggn_than_kfac(seed):
    torch.manual_seed(seed)
    model, (x, loss_of) = convnet(), problem(2 + 3 * seed)
    states, _ = natural_step(EKFAC, model, x, loss_of, **EXACT)
    for layer in model[0], model[2], model[5]:
        state, exact = states[layer.weight], oracles.ggn_block(model(x), loss_of, layer)
        basis = torch.kron(state["output_basis"][0, 0], state["input_basis"][0, 0])
        corrected = basis @ state["scales"].flatten().diag() @ basis.T
        plain = torch.kron(*(factor[0] for factor in factors(state)))
        assert (corrected - exact).norm() < (plain - exact).norm()


def assert_kfac_is_exact(model, x, loss_of, **options):
    states, _ = natural_step(KFAC, model, x, loss_of, **options | {"curvature": "exact"})
    for layer in (module for module in model.modules() if hasattr(module, "weight")):
        product = torch.kron(*(factor[0] for factor in factors(states[layer.weight])))
        torch.testing.assert_close(product, oracles.ggn_block(model(x), loss_of, layer))


def test_exact_for_one_sample():
    y = torch.tensor([1])
    assert_kfac_is_exact(
        mlp(3, 4, 4, 3), torch.randn(1, 3), lambda z: F.cross_entropy(z, y), **EXACT
    )


def squared(z):
    return F.mse_loss(z, torch.ones_like(z))


@pytest.mark.parametrize("shape", [(6, 3), (4, 5, 3)], ids=["plain", "shared"])
def test_expand_is_exact_for_deep_linear_regression(shape):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(2, 3))
    assert_kfac_is_exact(model, torch.randn(shape), squared, loss="mse")


@pytest.mark.parametrize("conv", [False, True])
def test_reduce_is_exact_for_pooled_deep_linear_regression(conv):
    if conv:
        model = Net(lambda m, x: m.g(m.f(x).mean(2)), f=nn.Conv1d(5, 4, 2), g=nn.Linear(4, 2))
    else:
        model = Net(lambda m, x: m.g(m.f(x)).mean(1), f=nn.Linear(3, 4), g=nn.Linear(4, 2))
    x = torch.randn(6, 5, 3)
    assert_kfac_is_exact(model, x, squared, loss="mse", sharing="reduce")
    with pytest.raises(AssertionError):
        assert_kfac_is_exact(model, x, squared, loss="mse", sharing="expand")


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_one_step_solves_least_squares(kind):
    model, x, y = nn.Linear(4, 3), torch.randn(30, 4) * torch.logspace(-1, 1, 4), torch.randn(30, 3)
    options = {"loss": "mse", "curvature": "exact", "update": "natural", "damping": 1e-12}
    train(model, kind(model, lr=1, **options), [(x, y)], F.mse_loss)
    solution = torch.linalg.lstsq(F.pad(x, (0, 1), value=1), y).solution
    torch.testing.assert_close(oracles.as_matrix(model, torch.clone), solution.T.flatten())


@pytest.mark.parametrize("update", ["natural", "normalized", "orthogonal"])
def test_a_grouped_convolution_is_separate_convolutions(kind, update, monkeypatch):
    monkeypatch.setattr(step_size, "LONGER", 0)  # the groups lengthen their steps together
    grouped, parts = (
        nn.Conv2d(8, 12, 2, groups=4),
        nn.ModuleList(nn.Conv2d(2, 3, 2) for _ in range(4)),
    )
    for index, part in enumerate(parts):
        part.load_state_dict({k: v.chunk(4)[index] for k, v in grouped.state_dict().items()})
    separate = Net(
        lambda m, x: torch.cat([f(c) for f, c in zip(m.f, x.chunk(4, 1), strict=True)], 1), f=parts
    )
    scales = torch.logspace(-1, 1, 8).view(8, 1, 1)
    batches = [(torch.randn(6, 8, 3, 3) * scales, torch.randn(6, 12, 2, 2)) for _ in range(4)]
    head = nn.Conv2d(12, 12, 1).requires_grad_(False)  # so that the others are hidden layers
    for model in (nn.Sequential(part, head) for part in (grouped, separate)):
        train(model, kind(model, lr=0.01, loss="mse", update=update), batches, F.mse_loss)
    torch.testing.assert_close(grouped.weight, torch.cat([part.weight for part in parts]))


def test_normalized_step_follows_its_recipe():
    model, x, y = mlp(3, 4, 3), torch.randn(9, 3), torch.randint(3, (9,))
    before = copy.deepcopy(model)
    train(
        model,
        KFAC(model, lr=0.1, update="normalized", damping=0.2, **EXACT),
        [(x, y)],
        F.cross_entropy,
    )
    F.cross_entropy(before(x), y).backward()
    sides = oracles.kronecker_factors(before, x, lambda z: F.cross_entropy(z, y), before[0])
    roots = [references.root(side, 0.75, 0.2, rows=9) for side in sides]
    expected = torch.kron(*roots) @ oracles.as_matrix(before[0], lambda p: p.grad)
    old, new = (oracles.as_matrix(net[0], torch.clone) for net in (before, model))
    rms = expected.square().mean().sqrt()
    torch.testing.assert_close(old - new, 0.1 * STEP_RMS[Role.HIDDEN] * expected / rms)


def test_kl_clip_and_momentum(kind):
    model, (x, loss_of) = convnet(), problem()
    _, free = natural_step(kind, model, x, loss_of, lr=0.5, **EXACT)
    _, loose = natural_step(kind, model, x, loss_of, lr=0.5, kl_clip=1e6, **EXACT)
    _, clipped = natural_step(kind, model, x, loss_of, lr=0.5, kl_clip=1e-3, **EXACT)
    loss_of(model(x)).backward()
    size = sum(0.5 * (step * p.grad).sum() for p, step in free.items())
    for parameter, step in free.items():
        torch.testing.assert_close(loose[parameter], step)
        torch.testing.assert_close(clipped[parameter], step * (1e-3 / size).sqrt())

    optimizer, start = (
        kind(model, lr=0, momentum=0.5, update="natural", **EXACT),
        model[0].weight.clone(),
    )
    train(model, optimizer, [(x, None)], lambda z, _: loss_of(z))
    optimizer.param_groups[0]["lr"] = 0.5
    train(model, optimizer, [(x, None)], lambda z, _: loss_of(z))
    torch.testing.assert_close(start - model[0].weight, 1.5 * free[model[0].weight])
