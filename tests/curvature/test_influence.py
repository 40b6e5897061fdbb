"""Influence scores from Hugging Face's batches, and each option, against dense algebra."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from benchmarks import models
from benchmarks.memory import peak_bytes
from kfacopt import curvature
from kfacopt.curvature.data import in_order
from kfacopt.diagnostics import diagnose
from tests import oracles
from tests.curvature.test_operator import dense, trainable
from tests.helpers import mlp
from tests.zoo import Net


def problem(loss="cross_entropy", count=30):
    model, x, y = mlp(4, 6, 3), torch.randn(count, 4), torch.randint(3, (count,))
    model = nn.Sequential(model, nn.LogSoftmax(1)) if loss == "nll" else model
    batches = list(zip(x.split(8), y.split(8), strict=True))
    rows = oracles.jacobian(F.cross_entropy(model(x), y, reduction="none"), trainable(model))
    return curvature.fit(model, batches, loss), batches, x, y, rows


@pytest.mark.parametrize("max_bytes", [1, 3000, 2**30])
def test_the_default_damping_top_k_and_self_influence(max_bytes):
    G, batches, _, _, rows = problem()
    damping = dense(G).diag().mean() / 10
    expected = rows @ torch.linalg.solve(dense(G) + damping * torch.eye(G.shape[0]), rows.T)
    assert_close(curvature.influence(G, batches, iter(batches), max_bytes=max_bytes), expected)
    assert_close(curvature.self_influence(G, batches, max_bytes=max_bytes), expected.diag())
    best = curvature.influence(G, batches, batches, top_k=11, max_bytes=max_bytes)
    assert_close((best.values, best.indices), tuple(expected.topk(11)))


def test_a_measure_takes_the_place_of_the_querys_loss():
    G, batches, x, _, rows = problem()
    asked = oracles.jacobian(G.model(x[:8])[:, 0], trainable(G.model))
    scores = curvature.influence(G, batches, batches[:1], 0.1, measure=lambda z, _: z[:, 0])
    assert_close(scores, asked @ G.solve(rows.T, 0.1))
    with pytest.raises(ValueError, match="one number for each"):
        curvature.influence(G, batches, batches, measure=F.cross_entropy)


@pytest.mark.parametrize("loss", ["cross_entropy", "nll"])
@pytest.mark.parametrize("queries", [1, 2, 8], ids="{} queries".format)
def test_refining_reaches_the_true_solve_and_gains_on_the_way(queries, loss):
    G, batches, x, y, rows = problem(loss)
    ggn = oracles.ggn(G.model(x), lambda z: F.cross_entropy(z, y), trainable(G.model))
    expected = rows[:queries] @ torch.linalg.solve(ggn + 0.01 * torch.eye(len(ggn)), rows.T)
    asked = [(x[:queries], y[:queries])]
    scores = [curvature.influence(G, batches, asked, 0.01, refine=n) for n in (0, 3, 99)]
    assert (scores[1] - expected).norm() < (scores[0] - expected).norm() / 2
    assert_close(scores[2], expected, rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_refining_takes_checkpoints_and_sparse_gradients():
    model = Net(
        lambda m, x: checkpoint(m.head, m.table(x), use_reentrant=False),
        table=nn.Embedding(5, 2, sparse=True),
        head=mlp(2, 3, 3),
    )
    x, y = torch.randint(5, (6,)), torch.randint(3, (6,))
    G = curvature.fit(model, [(x, y)], "cross_entropy")
    scores = curvature.influence(G, [(x, y)], [(x[:1], y[:1])], 0.1, refine=40)
    model.table.sparse = False
    logits, parameters = model.head(model.table(x)), trainable(model)
    rows = oracles.jacobian(F.cross_entropy(logits, y, reduction="none"), parameters)
    ggn = oracles.ggn(logits, lambda z: F.cross_entropy(z, y), parameters)
    expected = rows[:1] @ torch.linalg.solve(ggn + 0.1 * torch.eye(len(ggn)), rows.T)
    assert_close(scores, expected, rtol=0, atol=1e-5)


def test_a_column_is_its_examples_place_in_the_data_set():
    G, batches, x, y, _ = problem()
    dataset, expected = TensorDataset(x, y), curvature.influence(G, batches, batches)
    by_batches = BatchSampler(RandomSampler(dataset), 7, drop_last=False)
    for options in (
        {"batch_size": 7, "shuffle": True, "drop_last": True},
        {"batch_sampler": by_batches},
    ):
        loader = DataLoader(dataset, **options)
        assert_close(curvature.influence(G, loader, loader), expected)
        assert_close(curvature.self_influence(G, loader), expected.diag())
    with pytest.raises(ValueError, match="shuffle=False"):
        curvature.influence(
            G, DataLoader(dataset, 7, sampler=SubsetRandomSampler(range(20))), batches
        )


def test_a_shuffle_is_not_missed_behind_a_progress_bar_or_in_a_few_picks():
    G, batches, x, y, _ = problem()
    dataset, tqdm = TensorDataset(x, y), pytest.importorskip("tqdm").tqdm
    shown = tqdm(DataLoader(dataset, 7, shuffle=True), disable=True)
    assert_close(curvature.self_influence(G, shown), curvature.self_influence(G, batches))
    whole = DataLoader(dataset, None, sampler=BatchSampler(RandomSampler(dataset), 30, False))
    for loader in whole, *[DataLoader(dataset, 7, sampler=SubsetRandomSampler([3, 7]))] * 8:
        with pytest.raises(ValueError, match="shuffle=False"):
            curvature.self_influence(G, loader)
    for options in {"sampler": iter(range(30))}, {"batch_sampler": iter([[0, 1]])}:
        with pytest.raises(ValueError, match="runs only once"):
            curvature.self_influence(G, DataLoader(dataset, **options))
    assert in_order(DataLoader(dataset, 7, num_workers=1, in_order=False)).in_order


@pytest.mark.parametrize("options", [{"max_bytes": 1}, {"refine": 2}])
def test_batches_that_change_between_readings_are_refused(options):
    G, batches, *_ = problem()
    with pytest.raises(ValueError, match="read several times"):
        curvature.influence(G, iter(batches), batches, **options)

    class Shuffled:
        def __iter__(self):
            return (batches[n] for n in torch.randperm(len(batches)))

    with pytest.raises(ValueError, match="read several times"):
        curvature.influence(G, Shuffled(), batches, max_bytes=1)


@pytest.mark.parametrize("refine", [0, 2])
def test_memory_stays_within_max_bytes_and_does_not_follow_the_training_set(refine):
    def peak(examples):
        train, options = batches[:1] * examples, {"top_k": 5, "refine": refine, "max_bytes": limit}
        return peak_bytes(
            lambda: curvature.influence(G, train, batches, **options), torch.device("cpu")
        )

    model, limit = mlp(64, 128, 2), 2**23
    batches = [
        (torch.randn(10, 64), torch.randint(2, (10,))) for _ in range(14 - 11 * bool(refine))
    ]
    G = curvature.fit(model, batches, "cross_entropy")
    assert limit / 2 < peak(10) == peak(2) < limit


def test_stacked_experts_have_a_kronecker_form():
    model = nn.Sequential(models.Experts(4, 3, 3), nn.Linear(4, 2))
    x, y, up = torch.randn(1, 4), torch.zeros(1, 2), model[0].up
    # For one token and one output, each expert's block is exactly one Kronecker product.
    model.append(nn.Linear(2, 1).requires_grad_(False))
    exact = oracles.ggn(model(x), lambda z: z.square().mean(), [up])
    experts = torch.block_diag(*[torch.ones(up[0].numel(), up[0].numel())] * 3)
    for structure in "kfac", "ekfac":
        G = curvature.fit(model, [(x, y[:, :1])], "mse", structure=structure, only=[up])
        assert_close(dense(G), exact * experts)


def tiny(name, **options):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 12, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    bert = hf.BertConfig(**sizes, intermediate_size=8, **options)
    experts = {"intermediate_size": 4, "num_key_value_heads": 2, "num_local_experts": 3}
    t5 = {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    kind, config = {
        "causal": (hf.GPT2LMHeadModel, hf.GPT2Config(**sizes, n_positions=12)),
        "experts": (
            hf.MixtralForCausalLM,
            hf.MixtralConfig(**sizes, **experts, experts_implementation="eager"),
        ),
        "masked": (hf.BertForMaskedLM, bert),
        "tokens": (hf.BertForTokenClassification, bert),
        "sequences": (hf.BertForSequenceClassification, bert),
        "translation": (hf.T5ForConditionalGeneration, hf.T5Config(**sizes, **t5)),
    }[name]
    return hf, kind(config).eval()


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("causal", 12),
        ("experts", 12),
        ("masked", 12),
        ("translation", 12),
        ("tokens", 5),
        ("sequences", 3),
        ("sequences", 1),
    ],
)
def test_a_hugging_face_batch_is_scored_by_the_models_own_loss(name, labels):
    hf, model = tiny(name, num_labels=labels)
    ids, mask = torch.randint(1, 12, (3, 5)), torch.arange(5) < torch.tensor([[5], [3], [4]])
    targets = (ids % labels).masked_fill(~mask, -100)
    if name == "sequences":
        targets = torch.randn(3) if labels == 1 else targets[:, 0]
    batch = hf.BatchEncoding({"input_ids": ids, "attention_mask": mask.long(), "labels": targets})
    loss = "mse" if labels == 1 else "cross_entropy"
    G, own = curvature.fit(model, [batch], loss, samples=1), model(**batch).loss
    grads = torch.autograd.grad(own, trainable(model), materialize_grads=True)
    mean = torch.cat([grad.flatten() for grad in grads])
    scores = curvature.influence(G, [batch], [batch], 0.1)
    assert_close(scores.mean(), mean @ G.solve(mean, 0.1), rtol=1e-4, atol=0)
    if name in ("experts", "translation"):  # a diagnosis needs each layer's rows by sample
        with pytest.raises(RuntimeError, match="first axis"):
            diagnose(model, [batch], loss, samples=1)
    else:
        assert diagnose(model, [batch], loss, samples=1).total["loss"] == pytest.approx(own.item())
    if name == "experts":
        stacks = [x for x in G.state_dict()["blocks"] if "experts" in x["names"][0]]
        assert [len(block["bases"][0]) for block in stacks] == [3, 3]


def test_a_causal_models_own_labels_are_shifted_in_a_pair_too():
    (_, model), ids = tiny("causal"), torch.randint(12, (4, 6))
    shifted = [({"input_ids": ids}, F.pad(ids[:, 1:], (0, 1), value=-100))]
    G = curvature.fit(model, shifted, "cross_entropy", samples=1)
    expected = curvature.influence(G, shifted, shifted)
    assert_close(curvature.influence(G, [(ids, ids)], [({"input_ids": ids}, ids)]), expected)
    assert not torch.allclose(curvature.influence(G, shifted, shifted, refine=2), expected)


class Bigrams(nn.Embedding):
    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])
        return {"logits": logits, "loss": loss}


def test_a_loss_in_a_plain_dict_shows_the_shift_even_for_a_lone_token():
    model, texts = Bigrams(7, 7), [torch.randint(7, (1, 1)), torch.randint(7, (3, 4))]
    shifted = [({"input_ids": ids}, F.pad(ids[:, 1:], (0, 1), value=-100)) for ids in texts]
    G = curvature.fit(model, shifted[1:], "cross_entropy")
    scores = curvature.self_influence(G, [{"input_ids": ids, "labels": ids} for ids in texts])
    assert_close(scores, curvature.self_influence(G, shifted))
