"""The orthogonal update against float64 SVDs, dense roots and torch's Muon."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.preconditioners import step_size
from kfacopt.preconditioners.polar import polar
from tests import oracles
from tests.helpers import Tagger, factors, flat, mlp, tagger_batches, train
from tests.preconditioners.references import by_svd, root, unit

EXACT = {"loss": "cross_entropy", "curvature": "exact"}
ROWS = 80


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(12))
def test_polar_is_within_four_percent_of_the_svds(seed, dtype):
    draw = random.Random(seed)
    u, s, vh = torch.linalg.svd(
        torch.randn(draw.randint(1, 40), draw.randint(1, 40)), full_matrices=False
    )
    rank = draw.choice([len(s), draw.randint(1, len(s))])
    u, s, vh = u[:, :rank], torch.logspace(0, -1.2, rank), vh[:rank]
    x = u * s @ vh * 10.0 ** draw.randint(-15, 15)
    found = polar(x.to(dtype).unsqueeze(0))[0].double()
    in_its_basis = u.T @ found @ vh.T
    values = in_its_basis.diag()
    assert values.max() / values.min() < 1.04 / 0.96
    assert (found - u * values @ vh).norm() < 1e-3 * found.norm()


@pytest.mark.parametrize("scale", [0, 1e-30, 1e25])
def test_polar_stays_finite_beyond_float32s_range(scale):
    assert polar(scale * torch.randn(2, 3, 5, dtype=torch.float32)).isfinite().all()


def first_step(kind, widths, **options):
    """The first layer's gradient and step as matrices, and its dense factors or its GGN."""
    model, x, y = mlp(*widths), torch.randn(ROWS, widths[0]), torch.randint(widths[-1], (ROWS,))
    x = x * torch.logspace(0, -1, widths[0])
    before, loss_of = copy.deepcopy(model), partial(F.cross_entropy, target=y)
    train(model, kind(model, lr=0.1, **EXACT, **options), [(x, y)], F.cross_entropy)
    loss_of(before(x)).backward()
    old, new = (oracles.as_matrix(net[0], torch.clone) for net in (before, model))
    grad = oracles.as_matrix(before[0], lambda p: p.grad)
    if kind is DiagGGN:
        curvature = oracles.ggn_block(before(x), loss_of, before[0])
    else:
        curvature = oracles.kronecker_factors(before, x, loss_of, before[0])
    return grad.view(widths[1], -1), (old - new).view(widths[1], -1), curvature


def assert_is_the_step(step, direction):
    size = 0.1 * 0.7 * step.numel() ** 0.5
    torch.testing.assert_close(step, size * unit(direction))


@pytest.mark.parametrize("width", [100, 3, 1])
@pytest.mark.parametrize("widths", [(6, 4, 5), (3, 8, 9), (4, 5, 6)], ids=str)
def test_kfac_whitens_orthogonalises_and_whitens(widths, width):
    grad, step, sides = first_step(KFAC, widths, damping=0.2, max_factor_dim=width)
    left, right = (root(side, 0.25, 0.2, ROWS, width) for side in sides)
    assert_is_the_step(step, left @ by_svd(left @ grad @ right) @ right)


@pytest.mark.parametrize("widths", [(6, 4, 5), (3, 8, 9)], ids=str)
def test_ekfac_whitens_by_its_scales(widths):
    """At the first step they are the eigenvalues' products."""
    grad, step, sides = first_step(EKFAC, widths, damping=0.2)
    whitening = root(torch.kron(*sides), 0.25, 0.2)
    whitened = (whitening @ grad.flatten()).view_as(grad)
    assert_is_the_step(step, (whitening @ by_svd(whitened).flatten()).view_as(grad))


def test_diag_ggn_whitens_by_its_diagonal():
    grad, step, ggn = first_step(DiagGGN, (6, 4, 5), damping=0.2)
    damped = (ggn.diag() / ggn.diag().mean()).view_as(grad) + 0.2
    scales = (damped + 0.01 * grad**2 / grad.square().mean()) ** -0.25
    assert_is_the_step(step, scales * by_svd(scales * grad))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
@pytest.mark.parametrize("shape", [(4, 24), (24, 4)], ids=str)
def test_without_factors_it_is_muons_direction(kind, shape, monkeypatch):
    """So much damping leaves no trace of the curvature. Muon's many rounds give the exact polar."""
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    monkeypatch.setattr(step_size, "LONGER", 0)
    model = nn.Sequential(nn.Linear(*shape, bias=False), nn.Linear(shape[1], 8))
    weight, twin = model[0].weight, nn.Parameter(model[0].weight.detach().clone())
    ours = kind(model, lr=0.01, momentum=0.9, damping=1e12, loss="mse")
    exact = {"ns_coefficients": (1.5, -0.5, 0), "ns_steps": 40}
    muon = torch.optim.Muon([twin], lr=0.01, weight_decay=0, momentum=0.81, **exact)
    for _ in range(5):
        before = weight.detach().clone(), twin.detach().clone()
        train(model, ours, [(torch.randn(9, shape[0]), torch.randn(9, 8))], F.mse_loss)
        twin.grad = weight.grad
        muon.step()
        assert (unit(before[0] - weight) - unit(before[1] - twin)).norm() < 0.037


def test_a_head_and_a_table_are_not_orthogonalised_and_a_norm_takes_adamw_steps():
    model = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 9))
    before = copy.deepcopy(model)
    batch = [(torch.arange(40) % 9, torch.randint(9, (40,)))]
    groups = [
        {"params": [model[0].weight], "role": "embedding"},
        {"params": model[1:].parameters()},
    ]
    train(model, optimizer := KFAC(groups, 0.01, **EXACT), batch, F.cross_entropy)
    ours = [flat(before[i]) - flat(model[i]) for i in range(3)]
    F.cross_entropy(before(batch[0][0]), batch[0][1]).backward()
    left, right = (root(x[0], 0.75, 0.03, 40) for x in factors(optimizer.state[model[2].weight]))
    whitened = left @ oracles.as_matrix(before[2], lambda p: p.grad).view(9, 5) @ right
    torch.testing.assert_close(unit(ours[2][:36]), unit(whitened[:, :4]).flatten())
    bb = optimizer.state[model[0].weight]["output_factor"][0, 0]
    whitened = before[0].weight.grad @ root(bb, 0.5, 0.03, 40)
    # Each token's step is capped on its own.
    torch.testing.assert_close(F.normalize(ours[0].view(9, 4)), F.normalize(whitened))
    torch.testing.assert_close(ours[1].abs(), torch.full((8,), 0.01))
    assert (
        "Of 89 trainable parameters: 91.0% whitened, 0.0% only orthogonalised, "
        in str(optimizer.summary()).splitlines()[-1]
    )


@pytest.mark.parametrize("earlier", [[0.03] * 8, [0.5] * 7 + [0.03]])
def test_a_new_damping_takes_effect_between_decompositions(kind, earlier):
    model, batches = Tagger(), tagger_batches(9)
    twin = copy.deepcopy(model)
    for net, dampings in (model, earlier), (twin, [0.5] * 8):
        optimizer = kind(net, lr=0, factor_every=20, eigen_every=20, **EXACT)
        for batch, damping in zip(batches, dampings, strict=False):
            optimizer.param_groups[0]["damping"] = damping
            train(net, optimizer, [batch])
        optimizer.param_groups[0].update(lr=0.1, damping=0.5)
        train(net, optimizer, batches[8:])
    torch.testing.assert_close(flat(model), flat(twin))


@pytest.mark.parametrize(("damping", "samples"), [(None, 1), (1e-3, 1), (1e-6, 16), (1e-12, 1)])
def test_a_step_in_float32_is_not_rounding_error(damping, samples):
    """The exact step lies in the span of the inputs, however few they are."""
    model, batch = mlp(512, 512, 4).float(), torch.randn(samples, 516).float().split(512, dim=1)
    before = model[0].weight.detach().clone()
    train(model, KFAC(model, damping=damping), [batch], F.mse_loss)
    step = (before - model[0].weight).double()
    rows = torch.linalg.qr(batch[0].double().T).Q
    assert (step @ rows).norm() > 0.95 * step.norm()


def test_layers_that_are_found_one_by_one_have_one_head():
    model, batches = mlp(3, 4, 4, 3), torch.randn(4, 2, 8, 3)
    twin = copy.deepcopy(model)
    train(model, KFAC(model), batches, F.mse_loss)
    train(twin.forward, optimizer := KFAC(twin.parameters()), batches, F.mse_loss)
    assert str(optimizer.summary()).count(" head ") == 1
    torch.testing.assert_close(flat(twin), flat(model))


@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ((128, 512), "4×128 ⊗ 129"),
        ((512, 64), "64 ⊗ 4×129"),
        ((768, 3072), "8×384 ⊗ 2×392"),
        ((2048, 9000), "diag 9000 ⊗ 2×1032"),
    ],
    ids=str,
)
def test_blocks_are_half_as_wide_as_the_short_side(shape, factors):
    assert f" {factors} " in str(KFAC(nn.Linear(*shape, device="meta")).summary())
