"""A matrix's role follows from its use, whatever its name and its place among the parameters."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from kfacopt import KFAC
from kfacopt.containers import tensors_in
from kfacopt.layers.roles import adapters
from tests.helpers import Adapted, flat, mlp, train


class Model(nn.ModuleDict):
    """Square layers with the given names, which `function(model, x)` uses."""

    def __init__(self, names, function, **others):
        super().__init__({name: nn.Linear(4, 4) for name in names.split()} | others)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class FusedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.T @ x


def take_steps(model, optimizer, steps=1):
    for seed in range(steps):
        x = torch.randn(
            8, 4, generator=torch.Generator(torch.get_default_device()).manual_seed(seed)
        )
        optimizer.zero_grad()
        sum(y.sin().sum() for y in tensors_in(model(x.requires_grad_()))).backward()
        optimizer.step()


def roles(optimizer):
    return {row.name: row.role for row in optimizer.summary()._rows if row.role}


def heads(model):
    take_steps(model, optimizer := KFAC(model.parameters()), 2)
    return " ".join(sorted(name for name, role in roles(optimizer).items() if role == "head"))


def stream(m, x):
    x = m.a(x)
    return x + m.c(m.b(x).tanh())


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


CASES = {
    "out of order": ("a head c", lambda m, x: m.a(m.head(m.c(x))), "a"),
    "two on a trunk": ("a b c", lambda m, x: (m.b(h := m.a(x).relu()), m.c(h)), "b c"),
    "twins": ("a b c d", lambda m, x: (m.b(m.a(x)), m.d(m.c(x))), "b d"),
    "summed": ("a b c", lambda m, x: m.b(h := m.a(x)) + m.c(h), "b c"),
    "a skip from the input": ("a b", lambda m, x: x + m.b(m.a(x)), "b"),
    "a residual stream": ("a b c", lambda m, x: stream(m, x).mean(0), ""),
    "an unused pooler": ("a b c pooler", stream, ""),
    "a stream and a head": ("a b c d", lambda m, x: m.d(stream(m, x)).log_softmax(1), "d"),
    "an output that feeds on": ("a b", lambda m, x: (code := m.a(x), m.b(code)), "b"),
    "an auxiliary loss": ("a b", lambda m, x: m.b(h := m.a(x)).sum() + h.square().sum(), "b"),
    "a frozen matrix last": ("a b", lambda m, x: m.b(m.a(x)) @ torch.ones(4, 4), ""),
    "never called": ("a b", lambda m, x: F.linear(m.a(x), m.b.weight, m.b.bias), "b"),
    "fused": ("a b c d", lambda m, x: FusedProduct.apply(stream(m, x), m.d.weight), "d"),
    "fused, and first": ("a b", lambda m, x: m.b(FusedProduct.apply(x, m.a.weight)), "b"),
    "fused, but hidden": ("a b c", lambda m, x: m.c(FusedProduct.apply(m.a(x), m.b.weight)), "c"),
    "a checkpointed head": ("a b", lambda m, x: reentrant(m.b, m.a(x)), "b"),
    "two checkpoints": ("a b", lambda m, x: reentrant(m.b, reentrant(m.a, x)), "b"),
    "a checkpointed loss": ("a b", lambda m, x: reentrant(torch.tanh, m.b(m.a(x))), "b"),
    "recomputed": ("a b", lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False)), "b"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_heads(case):
    names, function, expected = CASES[case]
    assert heads(Model(names, function)) == expected


def test_an_embedding_is_a_head_where_it_feeds_no_hidden_matrix():
    def roles_under(function):
        model = Model("a b", function, table=nn.Embedding(2, 4))
        take_steps(model, optimizer := KFAC(model))
        return roles(optimizer)["table"]

    assert roles_under(lambda m, x: m.b(m.a(m.table((x[:, 0] > 0).long())))) == "embedding"
    assert roles_under(lambda m, x: m.table((x[:, 0] > 0).long()) * x) == "head"


def test_a_head_that_only_the_loss_takes_is_a_head():
    model = Model("a b c d", stream)
    optimizer, weight = KFAC(model, lr=1e-3, momentum=0), model.d.weight
    for _ in range(3):
        optimizer.zero_grad()
        FusedProduct.apply(model(torch.randn(8, 4)), weight).sin().sum().backward()
        optimizer.step()
    assert roles(optimizer)["d"] == "head"


def test_a_fused_head_balances_its_rows(kind):
    names, function, _ = CASES["fused"]
    model = Model(names, function)
    model.d.bias = None
    take_steps(model, optimizer := kind(model, momentum=0, curvature="empirical"), 2)
    before = model.d.weight.detach().clone()
    take_steps(model, optimizer)
    grad, step = model.d.weight.grad, before - model.d.weight
    squares = grad.square().mean(1, keepdim=True)
    expected = grad / (squares / squares.mean() + optimizer.param_groups[0]["damping"]).sqrt()
    torch.testing.assert_close(step, 3e-3 * 0.7 * expected / expected.square().mean().sqrt())
    assert optimizer.summary().shares["on AdamW"] == 0


def test_a_tied_head_under_a_fused_loss_brings_no_warning():
    def function(m, x):
        return FusedProduct.apply(m.b(m.table((x[:, 0] > 0).long())), m.a.weight)

    model = Model("a b", function, table=nn.Embedding(4, 4))
    model.table.weight = model.a.weight
    take_steps(model, optimizer := KFAC(model), 4)
    assert roles(optimizer) == {"a": "head", "b": "hidden"}


def test_names_and_order_do_not_change_training():
    def trained(names):
        first, second, third = names.split()
        model = Model("", lambda m, x: m[third](m[second](m[first](x).tanh()).tanh()))
        layers = dict(zip(names.split(), copy.deepcopy(start), strict=True))
        model.update(sorted(layers.items()))
        take_steps(model, KFAC(model.parameters()), 3)
        return flat(nn.ModuleList(layers.values()))

    start = [nn.Linear(4, 4) for _ in range(3)]
    torch.testing.assert_close(trained("a b c"), trained("multihead lora_A bias_proj"))


def test_a_bare_matrix_may_be_named_like_a_bias():
    model = Model("a", lambda m, x: m.a(x @ m.bias_proj))
    model.bias_proj = nn.Parameter(torch.randn(4, 4))
    take_steps(model, optimizer := KFAC(model), 2)
    assert optimizer.summary().shares["whitened"] == 1


def test_a_stack_of_stacks_keeps_no_more_state_than_adamw():
    model = nn.ParameterList([torch.randn(2, 4, 32, 32)])
    (state,) = KFAC(model).state.values()
    assert sum(x.numel() for x in state.values() if torch.is_tensor(x)) == 2 * model[0].numel()


def test_a_group_overrules_the_use():
    model = Model("a b c", lambda m, x: m.c(m.b(m.a(x))))
    named = {"a": "head", "b": "adamw", "c": "hidden"}
    groups = [{"params": model[name].parameters(), "role": role} for name, role in named.items()]
    before, optimizer = flat(model.b), KFAC(groups, lr=0.01)
    take_steps(model, optimizer)
    assert roles(optimizer) == {"a": "head", "c": "hidden"}
    torch.testing.assert_close((flat(model.b) - before).abs(), torch.full((20,), 0.01))
    optimizer.param_groups[0]["role"] = "embedding"
    take_steps(model, optimizer, 2)
    assert roles(optimizer)["a"] == "embedding"
    with pytest.raises(ValueError, match="role must be one of 'hidden', 'head'"):
        KFAC([{"params": model.parameters(), "role": "output"}])


def test_a_head_that_first_runs_late_is_found():
    model, batches = mlp(3, 4, 3), torch.randn(9, 2, 8, 3)
    late = nn.ModuleDict({"model": model, "other": nn.Linear(4, 3)})
    train(model, optimizer := KFAC(late), batches[:5], F.mse_loss)
    train(lambda x: late.other(model[:2](x)), optimizer, batches[5:], F.mse_loss)
    assert roles(optimizer) == {"model.0": "hidden", "model.2": "head", "other": "head"}


def test_a_layer_that_only_a_penalty_has_reached_is_no_head_for_good():
    model = Model("a b c", lambda m, x: m.c(m.b(m.a(x)) if m.training else m.a(x)))
    optimizer = KFAC(model)
    for is_training in False, True, True:
        optimizer.zero_grad()
        penalty = sum(p.square().sum() for p in model.parameters())
        (model.train(is_training)(torch.randn(8, 4)).sin().sum() + penalty).backward()
        optimizer.step()
    assert roles(optimizer) == {"a": "hidden", "b": "hidden", "c": "head"}


def test_a_role_that_is_given_on_resuming_holds():
    model = Model("a b", lambda m, x: m.b(m.a(x)))
    take_steps(model, first := KFAC(model))
    second = KFAC([{"params": model.parameters(), "role": "hidden"}])
    second.load_state_dict(first.state_dict())
    take_steps(model, second)
    assert roles(second) == {"a": "hidden", "b": "hidden"}


def test_a_bottleneck_is_no_adapter():
    bottleneck = mlp(8, 4, 8)
    bottleneck.in_features = bottleneck.out_features = 8
    assert not adapters([nn.Sequential(nn.Embedding(16, 4).requires_grad_(False), bottleneck)])


def test_adapters_are_known_by_their_shapes_beside_a_frozen_layer():
    model = nn.Sequential(Adapted(9, 8), nn.Linear(8, 2, bias=False), mlp(9, 2, 8))
    expected = {model[0].down.weight, model[0].up.weight}
    assert adapters([model]) == expected
    model[0].base.weight = nn.Parameter(torch.zeros(36, 1, dtype=torch.uint8), False)
    assert adapters([model]) == expected
