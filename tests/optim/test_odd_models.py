"""Models and loops that stray from one forward, one backward, every layer in use."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kfacopt import KFAC, DiagGGN
from tests import oracles
from tests.helpers import (
    Tagger,
    assert_same_weights,
    flat,
    mlp,
    natural_step,
    tagger_batches,
    train,
)
from tests.zoo import Net


def test_a_layer_whose_gradient_has_become_zero_stops(kind):
    heads, x = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]), torch.randn(8, 3)
    optimizer = kind(heads, curvature="empirical")
    for step in range(10):
        if step == 5:
            idle = flat(heads[0])
        optimizer.zero_grad(set_to_none=False)
        heads[step // 5](x).square().sum().backward()
        optimizer.step()
    assert torch.equal(flat(heads[0]), idle)


def test_channels_last_trains_as_the_usual_layout_does(kind):
    model = nn.Sequential()
    for _ in range(2):
        model.extend([nn.Conv2d(3, 3, 3, padding=1), nn.Tanh(), nn.BatchNorm2d(3)])
    batches = [torch.randn(2, 6, 3, 5, 5) for _ in range(4)]
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    for one in model, twin:
        train(one, kind(one, curvature="empirical"), batches, F.mse_loss)
    assert_same_weights(twin, model)


def test_a_function_that_calls_backward_is_refused():
    inner = nn.Linear(3, 3)

    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().requires_grad_()
            return inner(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                inner(ctx.x).backward(grad)
            return ctx.x.grad

    model = Net(lambda m, x: Reversible.apply(m.first(x)), first=nn.Linear(3, 3), inner=inner)
    optimizer = KFAC(model, loss="mse", skip=[inner])
    with pytest.raises(RuntimeError, match=r"calls backward\(\) itself"):
        train(model, optimizer, [(torch.randn(4, 3),) * 2], F.mse_loss)


def test_an_embedding_added_to_every_feature():
    model = Net(
        lambda m, u: m.head(m.user(u)) + m.bias(u),
        user=nn.Embedding(5, 2),
        head=nn.Linear(2, 3),
        bias=nn.Embedding(5, 1),
    )
    users, y = torch.tensor([0, 1, 1, 4]), torch.randn(4, 3)
    states, _ = natural_step(
        DiagGGN, model, users, lambda z: F.mse_loss(z, y), loss="mse", curvature="exact"
    )
    expected = oracles.ggn(model(users), lambda z: F.mse_loss(z, y), [model.bias.weight]).diag()
    torch.testing.assert_close(states[model.bias.weight]["diagonal"].flatten(), expected)


@pytest.mark.parametrize("order", [["classes", "sizes"], ["sizes", "classes"]])
def test_a_part_that_gives_no_logits_is_not_taken_for_them(order):
    model, x = (
        nn.ModuleDict({name: nn.Linear(3, 4) for name in ("classes", "sizes")}),
        torch.randn(8, 3),
    )
    optimizer = KFAC(model, loss="cross_entropy", curvature="exact")
    z = {name: model[name](x) for name in order}
    loss = F.cross_entropy(z["classes"], torch.randint(4, (8,))) + z["sizes"].square().mean()
    with pytest.raises(ValueError, match="each part that feeds the loss"):
        loss.backward()
    optimizer.close()


@pytest.mark.parametrize("given", [lambda model: model, nn.Module.parameters])
def test_a_weight_used_outside_its_layer_is_reported_once(given):
    parts = {"tokens": nn.Embedding(7, 4), "norm": nn.LayerNorm(4)}
    model = Net(lambda m, ids: F.linear(m.norm(m.tokens(ids)), m.tokens.weight), **parts)
    optimizer = KFAC(given(model))
    with pytest.warns(RuntimeWarning, match="'tokens' are also used where the optimizer"):
        train(model, optimizer, tagger_batches(1))
    train(model, optimizer, tagger_batches(2))


def test_parts_that_are_frozen_in_turn_both_get_curvature(kind):
    model, x = mlp(3, 4, 2), torch.randn(8, 3)
    optimizer = kind(model, loss="mse", factor_every=1)
    for step in range(8):
        model[0].requires_grad_(step % 2 == 0)
        model[2].requires_grad_(step % 2 == 1)
        train(model, optimizer, [(x, x[:, :2])], F.mse_loss)
    assert [optimizer.state[model[i].weight]["collections"] for i in (0, 2)] == [4, 4]


def test_an_optimizer_built_after_the_first_backward_still_finds_the_layers():
    model, x = mlp(3, 4, 2), torch.randn(8, 3)
    model(x).sum().backward()
    optimizer = KFAC(model.parameters())
    optimizer.step()
    train(model, optimizer, [(x, x[:, :2])] * 2, F.mse_loss)
    assert optimizer.summary().coverage == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_part_takes_adamw_steps_and_fx_traces():
    model, x = nn.Sequential(torch.jit.script(nn.Linear(3, 3)), nn.Linear(3, 3)), torch.randn(8, 3)
    optimizer, before = KFAC(model), flat(model)
    train(model, optimizer, [(x, x)], F.mse_loss)
    assert (flat(model) != before).all()
    assert optimizer.summary().coverage == 12 / 21

    model = mlp(3, 4, 2)
    optimizer = KFAC(model, loss="mse")
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_sparse_input_goes_without_curvature():
    model, x = mlp(3, 4, 2), torch.randn(8, 3)
    optimizer = KFAC(model)
    with pytest.warns(RuntimeWarning, match="'0' had gradients but no statistics"):
        train(model, optimizer, [(x.to_sparse(), x[:, :2])] * 2, F.mse_loss)


def test_the_output_picker_is_not_held_against_a_part():
    model = Net(lambda m, x: {"pred": m.head(m.gru(x)[0])}, gru=nn.GRU(3, 3), head=nn.Linear(3, 3))
    optimizer, x = KFAC(model, loss="mse", output=lambda result: result["pred"]), torch.randn(4, 3)
    model.gru(x)
    train(model, optimizer, [(x, x)], lambda z, y: F.mse_loss(z["pred"], y))
    assert optimizer.state[model.head.weight]["collections"] == 1


def test_the_extra_pass_does_not_count_in_a_checkpointed_norms_statistics():
    class Normed(Tagger):
        def run_block(self, x):
            return checkpoint(self.block, x, use_reentrant=False)

    model = Normed()
    model.block.insert(1, nn.BatchNorm1d(5))
    plain = copy.deepcopy(model)
    train(model, KFAC(model, loss="cross_entropy"), tagger_batches(1))
    train(plain, torch.optim.AdamW(plain.parameters()), tagger_batches(1))
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))
