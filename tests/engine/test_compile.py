"""Compiled models collect in their graphs, and take the steps that they would take eagerly."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from kfacopt import EKFAC, KFAC
from kfacopt.engine.compiled import CAN_TAP
from tests.helpers import INTERVALS, Tagger, assert_same_weights, mlp, tagger_batches, token_loss
from tests.zoo import Net

pytestmark = [
    pytest.mark.skipif(not CAN_TAP, reason="steps that collect run eagerly"),
    pytest.mark.filterwarnings("ignore:Using `torch.compile"),
]
OPTIONS = INTERVALS


class Backend(CompileCounterWithBackend):
    """Also counts how often its graphs have run."""

    runs = 0

    def __call__(self, graph, inputs):
        compiled = super().__call__(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


@pytest.fixture
def backend():
    torch.compiler.reset()
    return Backend("aot_eager")


def padded(count=6):
    return [(x, y.masked_fill(x == 0, -100)) for x, y in tagger_batches(count)]


def fit(optimizer, loss_of, batches):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(*batch).backward()
        optimizer.step()


def plain_loss(model, x, y):
    return token_loss(model(x), y)


def eagerly_trained(model, batches, loss_of=plain_loss, kind=KFAC, **options):
    twin = copy.deepcopy(model)
    fit(kind(twin, **OPTIONS | options), partial(loss_of, twin), batches)
    return twin


@pytest.mark.parametrize("order", ["compiled first", "warm", "optimizer first", "parameters"])
def test_steps_run_one_of_a_few_graphs(order, backend):
    model, batches = Tagger(), padded(9)
    expected = eagerly_trained(model, batches)
    if order == "optimizer first":
        optimizer = KFAC(model, **OPTIONS)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    if order == "warm":
        compiled(batches[0][0])
    if order != "optimizer first":
        optimizer = KFAC(compiled.parameters() if order == "parameters" else compiled, **OPTIONS)
    fit(optimizer, partial(plain_loss, compiled), batches)
    assert backend.frame_count == 2 + (order == "parameters")
    assert backend.runs == len(batches) - 1 + (order == "warm")  # one step shows the roles
    assert "eagerly" not in str(optimizer.summary())
    assert_same_weights(model, expected)


class WithLoss(Tagger):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns

    def forward(self, x, y):
        logits = super().forward(x)
        return self.returns(token_loss(logits, y), logits)


class Checkpointed(Tagger):
    def run_block(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class Broken(Tagger):
    def run_block(self, x):
        torch._dynamo.graph_break()
        return self.block(x)


def frozen_head():
    model = WithLoss(lambda loss, logits: {"loss": loss, "logits": logits})
    model.head.requires_grad_(False)
    return model


def attention():
    encoder = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(7, 6), encoder, nn.Linear(6, 7))


def twice(model, x, y):
    return token_loss(model(x[:3]), y[:3]) + token_loss(model(x[3:]), y[3:])


def ending_in(end):
    parts = {"tokens": nn.Embedding(7, 4), "head": nn.Linear(4, 7), "other": nn.Linear(4, 7)}
    return Net(lambda m, x: end(m, m.tokens(x)), **parts)


def two_heads(model, x, y):
    output = model(x)
    return token_loss(output["logits"], y) + output["other"][:, 0].square().mean()


def pooled(model, x, y):
    return F.cross_entropy(model(x, attention_mask=x > 2), y[:, 0])


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 4)), nn.Linear(4, 7)

    def forward(self, x, attention_mask):
        return self.head((self.body(x) * attention_mask.unsqueeze(2)).sum(1))


# The model, what takes its loss, and whether that is compiled with it.
CASES = {
    "function": (Tagger, plain_loss, True),
    "two forwards": (Tagger, twice, True),
    "only a loss": (lambda: WithLoss(lambda loss, _: loss), lambda m, x, y: m(x, y), False),
    "only a loss, in a function": (lambda: WithLoss(lambda z, _: z), lambda m, x, y: m(x, y), True),
    "frozen head": (frozen_head, lambda m, x, y: m(x, y)["loss"], False),
    "checkpoint": (Checkpointed, plain_loss, False),
    "graph break": (Broken, plain_loss, True),
    "capped": (
        partial(ending_in, lambda m, h: (4 * m.head(h)).tanh() + m.other(h)),
        plain_loss,
        True,
    ),
    "two heads": (
        partial(ending_in, lambda m, h: {"logits": m.head(h) + (z := m.other(h)), "other": z}),
        two_heads,
        True,
    ),
    "equal calls": (partial(ending_in, lambda m, h: m.head(h) + m.head(h)), plain_loss, True),
    "mask": (Pooling, pooled, True),
}


@pytest.mark.parametrize("case", CASES)
def test_ways_to_compile(case, backend):
    (build, loss_of, is_inside), batches = CASES[case], padded()
    model = build()
    expected = eagerly_trained(model, batches, loss_of)
    compiled = partial(torch.compile, backend=backend, fullgraph=case != "graph break")
    optimizer = KFAC(model, **OPTIONS)
    step = partial(compiled(loss_of), model) if is_inside else partial(loss_of, compiled(model))
    fit(optimizer, partial(loss_of, model), batches[:1])  # which shows the roles
    fit(optimizer, step, batches[1:3])
    graphs = backend.frame_count
    fit(optimizer, step, batches[3:])
    assert backend.frame_count == graphs
    assert backend.runs >= len(batches) - 1
    assert "eagerly" not in str(optimizer.summary())
    assert_same_weights(model, expected)


@pytest.mark.parametrize("recomputes", [False, True])
def test_regions_share_their_graphs(recomputes, backend):
    def wiring(m, x):
        for block in m.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if recomputes else block(x))
        return x

    model = Net(wiring, blocks=nn.ModuleList(mlp(4, 5, 4) for _ in range(10)))
    batches = [(torch.randn(8, 4).requires_grad_(), torch.randint(4, (8,))) for _ in range(5)]
    expected = eagerly_trained(model, batches)
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, backend=backend, fullgraph=True)
    groups = [{"params": model.parameters(), "role": "hidden"}]
    fit(KFAC(groups, model=model, **OPTIONS), partial(plain_loss, model), batches)
    assert backend.frame_count == 2
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("kind", "options", "compiler"),
    [(KFAC, {}, "inductor"), (EKFAC, {"update": "natural", "damping": 0.1}, "aot_eager")],
)
def test_the_loss_and_the_step_compiled(kind, options, compiler):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 3))
    batches = [(torch.randn(8, 3), torch.randint(3, (8,))) for _ in range(5)]
    expected = eagerly_trained(model, batches, kind=kind, **options)
    optimizer = kind(model, **OPTIONS | options)
    forward = torch.compile(
        lambda x, y: F.cross_entropy(model(x), y), backend=compiler, fullgraph=True, dynamic=True
    )
    for x, y in batches:
        optimizer.zero_grad()
        forward(x, y).backward()
        torch.compile(lambda: optimizer.step(), backend="eager")()
    assert "eagerly" not in str(optimizer.summary())
    assert_same_weights(model, expected)


def test_one_of_torchs_own_modules_is_compiled_while_it_is_watched(backend):
    model, batches = mlp(3, 4, 2), [(torch.randn(8, 3), torch.randint(2, (8,)))] * 4
    optimizer = KFAC([{"params": model.parameters(), "role": "hidden"}], model=model, **OPTIONS)
    fit(optimizer, partial(plain_loss, torch.compile(model, backend=backend)), batches)
    assert (backend.frame_count, backend.runs) == (2, 4)


def test_unrelated_code_compiles_as_it_would(backend):
    other, x = mlp(3, 4, 2), torch.randn(5, 3)
    compiled, donates = (
        torch.compile(other, backend=backend),
        torch._functorch.config.donated_buffer,
    )
    compiled(x)
    model = Tagger()
    optimizer = KFAC(model, factor_every=1)
    fit(optimizer, partial(plain_loss, torch.compile(model, backend="aot_eager")), padded(2))
    compiled(x)
    assert (backend.frame_count, backend.runs) == (1, 2)
    assert torch._functorch.config.donated_buffer == donates


@pytest.mark.parametrize(
    ("build", "kind", "options"),
    [
        (Tagger, KFAC, {"loss": "cross_entropy"}),
        (Tagger, KFAC, {"sharing": "reduce"}),
        (Tagger, KFAC, {"update": "natural", "damping": 0.1}),
        (Tagger, EKFAC, {}),
        (attention, KFAC, {}),
    ],
)
def test_what_a_graph_cannot_report_is_collected_eagerly(build, kind, options, backend):
    model, batches = build(), padded()
    expected = eagerly_trained(model, batches, kind=kind, **options)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    optimizer = kind(compiled, **OPTIONS | options)
    fit(optimizer, partial(plain_loss, compiled), batches)
    assert (backend.frame_count, backend.runs) == (1, len(batches) / 2)
    assert "all compiled code runs eagerly" in str(optimizer.summary())
    assert_same_weights(model, expected)


def test_parameters_alone_are_found_within_a_compiled_function(backend):
    model, batches = Tagger(), padded()
    optimizer = KFAC(model.parameters(), **OPTIONS)
    step = partial(torch.compile(plain_loss, backend=backend, fullgraph=True), model)
    fit(optimizer, step, batches)
    assert "eagerly" not in str(optimizer.summary())
    assert optimizer.state_dict()["state"][1]["collections"] == 2
    assert backend.runs == len(batches) - 1


def test_torch_cond_works_while_the_roles_are_read():
    def wiring(m, x):
        return m.g(torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.f(x),)))

    model = Net(wiring, f=nn.Linear(3, 4), g=nn.Linear(4, 2))
    batches = [(torch.randn(8, 3), torch.randint(2, (8,)))] * 2
    fit(optimizer := KFAC(model.parameters()), partial(plain_loss, model), batches)
    assert [row.role for row in optimizer.summary()._rows] == ["hidden", "head"]


def test_a_head_that_a_compiled_forward_hides_is_found_a_step_later(backend):
    model = mlp(3, 4, 2)
    model.forward = torch.compile(model.forward, backend=backend)
    optimizer, batches = KFAC(model), [(torch.randn(8, 3), torch.randint(2, (8,)))]
    fit(optimizer, partial(plain_loss, model), batches)
    assert "hides which matrices are heads" in str(optimizer.summary())
    fit(optimizer, partial(plain_loss, model), batches)
    assert [row.role for row in optimizer.summary()._rows] == ["hidden", "head"]
    assert "eagerly" not in str(optimizer.summary())


def test_a_whole_graph_resumes_from_a_checkpoint_that_has_no_roles(backend):
    model, batches = mlp(3, 4, 2), [(torch.randn(8, 3), torch.randint(2, (8,)))]
    step = partial(plain_loss, torch.compile(model, backend=backend, fullgraph=True))
    fit(first := KFAC(model), step, batches)
    saved = first.state_dict()
    first.close()
    second = KFAC(model := copy.deepcopy(model))
    second.load_state_dict(saved)
    fit(
        second,
        partial(plain_loss, torch.compile(model, backend=backend, fullgraph=True)),
        batches * 2,
    )
    assert [row.role for row in second.summary()._rows] == ["hidden", "head"]


def test_a_layers_forward_keeps_its_signature_and_is_put_back():
    model, x = mlp(3, 4, 2), torch.randn(5, 3)
    model[0].forward = own = partial(nn.Linear.forward, model[0])
    first, second = KFAC(model), KFAC(model)
    assert list(inspect.signature(model[2].forward).parameters) == ["input"]
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        nn.init.zeros_(twin[2].weight)
        assert torch.equal(twin(x), twin[2].bias.expand(5, 2))
        assert "forward" not in vars(twin[2])
    assert "forward" not in vars(copy.copy(model))
    first.close()
    second.close()
    assert model[0].forward is own
    assert "forward" not in vars(model[2])


def test_a_compiled_part_that_overwrites_its_saved_tensors_leaves_the_gradients_right():
    torch.compiler.reset()
    part = torch.compile(lambda x: (x @ x.T).sin() @ x, backend="aot_eager")
    model = Net(lambda m, x: m.g(part(m.f(x))), f=nn.Linear(3, 4), g=nn.Linear(4, 2))
    x, y = torch.randn(8, 3), torch.randint(2, (8,))
    expected = torch.autograd.grad(plain_loss(model, x, y), model.parameters())
    optimizer = KFAC(model, loss="cross_entropy", factor_every=1)
    fit(optimizer, partial(plain_loss, model), [(x, y)])
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected))
    assert optimizer.state[model.f.weight]["ready"]


def test_a_compiled_function_has_the_ggn_from_its_first_step(backend):
    model, batches = Tagger(), padded()
    expected = eagerly_trained(model, batches, loss="cross_entropy")
    step = partial(torch.compile(plain_loss, backend=backend), model)
    fit(KFAC(model, loss="cross_entropy", **OPTIONS), step, batches)
    assert_same_weights(model, expected)


def test_wrappers_do_not_pile_up_where_two_optimizers_overlap():
    model = mlp(3, 4, 2)
    optimizers = [KFAC(model, factor_every=1) for _ in range(2)]
    for optimizer in optimizers * 3:
        fit(optimizer, partial(plain_loss, model), [(torch.randn(8, 3), torch.randint(2, (8,)))])
    assert model[0].forward.__wrapped__ is nn.Linear.forward
