"""Every layer's A and B, seen through the factors and the diagonal, against autograd."""

import random

import pytest
import torch
from torch import nn

from kfacopt import KFAC, DiagGGN
from kfacopt.layers import call
from tests import oracles
from tests.helpers import factors, natural_step

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def frozen(module, name):
    getattr(module, name).requires_grad_(False)
    return module


# A module, its input's shape, its groups, and the output's axis (or last axes) of features.
CASES = {
    "linear": (lambda: nn.Linear(4, 3), (5, 4), 1, -1),
    "linear 1-D": (lambda: nn.Linear(4, 3), (4,), 1, -1),
    "linear 4-D": (lambda: nn.Linear(4, 3, bias=False), (2, 3, 2, 4), 1, -1),
    "frozen weight": (lambda: frozen(nn.Linear(4, 3), "weight"), (2, 3, 4), 1, -1),
    "frozen bias": (lambda: frozen(nn.Linear(4, 3), "bias"), (2, 3, 4), 1, -1),
    "conv1d": (lambda: nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), (3, 2, 9), 1, 1),
    "conv2d": (lambda: nn.Conv2d(4, 6, (2, 3), (2, 1), (0, 1), groups=2), (2, 4, 5, 4), 2, 1),
    "conv3d": (
        lambda: nn.Conv3d(2, 2, 2, dilation=(1, 2, 1), padding="valid"),
        (2, 2, 3, 4, 3),
        1,
        1,
    ),
    "depthwise": (lambda: nn.Conv2d(3, 3, 2, groups=3, bias=False), (2, 3, 3, 3), 3, 1),
    "unbatched conv": (lambda: nn.Conv2d(2, 3, 2), (2, 4, 4), 1, 0),
    "frozen conv weight": (lambda: frozen(nn.Conv1d(2, 4, 2, groups=2), "weight"), (2, 2, 4), 2, 1),
    **{
        f"{mode} {padding}": (
            lambda mode=mode, padding=padding: nn.Conv2d(
                2, 2, (2, 3), dilation=(1, 2), padding=padding, padding_mode=mode
            ),
            (2, 2, 3, 4),
            1,
            1,
        )
        for mode in ("zeros", "reflect", "replicate", "circular")
        for padding in ("same", (1, 2))
    },
    "layer norm": (lambda: nn.LayerNorm(4), (3, 2, 4), 4, -1),
    "layer norm 2-D": (lambda: nn.LayerNorm((2, 3), eps=0.1), (3, 2, 2, 3), 6, -2),
    "layer norm, no bias": (lambda: nn.LayerNorm(4, bias=False), (3, 4), 4, -1),
    "frozen norm weight": (lambda: frozen(nn.LayerNorm(4), "weight"), (3, 4), 4, -1),
    "rms norm": (lambda: nn.RMSNorm(4), (3, 2, 4), 4, -1),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 3), 4, 1),
    "batch norm 1d": (lambda: nn.BatchNorm1d(3), (6, 3), 3, 1),
    "batch norm 2d": (lambda: nn.BatchNorm2d(3), (3, 3, 2, 2), 3, 1),
    "batch norm 3d, eval": (lambda: nn.BatchNorm3d(2).eval(), (3, 2, 2, 1, 2), 2, 1),
    "untracked batch norm": (
        lambda: nn.BatchNorm1d(2, track_running_stats=False).eval(),
        (4, 2, 3),
        2,
        1,
    ),
}


def randomized(module):
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return module


def empirical_state(kind, module, x, b, **options):
    """The state after the gradient `b` reached the module's output, on the scale of a sum."""
    options |= {"curvature": "empirical", "loss": nn.L1Loss(reduction="sum")}
    states, _ = natural_step(kind, module, x, lambda y: (y * b).sum(), **options)
    return states


def trainable(module):
    return [p for p in module.parameters() if p.requires_grad]


@pytest.mark.parametrize("chunk", [1, call.CHUNK_ELEMENTS], ids=["chunked", "whole"])
@pytest.mark.parametrize("case", CASES)
def test_factors_match_autograd(case, chunk, monkeypatch):
    monkeypatch.setattr(call, "CHUNK_ELEMENTS", chunk)
    build, shape, groups, axis = CASES[case]
    module, x = randomized(build()), torch.randn(shape)
    y = module(x)
    b = torch.randn_like(y)

    def by_feature(tensor):
        tensor = tensor.flatten(axis) if axis < 0 else tensor.movedim(axis, -1)
        return tensor.reshape(-1, groups, tensor.shape[-1] // groups)

    # An output is linear in its own row of [weight | bias], and A is that derivative.
    index = by_feature(torch.arange(y.numel()).view(y.shape))
    features = index[0].numel()
    per_row = [oracles.jacobian(y, [p]).view(y.numel(), features, -1) for p in trainable(module)]
    first_rows = torch.arange(groups) * features // groups
    a = torch.cat(per_row, dim=2)[index[:, :, 0], first_rows]

    bb, aa = factors(empirical_state(KFAC, module, x, b)[trainable(module)[0]])
    torch.testing.assert_close(aa, torch.einsum("rgi,rgj->gij", a, a) / len(a))
    torch.testing.assert_close(bb, torch.einsum("rgi,rgj->gij", by_feature(b), by_feature(b)))


def assert_diagonal_step(module, x):
    """DiagGGN's step shows every sample's `BᵀA`, and that the matrix unpacks the right way."""
    y = module(x)
    b = torch.randn_like(y)
    options = {"curvature": "empirical", "loss": nn.L1Loss(reduction="sum"), "damping": 0.5}
    _, steps = natural_step(DiagGGN, module, x, lambda y: (y * b).sum(), **options)
    for parameter in trainable(module):
        per_sample = oracles.jacobian((y * b).flatten(1).sum(1), [parameter])
        expected = per_sample.sum(0) / (per_sample.square().sum(0) + 0.5)
        torch.testing.assert_close(steps[parameter].flatten(), expected)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("linear 1-D", "unbatched conv")]
)
def test_per_sample_gradients_match_autograd(case):
    build, shape, *_ = CASES[case]
    assert_diagonal_step(randomized(build()), torch.randn(shape))


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    draw = random.Random(seed).randint
    axes, groups = draw(1, 3), draw(1, 2)
    kernel, stride, dilation = ([draw(1, 3) for _ in range(axes)] for _ in range(3))
    options = {"stride": stride, "dilation": dilation, "groups": groups, "bias": bool(draw(0, 1))}
    options["padding"] = [draw(0, 1) for _ in range(axes)]
    name = f"Conv{axes}d"
    if seed % 2:
        name = f"ConvTranspose{axes}d"
        options["output_padding"] = [
            draw(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True)
        ]
    module = getattr(nn, name)(groups * draw(1, 2), groups * draw(1, 2), kernel, **options)
    assert_diagonal_step(module, torch.randn(3, module.in_channels, *[draw(7, 8)] * axes))


@pytest.mark.parametrize("shape", [(6,), (3, 8), (2, 3, 4)])
@pytest.mark.parametrize("padding_idx", [None, 1])
def test_embedding(shape, padding_idx):
    module = nn.Embedding(5, 3, padding_idx=padding_idx)
    ids, b = torch.randint(5, shape), torch.randn(*shape, 3)
    state = empirical_state(KFAC, module, ids, b)[module.weight]
    a = torch.stack([oracles.jacobian(module(i), [module.weight])[0, ::3] for i in ids.flatten()])
    bb, aa = factors(state)
    assert state["input_factor"].numel() == 5
    torch.testing.assert_close(aa[0], a.T @ a / len(a))
    torch.testing.assert_close(bb[0], b.view(-1, 3).T @ b.view(-1, 3))
    assert_diagonal_step(module, ids.int())


@pytest.mark.float32
def test_subsampled_patches_are_unbiased():
    module = nn.Conv2d(2, 2, 3, padding=1)
    x = torch.randn(4, 2, 5, 5) * torch.linspace(0, 3, 5)
    b = torch.randn(4, 2, 5, 5) * torch.linspace(0, 3, 5).unsqueeze(1)
    exact = factors(empirical_state(KFAC, module, x, b)[module.weight])
    draws = []
    for seed in range(200):
        torch.manual_seed(seed)
        draws.append(factors(empirical_state(KFAC, module, x, b, max_patches=28)[module.weight]))
    for truth, estimates in zip(exact, zip(*draws, strict=True), strict=True):
        errors = torch.stack(estimates) - truth
        typical = errors.flatten(1).norm(dim=1).mean()
        assert 0 < errors.mean(0).norm() < 2.5 * typical / len(errors) ** 0.5
