"""The clipped sum against a loop, and how far one example can move it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from kfacopt.privacy import causal_lm_loss
from tests import oracles, zoo
from tests.helpers import mlp
from tests.privacy.mechanism import clipped, gradient_rows, private, step_on


def whitened_by(x):
    return {"whiten": [x], "loss": "mse", "whiten_every": 100}


@pytest.mark.parametrize("case", zoo.EXACT)
def test_the_sum_equals_a_loop_however_the_batch_is_split(case):
    model, x = zoo.EXACT[case]()
    rows = gradient_rows(model, x).values()
    bound = torch.cat(list(rows), dim=1).norm(dim=1).quantile(0.5).item()
    optimizer = private(model, max_norm=bound, expected_batch_size=5)
    assert_close(step_on(optimizer, model, x), clipped(rows, bound) / 5)
    assert_close(step_on(optimizer, model, x[:1], x[1:]), clipped(rows, bound) / 5)


@pytest.mark.parametrize("whitens", [False, True])
@pytest.mark.parametrize("case", zoo.EXACT)
def test_one_example_moves_the_sum_by_the_bound_and_no_more(case, whitens):
    model, x = zoo.EXACT[case]()
    options = whitened_by(zoo.EXACT[case]()[1]) if whitens else {}
    optimizer = private(model, max_norm=1e-3, **options)
    if x.is_floating_point():
        x = x * 10 ** torch.randn(len(x), *[1] * (x.dim() - 1)).clamp(-1, 0.5)
    whole = step_on(optimizer, model, x)
    others = [x[torch.arange(len(x)) != left_out] for left_out in range(len(x))]
    moves = [(whole - step_on(optimizer, model, rest)).norm().item() for rest in others]
    assert 1e-3 * (1 - 1e-6) <= max(moves) <= 1e-3 * (1 + 1e-9)


@pytest.mark.float32
def test_a_fused_recurrent_layer():
    model, x = zoo.EXACT["lstm"]()
    expected = clipped(gradient_rows(model, x).values(), 0.1)
    assert_close(step_on(private(model), model, x), expected, atol=1e-3, rtol=0)


def test_a_bound_for_each_module():
    model, x = nn.Sequential(mlp(3, 4, 4), nn.Linear(4, 2)), zoo.noise(3)
    rows = list(gradient_rows(model, x).values())
    optimizer = private(model, max_norm={"0.2": 0.2, "": 0.3, "0": 0.1})
    expected = [clipped(rows[:2], 0.1), clipped(rows[2:4], 0.2), clipped(rows[4:], 0.3)]
    assert_close(step_on(optimizer, model, x), torch.cat(expected))


@pytest.mark.parametrize("whitens", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("case", ["wide sequence", "lenet", "norms", "bilinear"])
def test_an_example_that_is_not_finite_counts_as_zero(case, poison, whitens):
    model, x = zoo.EXACT[case]()
    optimizer = private(model, **whitened_by(x.clone()) if whitens else {})
    x[0] = poison
    assert_close(step_on(optimizer, model, x), step_on(optimizer, model, x[1:]))
    assert not step_on(optimizer, model, x[:1]).any()


@pytest.mark.float32
@pytest.mark.parametrize("scale", [1e2, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("width", [2, 64], ids=["formed", "gram"])
def test_positions_that_cancel_do_not_slip_past_the_bound(width, scale):
    def difference(y):
        return (y[:, 0] - y[:, 1]).sum(1)

    model = nn.Linear(width, width, bias=False)
    optimizer = private(model, max_norm=1.0)
    for _ in range(50):
        x = scale * torch.randn(1, 1, width) + torch.randn(1, 2, width)
        assert 0 < step_on(optimizer, model, x, losses_of=difference).norm() <= 1 + 1e-6


@pytest.mark.float32
@pytest.mark.parametrize("positions", [1, 2])
def test_a_factor_whose_square_underflows_does_not_slip_past_the_bound(positions):
    model, x = nn.Linear(400, 400, bias=False), torch.full((1, positions, 400), 1e-23)
    optimizer = private(model, max_norm=1e-4)
    gradient = step_on(optimizer, model, x, losses_of=lambda y: 1e17 * y.sum((1, 2)))
    assert gradient.norm() <= 1.0001e-4


@pytest.mark.float32
@pytest.mark.parametrize("case", ["lenet", "encoder", "gpt2", "llama", "checkpointed"])
def test_bfloat16_autocast_keeps_the_bound_in_float32(case):
    model, x = zoo.EXACT[case]()
    expected = clipped(gradient_rows(model, x).values(), 0.1)
    optimizer = private(model)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert step_on(optimizer, model, x[:1]).norm() == pytest.approx(0.1, rel=1e-4)
        assert F.cosine_similarity(step_on(optimizer, model, x), expected, dim=0) > 0.98


def test_it_costs_the_products_of_one_ordinary_pass():
    model, x = mlp(50, 50, 50, 50), torch.randn(8, 50)

    def flops(action):
        with torch.profiler.profile(with_flops=True) as profile:
            action()
        return sum(event.flops for event in profile.events())

    plain = flops(lambda: zoo.losses_of(copy.deepcopy(model)(x)).sum().backward())
    assert flops(lambda: step_on(private(model), model, x)) <= 1.05 * plain


def test_freezing_and_thawing_are_followed():
    model, x = mlp(3, 4, 2), zoo.noise(3)
    twin = copy.deepcopy(model)
    model[0].requires_grad_(False)
    optimizer = private(model)
    for frozen in "0.weight", "2.bias", None:
        for net in model, twin:
            zoo.frozen(net.requires_grad_(), *filter(None, [frozen]))
        assert_close(step_on(optimizer, model, x), clipped(gradient_rows(twin, x).values(), 0.1))


def test_the_language_model_loss_is_each_sequences_own():
    logits, labels = torch.randn(3, 5, 7), torch.randint(7, (3, 5))
    labels[1, 3:], labels[2] = -100, -100
    expected = [F.cross_entropy(logits[n, :-1], labels[n, 1:]) for n in range(2)]
    assert_close(causal_lm_loss(logits, labels), torch.stack([*expected, torch.tensor(0.0)]))
    with pytest.raises(ValueError, match="labels"):
        causal_lm_loss(logits, labels[:, 1:])


@pytest.mark.parametrize("positions", [1, 9], ids=["factored", "formed"])
def test_whitening_is_by_the_inverse_roots_of_the_public_factors(positions):
    """With one output the sampled Fisher is exact, and what follows the layer makes BB rank one."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1).requires_grad_(False))
    public, x = torch.randn(6, positions, 3) * torch.tensor([5, 1, 0.2]), zoo.noise(positions, 3)

    def inverse_root(factor):
        values, basis = torch.linalg.eigh(factor)
        root = basis * (values / values.mean() + 0.3).rsqrt() @ basis.T
        return root * (factor.trace() / (root @ factor @ root).trace()).sqrt()

    bb, aa = oracles.kronecker_factors(model, public, lambda z: z.square().sum(), model[0])
    order = oracles.matrix_order(model[0])
    rows = torch.cat(list(gradient_rows(model, x).values()), dim=1)[:, order]
    expected = clipped([rows @ torch.kron(inverse_root(bb), inverse_root(aa).contiguous())], 0.5)
    optimizer = private(model, max_norm=0.5, damping=0.3, **whitened_by(public))
    assert_close(step_on(optimizer, model, x)[order], expected)


@pytest.mark.parametrize("case", [*zoo.KNOWN, "gpt2"])
def test_whitening_with_huge_damping_changes_no_layers_share(case):
    model, x = zoo.EXACT[case]()
    expected = clipped(gradient_rows(model, x).values(), 1e9)
    optimizer = private(model, max_norm=1e9, damping=1e12, **whitened_by(x))
    assert_close(step_on(optimizer, model, x), expected, atol=1e-6, rtol=0)


def test_private_batches_do_not_reach_the_factors_through_the_random_stream():
    def last_gradient(first_batch):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 3))
        public = iter(lambda: torch.randn(4, 3), None)
        optimizer = private(model, whiten=public, loss="cross_entropy", whiten_every=2)
        for batch in torch.ones(first_batch, 3), torch.ones(2, 3), torch.ones(first_batch, 3):
            step_on(optimizer, model, batch)
        return step_on(optimizer, model.eval(), torch.ones(2, 3))

    assert_close(last_gradient(0), last_gradient(5))
