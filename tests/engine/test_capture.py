"""The engine pairs the right A with the right B, whatever the model does around its layers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import KFAC, DiagGGN
from tests import oracles
from tests.estimation.test_factors import assert_diagonal_step
from tests.helpers import factors, flat, natural_step
from tests.zoo import Net


def strided_residual(m, x):
    x = m.g(x).transpose(0, 1).contiguous().transpose(0, 1)
    x += m.f(x)
    return x


def unused_call(m, x):
    y = m.f(m.g(x))
    m.f(2 * x)
    return y


WIRINGS = {
    "relu_ on a view": lambda m, x: m.g(m.f(x).relu_()),
    "add_ on a view": lambda m, x: m.g(m.f(x).add_(x).mul_(3)),
    "overwritten strided input": strided_residual,
    "called twice": lambda m, x: m.f(m.g(m.f(x).tanh())),
    "a call that misses the loss": unused_call,
    "keyword input": lambda m, x: m.g(input=m.f(input=x)),
}


@pytest.mark.parametrize("case", WIRINGS)
def test_wiring(case):
    model = Net(WIRINGS[case], f=nn.Linear(4, 4), g=nn.Linear(4, 4))
    assert_diagonal_step(model, torch.randn(3, 2, 4))


def test_calls_are_joined_in_the_factors():
    model = Net(lambda m, x: torch.cat([m.f(x[:, :2]), m.f(x[:, 2:])], 1), f=nn.Linear(4, 3))
    x = torch.randn(3, 5, 4)
    twice, _ = natural_step(KFAC, model, x, lambda y: y.sin().sum())
    once, _ = natural_step(KFAC, model.f, x, lambda y: y.sin().sum())
    torch.testing.assert_close(factors(twice[model.f.weight]), factors(once[model.f.weight]))


def test_a_users_hook_that_changes_the_output():
    layer = nn.Linear(4, 3)
    layer.register_forward_hook(lambda module, args, y: y.tanh())
    assert_diagonal_step(layer, torch.randn(3, 4))


def test_a_layer_that_is_not_called_stays_put_and_joins_later(kind):
    model = Net(lambda m, x: m.f(x), f=nn.Linear(4, 4), g=nn.Linear(4, 4))
    optimizer, before = kind(model, loss="mse", weight_decay=0.1), flat(model.g)
    for step in range(2):
        assert torch.equal(flat(model.g), before)
        assert not optimizer.state[model.g.weight]["ready"]
        if step:
            model.run = lambda m, x: m.g(m.f(x))
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
    assert optimizer.state[model.g.weight]["ready"]


def test_a_weight_used_behind_the_modules_back_is_reported(kind):
    model = Net(lambda m, x: F.linear(m.f(x), m.g.weight), f=nn.Linear(4, 4), g=nn.Linear(4, 4))
    optimizer, before = kind(model, loss="mse", update="natural"), flat(model.g)
    model(torch.randn(3, 4)).square().mean().backward()
    with pytest.warns(RuntimeWarning, match="'g' had gradients but no statistics"):
        optimizer.step()
    assert optimizer.summary().coverage == 0.5
    assert not torch.equal(flat(model.g), before)


@pytest.mark.parametrize(
    "positions",
    [
        lambda m: m.p(torch.arange(3)),
        lambda m: m.p(torch.arange(3)[None]),
        lambda m: m.p(torch.arange(3)).unsqueeze(0),
        lambda m: m.p(torch.arange(3)).expand(3, -1, -1),
        lambda m: m.p(torch.arange(3).expand(3, -1)),
    ],
)
def test_broadcast_positions_have_per_sample_gradients(positions):
    model = Net(lambda m, x: (x + positions(m)).tanh(), p=nn.Embedding(4, 2))
    assert_diagonal_step(model, torch.randn(3, 3, 2))


def test_one_id_for_each_sample_is_not_a_broadcast():
    model = Net(
        lambda m, x: (x + m.p(torch.tensor([0, 1, 0]))[:, None]).tanh(), p=nn.Embedding(4, 2)
    )
    assert_diagonal_step(model, torch.randn(3, 3, 2))


def tied(bias):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Tanh(), nn.Linear(3, 5, bias=bias))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("bias", [False, True])
def test_tied_embedding_has_cross_terms(bias):
    assert_diagonal_step(tied(bias), torch.randint(5, (4, 6)))


def test_tied_factors_keep_both_partial_traces():
    model, ids, b = tied(bias=False), torch.randint(5, (4, 6)), torch.randn(4, 6, 5)
    options = {"loss": nn.L1Loss(reduction="sum"), "curvature": "empirical"}
    states, _ = natural_step(KFAC, model, ids, lambda y: (y * b).sum(), **options)
    untied = copy.deepcopy(model)
    untied[2].weight = nn.Parameter(model[0].weight.detach().clone())
    apart, _ = natural_step(KFAC, untied, ids, lambda y: (y * b).sum(), **options)
    head, table = factors(apart[untied[2].weight]), factors(apart[untied[0].weight])
    total = torch.kron(head[0][0], head[1][0]) + torch.kron(table[1][0], table[0][0])
    ours = torch.kron(*(factor[0] for factor in factors(states[model[0].weight])))
    for trace in ("ijkj->ik", "ijil->jl"):
        torch.testing.assert_close(
            *(torch.einsum(trace, x.view(5, 3, 5, 3)) for x in (ours, total))
        )


def test_two_linears_that_share_a_weight():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    assert_diagonal_step(model, torch.randn(4, 3))


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("freeze", ["nothing", "weight"])
def test_transformer(batch_first, freeze):
    def wiring(m, x):
        x = x if batch_first else x.transpose(0, 1)
        source = x[:, :2] if batch_first else x[:2]
        mask = nn.Transformer.generate_square_subsequent_mask(3)
        y = m.t(source * 2, x, tgt_mask=mask)
        return y if batch_first else y.transpose(0, 1)

    with pytest.warns() if not batch_first else torch.enable_grad():
        transformer = nn.Transformer(4, 2, 1, 1, 6, dropout=0, batch_first=batch_first)
    for name, parameter in transformer.named_parameters():
        nn.init.normal_(parameter, std=0.5).requires_grad_(freeze not in name)
    assert_diagonal_step(Net(wiring, t=transformer), torch.randn(3, 3, 4))


@pytest.mark.parametrize(
    "options",
    [{"kdim": 2, "vdim": 2, "bias": False}, {"add_zero_attn": True}, {"add_bias_kv": True}],
)
def test_attention_options(options):
    def wiring(m, x):
        memory = x[:, :2, : m.a.kdim].cos()
        hidden = torch.tensor([[False, True], [False, False], [False, False]])
        y, weights = m.a(x, key=memory, value=memory, key_padding_mask=hidden)
        return y * weights.square().sum(-1, keepdim=True)

    model = Net(wiring, a=nn.MultiheadAttention(4, 2, batch_first=True, **options))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("bias_" not in name)
    assert_diagonal_step(model, torch.randn(3, 3, 4))


def test_attention_keeps_its_dropout_and_serves_two_optimizers():
    model = Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2, dropout=0.5))
    x = torch.randn(3, 2, 4)
    torch.manual_seed(1)
    expected = model(x)
    optimizers = [KFAC(model), KFAC(model)]
    torch.manual_seed(1)
    y = model(x)
    torch.testing.assert_close(y, expected)
    y.square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    for weight in model.a.in_proj_weight, model.a.out_proj.weight:
        torch.testing.assert_close(*(factors(o.state[weight]) for o in optimizers))


def test_a_failed_forward_leaves_nothing_open():
    model = Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2))
    optimizer = KFAC(model, loss="mse")
    with pytest.raises((RuntimeError, AssertionError)):
        model(torch.randn(3, 2, 5))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    model(torch.randn(3, 2, 4)).square().mean().backward()
    optimizer.step()
    assert optimizer.summary().coverage == 1


@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
def test_parts_called_one_by_one_are_one_model(given):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3)
    y = torch.randint(2, (5,))
    options = {"loss": "cross_entropy", "curvature": "exact", "update": "natural"}
    block = oracles.ggn_block(model(x), lambda z: F.cross_entropy(z, y), model[0])
    optimizer = DiagGGN(model if given else model.parameters(), **options)
    F.cross_entropy(model[2](model[0](x).tanh()), y).backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[model[0].weight]["diagonal"].flatten(), block.diag())


def test_torch_func_sees_a_plain_model():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    optimizer = KFAC(model, loss="mse")
    jacobians = torch.func.vmap(torch.func.jacrev(model))(x)
    torch.testing.assert_close(jacobians, model.weight.expand(4, -1, -1))
    optimizer.close()
