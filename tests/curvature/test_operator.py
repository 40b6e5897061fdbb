"""The operator and influence scores, against dense matrices from autograd, and against peers."""

import io
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from benchmarks.features import families
from kfacopt import curvature
from kfacopt.curvature import data
from tests import oracles, zoo
from tests.distributed.launch import launch
from tests.helpers import Tagger, hook_count, mlp, tagger_batches
from tests.preconditioners.test_curvlinops import convnet

STRUCTURES = ["kfac", "ekfac", "diagonal"]
SUM = nn.MSELoss(reduction="sum")


def dense(G):
    return G @ torch.eye(G.shape[0])


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def in_batches(x, y, *edges):
    return list(zip(x.tensor_split(edges), y.tensor_split(edges), strict=True))


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_deep_linear_regression_has_its_exact_blocks(structure, reduction):
    model, x, y = (
        nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)),
        torch.randn(9, 3),
        torch.randn(9, 2),
    )
    loss = nn.MSELoss(reduction=reduction)
    blocks = [oracles.ggn(model(x), lambda z: loss(z, y), trainable(layer)) for layer in model]
    G = curvature.fit(model, in_batches(x, y, 2, 2, 7), loss, structure=structure)
    assert_close(dense(G), torch.block_diag(*blocks))
    assert hook_count(model) == 0


@pytest.mark.parametrize("case", [*list(zoo.KNOWN | zoo.REPLAYED)[::3], *zoo.UNFACTORED])
def test_the_diagonal_is_exact_and_ekfac_keeps_each_blocks_trace(case):
    model, x = (zoo.EXACT | zoo.UNFACTORED)[case]()
    y = torch.zeros_like(model(x))
    if y[0].numel() > 60:
        model = zoo.Net(lambda m, x: m.f(x).flatten(1)[:, :9], f=model)
        y = torch.zeros_like(model(x))
    expected = 2 * oracles.jacobian(model(x), trainable(model)).square().sum(0)
    diagonal, ekfac = (curvature.fit(model, [(x, y)], SUM, structure=s) for s in STRUCTURES[:0:-1])
    assert_close(diagonal @ torch.ones(len(expected)), expected)
    assert_close(ekfac.trace(), expected.sum())


@pytest.mark.parametrize("max_factor_dim", [4, 99])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_every_method_agrees_with_the_dense_matrix_however_the_data_is_cut(
    structure, max_factor_dim
):
    model, ((x, y),) = Tagger(), tagger_batches(1)
    model.head.weight, y[0, 2:] = model.tokens.weight, -100
    loss = nn.CrossEntropyLoss(torch.rand(7) + 0.5)
    options = {"structure": structure, "max_factor_dim": max_factor_dim}
    G, cut = (curvature.fit(model, in_batches(x, y, *at), loss, **options) for at in ((), (1, 4)))
    matrix, v = dense(G), torch.randn(G.shape[0], 3)
    damped = matrix + 0.1 * torch.eye(len(matrix))
    assert_close(dense(cut), matrix)
    assert_close(G.solve(v, 0.1), torch.linalg.solve(damped, v))
    assert_close(G.power(G.power(v[:, 0], 0.5, 0.1), 0.5, 0.1), damped @ v[:, 0])
    assert_close(G.trace(), matrix.trace())
    assert_close(G.logdet(0.1), damped.logdet())
    named = {name: torch.randn(*p.shape, 2) for name, p in model.named_parameters()}
    flat = torch.cat([x.view(-1, 2) for x in named.values()])
    assert_close(torch.cat([x.reshape(-1, 2) for x in (G @ named).values()]), matrix @ flat)


def test_samples_have_the_inverse_as_their_covariance():
    G = curvature.fit(mlp(2, 3, 2), [(torch.randn(9, 2), torch.zeros(9, 2))], SUM)
    samples = G.sample(200_000, 1.0)
    expected = torch.linalg.inv(dense(G) + torch.eye(G.shape[0]))
    assert_close(samples.T @ samples / len(samples), expected, atol=0.015, rtol=0)


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_it_equals_curvlinops(structure):
    curvlinops = pytest.importorskip("curvlinops")
    kind = curvlinops.KFACLinearOperator if structure == "kfac" else curvlinops.EKFACLinearOperator
    model, loss = convnet(), nn.CrossEntropyLoss()
    batches = in_batches(torch.randn(20, 2, 4, 4), torch.randint(3, (20,)), 8)
    peer = kind(
        model, loss, trainable(model), batches, fisher_type="type-2", separate_weight_and_bias=False
    )
    G = curvature.fit(model, batches, loss, structure=structure)
    assert_close(dense(G), peer @ torch.eye(G.shape[0]))


def gradients(model, x, losses_of):
    rows = oracles.sample_gradients(losses_of(model(x)), model).values()
    return torch.cat([own.reshape(len(x), -1) for own in rows], dim=1)


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize(
    "case", ["mlp", "wide sequence", "wide conv", "tied, wide", "lstm", "flattened"]
)
def test_influence_is_the_dense_product(case, queries):
    model, x = (zoo.EXACT | zoo.UNFACTORED)[case]()
    y = torch.randn_like(model(x))
    G = curvature.fit(model, [(x, y)], "mse")
    rows = gradients(model, x, lambda z: (z - y).square().flatten(1).mean(1))
    expected = rows[:queries] @ G.solve(rows.T, 0.01)
    asked = in_batches(x[:queries], y[:queries], 1)
    assert_close(curvature.influence(G, iter(in_batches(x, y, 3)), asked, 0.01), expected)
    assert_close(curvature.influence(G, [(x, y)], asked, 0.01, max_bytes=1), expected)


@pytest.mark.float32
@pytest.mark.parametrize("name", ["gpt2", "lora", "opt", "t5", "deberta-v2"])
def test_stock_models_with_dict_batches_and_padding(name):
    model = families.build("gpt2" if name == "lora" else name)
    if name == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    ids = torch.randint(2, 100, (3, 5))
    ids[0, 3:] = 0

    def batch(rows, length=5):
        own = ids[rows, :length]
        inputs = {"input_ids": own, "attention_mask": own != 0}
        inputs |= {"decoder_input_ids": own} if name == "t5" else {}
        return inputs, (own + 1).where(own != 0, -100)

    G = curvature.fit(model, [batch(slice(3))], "cross_entropy", samples=2, class_dim=-1)
    assert model.training
    assert G.shape[0] == sum(p.numel() for p in trainable(model))
    scores = curvature.influence(G, [batch(slice(3))], [batch(slice(1), length=3)], 1e-2)
    inputs, targets = batch(slice(1), length=3)
    loss = F.cross_entropy(model.eval()(**inputs).logits[0], targets[0], reduction="sum") / (13 / 3)
    grads = torch.autograd.grad(loss, trainable(model), materialize_grads=True)
    flat = torch.cat([x.flatten() for x in grads])
    assert_close(scores[0, 0], flat @ G.solve(flat, 1e-2), rtol=1e-3, atol=0)


def test_it_equals_kronfluence(tmp_path):
    pytest.importorskip("kronfluence")
    from benchmarks.features.curvature import Classification, kronfluence_scorer

    class Regression(Classification):
        def compute_train_loss(self, batch, model, sample=False):
            z = model(batch[0])  # of one output, so that the GGN's root needs no sampling
            return 2**0.5 * z.sum() if sample else (z - batch[1]).square().sum()

    torch.set_default_dtype(torch.float32)
    model, pair = (
        nn.Sequential(convnet(), nn.Linear(3, 1)),
        (torch.randn(60, 2, 4, 4), torch.randn(60, 1)),
    )
    expected = kronfluence_scorer(model, pair, tmp_path, Regression())(pair, 0.01)
    scores = curvature.influence(curvature.fit(model, [pair], "mse"), [pair], [pair], 0.01)
    assert_close(scores, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))


def test_influence_has_class_weights_and_a_place_for_every_example():
    def forward(m, x):
        return F.linear(m.body(x), m.head.weight) if x.any() else m.body(x)

    model = zoo.Net(
        forward, body=nn.Linear(3, 2).requires_grad_(False), head=nn.Linear(2, 2, False)
    )
    x, y, weight = torch.randn(6, 3), torch.tensor([0, 1] * 3), torch.tensor([1.0, 9.0])
    x[:2] = 0
    batches = in_batches(x, y.byte(), 2)
    G = curvature.fit(model, batches[::-1], nn.CrossEntropyLoss(weight))
    terms = partial(F.cross_entropy, target=y[2:], weight=weight, reduction="none")
    expected = oracles.ggn(model(x[2:]), lambda z: terms(z).sum() / 30, trainable(model))
    assert_close(dense(G), expected.diag().diag())
    rows = F.pad(oracles.jacobian(terms(model(x[2:])) / 5, trainable(model)), (0, 0, 2, 0))
    assert_close(curvature.influence(G, batches, batches, 0.1), rows @ G.solve(rows.T, 0.1))


@pytest.mark.float32
def test_a_batch_as_large_as_it_is_long_and_autocast():
    model, ids = families.build("t5"), torch.randint(2, 100, (3, 3))
    batch = {"input_ids": ids, "decoder_input_ids": ids}, ids
    G = curvature.fit(model, [batch], "cross_entropy", samples=1, class_dim=-1)
    v = torch.randn(G.shape[0])
    with torch.autocast("cpu"):
        solved = G.solve(v, 1.0)
    assert_close(G @ solved + solved, v, rtol=0, atol=1e-3)


def test_a_vocabulary_keeps_its_diagonal():
    model, ids = nn.Sequential(nn.Embedding(9000, 2), nn.Linear(2, 9000)), torch.randint(9000, (4,))
    G, file = curvature.fit(model, [(ids, ids)], "cross_entropy", samples=1), io.BytesIO()
    torch.save(G, file)
    assert file.tell() < 1.1 * 8 * G.shape[0]


def test_a_saved_operator_loads_with_weights_only():
    model, ((x, y),), file = Tagger(), tagger_batches(1), io.BytesIO()
    G = curvature.fit(model, [(x, y)], nn.CrossEntropyLoss(torch.rand(7)), only=["block", "gain"])
    torch.save([G, G.state_dict()], file)
    whole, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    expected = curvature.influence(G, [(x, y)], [(x, y)], 0.1)
    for loaded in whole, curvature.Operator.from_state_dict(state):
        assert torch.equal(
            curvature.influence(loaded, [(x, y)], [(x, y)], 0.1, model=model), expected
        )
    with pytest.raises(ValueError, match="Pass model="):
        curvature.influence(whole, [(x, y)], [(x, y)], 0.1)
    with pytest.raises(ValueError, match="format version is 2"):
        curvature.Operator.from_state_dict(state | {"format_version": 2})


def test_batches_that_can_be_read_only_once():
    class Once:
        def __iter__(self):
            yield from stream

    model, batches = mlp(3, 2), in_batches(torch.randn(6, 3), torch.randn(6, 2), 2, 4)
    expected = dense(curvature.fit(model, batches, SUM, structure="kfac"))
    for given in iter(batches), Once():
        stream = iter(batches)
        assert_close(dense(curvature.fit(model, given, SUM, structure="kfac")), expected)
    for given in iter(batches), Once():
        stream = iter(batches)
        with pytest.raises(ValueError, match="EKFAC reads"):
            curvature.fit(model, given, SUM)


def test_refusals_and_progress(monkeypatch, capsys):
    model, x = mlp(3, 2), torch.randn(2, 3)
    for batches, message in (
        ([], "no example"),
        ([x], "a pair"),
        ([(x, x[:, 0])], "Give them the same"),
        ([(x * math.nan, x[:, :2])], "finite"),
    ):
        with pytest.raises(ValueError, match=message):
            curvature.fit(model, batches, SUM)
    with pytest.raises(ValueError, match="log-probabilities"):
        curvature.fit(model, [(x, torch.arange(2))], "nll")
    assert not capsys.readouterr().err
    monkeypatch.setattr(data, "_QUIET_SECONDS", -1)
    G = curvature.fit(model, [(x, x[:, :2])], SUM)
    assert "Factors: 1 of 1 batches" in capsys.readouterr().err
    with pytest.raises(ValueError, match="singular"):
        G.solve(torch.ones(8), 0)
    for v in torch.ones(7), {"0.weight": torch.ones(2, 3)}:
        with pytest.raises(ValueError, match="v must"):
            G @ v


def on_ranks(rank, size, folder):
    torch.manual_seed(0)
    model, ((x, y),) = Tagger(tags=3), tagger_batches(1)
    first, second, third = in_batches(x, y % 3, 1, 4)
    batches = [first, second, third] if size == 1 else [[first, third], [second], []][rank]
    return [
        dense(curvature.fit(model, batches, "cross_entropy", structure=s, process_group="all"))
        for s in STRUCTURES
    ]


def test_ranks_with_any_share_of_the_data_get_one_operator(tmp_path):
    expected = on_ranks(0, 1, None)
    for matrices in launch(on_ranks, 3, tmp_path):
        assert_close(matrices, expected)
