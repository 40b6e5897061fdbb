"""Weights that are found by their operations, against the same layers written out as modules."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
from torch.utils.checkpoint import checkpoint

from kfacopt import EKFAC, KFAC
from kfacopt.preconditioners import step_size
from tests.helpers import assert_same_weights, factors, flat, hook_count

EXPERTS = 3


class Headed(nn.Module):
    """A body, with a head after it so that the body's matrices are hidden ones."""

    def __init__(self, body, width):
        super().__init__()
        self.body, self.norm, self.head = body, nn.LayerNorm(width), nn.Linear(width, 3)
        with torch.no_grad():
            self.head.weight.copy_(torch.arange(3.0 * width).sin().view(3, width))
            self.head.bias.zero_()

    def forward(self, x):
        return self.head(self.norm(self.body(x)))


def trained(kind, model, x, steps=3, **options):
    optimizer = kind(model, lr=0.01, **{"loss": "mse", "curvature": "empirical"} | options)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()
    return optimizer


def linear_with(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data.copy_(weight)
    return layer


class Bare(nn.Module):
    def __init__(self, weight, use):
        super().__init__()
        self.w, self.use = nn.Parameter(weight.clone()), use

    def forward(self, x):
        return self.use(x, self.w)


def flat_rows(function):
    return lambda x, w: function(x.flatten(0, 1), w).unflatten(0, x.shape[:2])


PRODUCTS = {
    "F.linear": F.linear,
    "F.linear by name": lambda x, w: F.linear(weight=w, input=x),
    "@": lambda x, w: x @ w.T,
    "from the left": lambda x, w: (w @ x.mT).mT,
    "a copy": lambda x, w: torch.matmul(x, w.t().contiguous().clone()),
    "mm": flat_rows(lambda x, w: x.mm(w.permute(1, 0))),
    "addmm": flat_rows(lambda x, w: torch.addmm(x.new_zeros(5), x, w.transpose(0, 1))),
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "einsum, turned": lambda x, w: torch.einsum("oi, nti -> otn", [w, x]).permute(2, 1, 0),
    "changed in place": lambda x, w: (w @ x.mT).mT.add_(0),
    "under a checkpoint": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("stored", ["[O, I]", "[I, O]"])
@pytest.mark.parametrize("use", PRODUCTS)
def test_a_bare_matrix_trains_as_a_linear_does(use, stored, curvature):
    weight, x, product = torch.randn(5, 4), torch.randn(6, 3, 4), PRODUCTS[use]
    if flipped := stored == "[I, O]":
        bare = Bare(weight.T.contiguous(), lambda x, w: product(x, w.T))
    else:
        bare = Bare(weight, product)
    plain = linear_with(weight)
    ours, theirs = (trained(KFAC, Headed(m, 5), x, curvature=curvature) for m in (bare, plain))
    own = factors(ours.state[bare.w])
    torch.testing.assert_close(own[::-1] if flipped else own, factors(theirs.state[plain.weight]))
    torch.testing.assert_close(bare.w.T if flipped else bare.w, plain.weight)
    assert ours.summary().coverage == 1


def test_a_checkpoint_is_noticed_where_torch_does_not_show_its_hooks(monkeypatch):
    def older_getattr(owner, name, *default):
        is_new = name == "_top_saved_tensors_default_hooks"
        return None if is_new else getattr(owner, name, *default)

    # It is hidden from our code alone, as torch's own checkpoint needs it from 2.14.
    monkeypatch.setattr("kfacopt.internals.getattr", older_getattr, raising=False)
    test_a_bare_matrix_trains_as_a_linear_does("under a checkpoint", "[O, I]", "sampled")
    test_the_result_is_the_same_however_the_model_runs("checkpointed")


def experts_of(x):
    """Expert 2 gets no row of an input that is all positive."""
    return torch.where(x[:, 0] < 0, 2, torch.arange(len(x)) % 2)


def by_loop(x, stack):
    y, experts = x.new_zeros(len(x), 8), experts_of(x)
    for expert in experts.unique():
        own, rows = stack[expert], (experts == expert).nonzero().flatten()
        y = y.index_add(0, rows, own(x[rows]) if callable(own) else F.linear(x[rows], own))
    return y


def by_groups(x, stack):
    experts, order = experts_of(x).sort(stable=True)
    ends = torch.bincount(experts, minlength=EXPERTS).cumsum(0).int()
    return F.grouped_mm(x[order], stack.mT, offs=ends)[order.argsort()]


def by_dispatch(product):
    def run(x, stack):
        mask = F.one_hot(experts_of(x), EXPERTS).T.unsqueeze(2)
        return (product(mask * x, stack) * mask).sum(0)

    return run


ROUTINGS = {
    "loop": by_loop,
    "unbound": lambda x, stack: by_loop(x, stack.unbind()),
    "gathered": lambda x, stack: torch.bmm(stack[experts_of(x)], x.unsqueeze(2)).squeeze(2),
    "grouped_mm": by_groups,
    "bmm": by_dispatch(lambda x, stack: torch.bmm(x, stack.mT)),
    "einsum": by_dispatch(partial(torch.einsum, "eci,eoi->eco")),
}


class Listed(nn.ModuleList):
    def forward(self, x):
        return by_loop(x, self)


@pytest.mark.float32
@pytest.mark.parametrize("routing", ROUTINGS)
def test_each_stacked_expert_has_the_factors_of_a_linear(routing):
    if routing == "grouped_mm" and not hasattr(F, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    stack, x = torch.randn(EXPERTS, 8, 4), torch.randn(40, 4)
    bare, plain = Bare(stack, ROUTINGS[routing]), Listed(map(linear_with, stack))
    ours, theirs = (trained(KFAC, Headed(m, 8), x, steps=1) for m in (bare, plain))
    expected = zip(*(factors(theirs.state[layer.weight]) for layer in plain), strict=True)
    torch.testing.assert_close(factors(ours.state[bare.w]), list(map(torch.cat, expected)))


def test_stacked_experts_step_as_separate_ones_do(kind):
    stack, x = torch.randn(EXPERTS, 8, 4), torch.randn(40, 4)
    bare, plain = Bare(stack, by_loop), Listed(map(linear_with, stack))
    for body in bare, plain:
        trained(kind, Headed(body, 8), x, steps=5, curvature="sampled")
    torch.testing.assert_close(bare.w, torch.stack([layer.weight for layer in plain]))


def test_an_expert_with_no_rows_rests_and_one_with_few_steps_soundly(kind, monkeypatch):
    monkeypatch.setattr(step_size, "LONGER", 0)
    model = Headed(Bare(torch.randn(EXPERTS, 8, 4), by_loop), 8)
    optimizer, stack = kind(model, lr=0.01, loss="mse"), model.body.w
    for step in range(8):
        x, before = torch.randn(40, 4).abs(), stack.detach().clone()
        x[0, 0] *= -1 if step in (2, 3) else 1
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()
        sizes = (stack - before).square().mean((1, 2)).sqrt() / 0.01
        expected = torch.tensor([0.7, 0.7, 0.7 * (step in (2, 3))])
        torch.testing.assert_close(sizes, expected, rtol=1e-6, atol=0)


class Unrolled(nn.Module):
    """A recurrent module's equations, from torch's manual, one sequence and one time at a time."""

    def __init__(self, source):
        super().__init__()
        self.source = [source]
        self.biases = nn.ParameterDict()
        self.maps = nn.ModuleDict()
        for name, p in source.named_parameters():
            if name.startswith("weight"):
                self.maps[name] = linear_with(p)
            else:
                self.biases[name] = nn.Parameter(p.detach().clone())

    def step(self, key, x, h, c):
        a, b = (
            self.maps[f"weight_{side}{key}"](v) + self.biases.get(f"bias_{side}{key}", 0)
            for side, v in (("ih", x), ("hh", h))
        )
        if (mode := self.source[0].mode) == "LSTM":
            i, f, g, o = (a + b).chunk(4)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            return self.maps[f"weight_hr{key}"](h) if self.source[0].proj_size else h, c
        if mode == "GRU":
            r, z, _ = (a + b).sigmoid().chunk(3)
            return (1 - z) * (a.chunk(3)[2] + r * b.chunk(3)[2]).tanh() + z * h, c
        return (a + b).tanh() if mode == "RNN_TANH" else (a + b).relu(), c

    def forward(self, sequences):
        source, results = self.source[0], []
        for x in sequences:
            for level in range(source.num_layers):
                ways = []
                for suffix in ["", "_reverse"][: 1 + source.bidirectional]:
                    h, c = torch.zeros(source.proj_size or 4), torch.zeros(4)
                    outputs = []
                    for row in x.flip(0) if suffix else x:
                        h, c = self.step(f"_l{level}{suffix}", row, h, c)
                        outputs.append(h)
                    ways.append(torch.stack(outputs[::-1] if suffix else outputs))
                x = torch.cat(ways, dim=1)
            results.append(x)
        return torch.cat(results)


class Recurrent(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def forward(self, sequences):
        if len({len(x) for x in sequences}) > 1:
            packed, _ = self.core(rnn.pack_sequence(sequences, enforce_sorted=False))
            return torch.cat(rnn.unpack_sequence(packed))
        axis = int(not self.core.batch_first)
        return self.core(torch.stack(sequences, axis))[0].movedim(axis, 0).flatten(0, 1)


RECURRENT = {
    "lstm": partial(nn.LSTM, batch_first=True),
    "deep lstm": partial(nn.LSTM, num_layers=2, bidirectional=True, proj_size=3),
    "gru": partial(nn.GRU, num_layers=2, bidirectional=True),
    "tanh": partial(nn.RNN, bias=False),
    "relu": partial(nn.RNN, nonlinearity="relu", batch_first=True),
}


@pytest.mark.parametrize("lengths", [(3, 3, 3), (2, 4, 1)], ids=["padded", "packed"])
@pytest.mark.parametrize("case", RECURRENT)
def test_a_recurrent_layer_trains_as_its_equations_do(case, lengths):
    core, sequences = RECURRENT[case](2, 4), [torch.randn(length, 2) for length in lengths]
    width, plain = (core.proj_size or 4) * (1 + core.bidirectional), Unrolled(core)
    ours, theirs = (trained(KFAC, Headed(m, width), sequences, 4) for m in (Recurrent(core), plain))
    for name, layer in plain.maps.items():
        weight = getattr(core, name)
        torch.testing.assert_close(factors(ours.state[weight]), factors(theirs.state[layer.weight]))
        torch.testing.assert_close(weight, layer.weight)


@pytest.mark.parametrize("case", RECURRENT)
def test_an_unrolled_layer_returns_what_torch_does(case):
    core = RECURRENT[case](2, 4)
    padded = torch.randn(3, 3, 2)
    packed = rnn.pack_sequence([torch.randn(n, 2) for n in (2, 4, 1)], enforce_sorted=False)
    state = core(padded)[1]

    def results():
        (y, last), (z, end) = core(padded, state), core(packed, state)
        return y, last, z.data, end, core(padded[0])

    expected, optimizer = results(), EKFAC(core)
    torch.testing.assert_close(results(), expected)
    optimizer.close()


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_a_cell_has_the_factors_of_its_layer(cell):
    class Stepped(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = cell(2, 4)

        def forward(self, sequences):
            state, outputs = None, []
            for x in torch.stack(sequences, 1):
                state = self.cell(x, state)
                outputs.append(state[0] if cell is nn.LSTMCell else state)
            return torch.stack(outputs, 1).flatten(0, 1)

    stepped, whole = Stepped(), Recurrent(getattr(nn, cell.__name__[:-4])(2, 4))
    nn.utils.vector_to_parameters(flat(stepped), whole.parameters())
    sequences = list(torch.randn(5, 3, 2))
    for body in stepped, whole:
        assert trained(EKFAC, Headed(body, 4), sequences).summary().coverage == 1
    assert_same_weights(stepped, whole)


class OwnLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def hooked_weight_norm(module):
    with pytest.warns(FutureWarning):
        return nn.utils.weight_norm(module)


def with_own_forward(module):
    class Own(type(module)):
        def forward(self, x):
            return super().forward(x)

    module.__class__ = Own
    return module


COMPUTED = {
    "own forward": with_own_forward,
    "weight norm": parametrizations.weight_norm,
    "weight norm, last axis": partial(parametrizations.weight_norm, dim=-1),
    "spectral norm": lambda module: parametrizations.spectral_norm(module).eval(),
    "hooked weight norm": hooked_weight_norm,
    "hooked spectral norm": lambda module: nn.utils.spectral_norm(module).eval(),
    "pruned": partial(prune.random_unstructured, name="weight", amount=0.2),
}
MODULES = {
    "linear": partial(nn.Linear, 4, 4),
    "conv": partial(nn.Conv1d, 4, 6, 3, padding=1, groups=2, padding_mode="reflect"),
    "transposed": partial(nn.ConvTranspose1d, 4, 2, 2, stride=2, padding=2),
}


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("change", COMPUTED)
def test_a_computed_weight_has_the_factors_of_the_plain_one(change, module):
    changed, plain = COMPUTED[change](MODULES[module](bias=False)), MODULES[module](bias=False)
    x = torch.randn(5, 4, 4)
    changed(x)
    plain.weight.data.copy_(changed.weight)
    ours, theirs = (trained(KFAC, Headed(m, 4), x, steps=1) for m in (changed, plain))
    matrix = max(changed.parameters(), key=torch.numel)
    torch.testing.assert_close(factors(ours.state[matrix]), factors(theirs.state[plain.weight]))
    assert ours.summary().coverage == 1


@pytest.mark.parametrize("build", [with_own_forward, lambda m: setattr(m, "sparse", True) or m])
def test_any_embedding_trains_as_the_plain_one_does(kind, build):
    plain, ids = nn.Embedding(7, 4, padding_idx=1), torch.randint(7, (6, 5))
    changed = build(copy.deepcopy(plain))
    for body in changed, plain:
        trained(kind, Headed(body, 4), ids)
    assert_same_weights(changed, plain)


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_a_bag_trains_as_its_lookups_do(mode, ragged):
    ids = torch.stack([torch.randperm(7)[:3] for _ in range(8)])
    weights = torch.rand(8, 3) if mode == "weighted" else None

    class Bagged(nn.EmbeddingBag):
        def forward(self, ids):
            if not ragged:
                return super().forward(ids, per_sample_weights=weights)
            own = None if weights is None else weights.flatten()
            return super().forward(ids.flatten(), torch.arange(0, 24, 3), own)

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(bag.weight.clone(), False, padding_idx=2)

        def forward(self, ids):
            rows, counted = self.table(ids), (ids != 2).unsqueeze(2)
            if mode == "max":
                return rows.where(counted, -torch.inf).amax(1)
            total = (rows * counted * (1 if weights is None else weights.unsqueeze(2))).sum(1)
            return total / counted.sum(1) if mode == "mean" else total

    bag = Bagged(7, 4, mode=mode.replace("weighted", "sum"), padding_idx=2, sparse=mode != "max")
    pooled = Pooled()
    for body in bag, pooled:
        trained(KFAC, Headed(body, 4), ids)
    assert_same_weights(bag, pooled)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


def test_a_matrix_in_a_fused_kernel_is_orthogonalised():
    bare = Bare(torch.randn(6, 4), lambda x, w: Kernel.apply(x, w.T))
    before = bare.w.detach().clone()
    optimizer = trained(KFAC, Headed(bare, 6), torch.randn(50, 4), steps=1)
    u, _, v = torch.linalg.svd(bare.w.grad, full_matrices=False)
    expected = 0.01 * 0.7 * 6**0.5 * u @ v
    assert (before - bare.w - expected).norm() < 0.15 * expected.norm()
    assert "unseen" in str(optimizer.summary())
    assert optimizer.summary().coverage == 1


@pytest.mark.parametrize("use", [lambda x, w: x + w, lambda x, w: x + w[[0, 0, 1]].exp()])
def test_a_matrix_that_multiplies_nothing_takes_adamw_steps(use):
    model, x = Headed(Bare(torch.randn(3, 4), use), 4), torch.randn(5, 3, 4)
    twin = copy.deepcopy(model)
    optimizer = trained(KFAC, model, x)
    trained(KFAC, twin, x, skip=["body"])
    assert_same_weights(model, twin, atol=0)
    assert "no matrix product" in str(optimizer.summary())
    assert "found by their operations" not in str(optimizer.summary())


def test_a_linear_that_only_its_parent_uses_comes_under_curvature():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.Linear(4, 5)

        def forward(self, x):
            return F.linear(x, self.child.weight, self.child.bias)

    model, x = Headed(Parent(), 5), torch.randn(20, 4)
    optimizer = trained(KFAC, model, x, steps=2)
    rows = F.pad(x, (0, 1), value=1)
    aa = factors(optimizer.state[model.body.child.weight])[1][0]
    torch.testing.assert_close(aa, rows.T @ rows / rows.square().sum())


def mixed():
    core = Recurrent(nn.GRU(4, 4, batch_first=True))
    body = nn.Sequential(Bare(torch.randn(3, 4), torch.add), core, OwnLinear(4, 4))
    body.append(Bare(torch.randn(4, 4), torch.matmul))
    core.register_forward_pre_hook(lambda _, args: (list(args[0]),))
    return Headed(body.append(Bare(torch.randn(EXPERTS, 8, 4), by_loop)), 8)


def steps(model, optimizer, start, stop):
    for step in range(start, stop):
        x = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("skipped", [False, True], ids=["covered", "on AdamW"])
def test_a_run_resumes_bit_for_bit(kind, skipped):
    model, file = mixed(), io.BytesIO()
    optimizer = kind(model, lr=0.01, loss="mse", skip=["body.1", "body.3"] * skipped)
    steps(model, optimizer, 0, 3)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    steps(model, optimizer, 3, 10)
    twin, (weights, state) = mixed(), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    twin.load_state_dict(weights)
    resumed = kind(twin, lr=0.01, loss="mse", skip=["body.1", "body.3"] * skipped)
    resumed.load_state_dict(state)
    steps(twin, resumed, 3, 10)
    assert_same_weights(twin, model, atol=0)


def test_a_checkpoints_keys_are_known_before_the_first_step(kind):
    """`torch.distributed.checkpoint` loads only into those."""
    model = mixed()
    optimizer = kind(model, loss="mse")
    before = {key: set(state) for key, state in optimizer.state_dict()["state"].items()}
    steps(model, optimizer, 0, 3)
    assert {key: set(state) for key, state in optimizer.state_dict()["state"].items()} == before


@pytest.mark.parametrize("how", ["no model", "checkpointed", "compiled"])
def test_the_result_is_the_same_however_the_model_runs(how):
    model = mixed()
    twin = copy.deepcopy(model)
    steps(model, KFAC(model, loss="mse"), 0, 5)
    optimizer = KFAC(twin.parameters() if how == "no model" else twin, loss="mse")
    if how == "checkpointed":
        twin.body.forward = partial(checkpoint, twin.body.forward, use_reentrant=False)
    steps(torch.compile(twin, backend="eager") if how == "compiled" else twin, optimizer, 0, 5)
    assert_same_weights(twin, model)
    optimizer.close()
    assert hook_count(twin) == 1


def test_a_weight_of_the_outermost_module_is_seen_at_the_first_forward():
    model, x = Bare(torch.randn(4, 4), torch.matmul), torch.randn(9, 4)
    twin = copy.deepcopy(model)
    for own, given in (model, model), (twin, twin.parameters()):
        optimizer = KFAC(given)
        own(x).sin().sum().backward()
        optimizer.step()
    assert_same_weights(model, twin)


def test_a_branch_that_only_a_penalty_reached_comes_under_curvature_later():
    model, x = Headed(Bare(torch.randn(4, 4), lambda x, w: x), 4), torch.randn(9, 4)
    optimizer = KFAC(model)
    for _ in range(2):
        (model(x).sin().sum() + model.body.w.square().sum()).backward()
        optimizer.step()
        model.body.use = torch.matmul
    assert optimizer.summary().coverage == 1


def test_a_norm_may_be_taken_off_in_mid_run():
    model, x = Headed(parametrizations.spectral_norm(nn.Linear(4, 4)), 4), torch.randn(9, 4)
    optimizer = trained(KFAC, model, x, steps=1)
    expected = model.eval()(x)
    nn.utils.parametrize.remove_parametrizations(model.body, "weight")
    torch.testing.assert_close(model(x), expected)
    optimizer.close()


@pytest.mark.float32
def test_a_long_sequence_in_bfloat16_keeps_its_dtype_and_its_gradient():
    core, x = nn.GRU(4, 4), torch.randn(300, 2, 4)
    (expected,) = torch.autograd.grad(core(x)[0].sum(), core.bias_hh_l0)
    optimizer = KFAC(core.bfloat16())
    (y := core(x.bfloat16())[0]).sum().backward()
    optimizer.close()
    assert y.dtype == torch.bfloat16
    assert (core.bias_hh_l0.grad - expected).norm() < 0.02 * expected.norm()
