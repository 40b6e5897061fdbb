"""`backward` and `stats` give what a loop over the examples does."""

import logging
import random

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from benchmarks.features import families
from kfacopt import stats
from kfacopt.devices import CPU
from tests import zoo
from tests.optim.test_resources import Log
from tests.privacy.mechanism import clipped, gradient_rows, private, step_on


def stock(name):
    inner = families.build("gpt2" if name == "prompt tuning" else name).eval()
    if name == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        inner = peft.get_peft_model(inner, config).eval()
    if name == "swin":
        return zoo.Net(lambda m, x: m.inner(x).logits, inner=inner), torch.randn(5, 3, 16, 16)

    def run(m, ids):
        more = {"decoder_input_ids": ids[:, :3]} if name in ("t5", "bart") else {}
        return m.inner(input_ids=ids, attention_mask=ids != 0, **more).logits

    ids = torch.randint(2, 100, (5, 7))
    ids[1, 5:] = ids[3, 4:] = 0
    return zoo.Net(run, inner=inner), ids


STOCK = ["t5", "bart", "opt", "mixtral", "deberta-v2", "swin", "prompt tuning"]


def check(model, x, tolerance, with_stats=False):
    rows = gradient_rows(model, x)
    expected, optimizer = clipped(rows.values(), 0.1), private(model)
    for _ in range(2):
        assert (step_on(optimizer, model, x) - expected).norm() < tolerance * expected.norm()
    optimizer.close()
    if with_stats:
        check_stats(model, x, rows, tolerance)


def check_stats(model, x, rows, tolerance):
    for backward in torch.Tensor.backward, stats.backward_loss:
        with stats.collect(model, gradients := stats.SampleGradients()):
            backward(zoo.losses_of(model(x)).sum())
        whole = torch.cat(list(rows.values()), dim=1)
        assert (gradients.flat() - whole).norm() < tolerance * whole.norm()


@pytest.mark.parametrize("case", zoo.EXACT)
def test_which_models_run_under_vmap(case, caplog):
    with caplog.at_level(logging.INFO, "kfacopt"):
        check(*zoo.EXACT[case](), 1e-5 if case in zoo.HUGGING_FACE else 1e-9)
    assert ("in a loop" in caplog.text) == (case in ("checkpointed", "lstm")), caplog.text


@pytest.mark.parametrize("case", zoo.UNFACTORED)
def test_models_whose_rows_are_not_examples(case):
    check(*zoo.UNFACTORED[case](), 1e-9, with_stats=case != "positions as a factor")


@pytest.mark.float32
@pytest.mark.parametrize("name", STOCK)
def test_stock_models(name):
    check(*stock(name), 1e-3, with_stats=True)


@pytest.mark.float32
def test_stock_outputs_and_their_own_loss_give_per_sample_gradients():
    model, ids = families.build("opt").eval(), torch.randint(2, 100, (3, 5))
    with stats.collect(model, gradients := stats.SampleGradients()):
        model(input_ids=ids, labels=ids, output_hidden_states=True).loss.backward()
    alone = torch.autograd.grad(model(input_ids=ids[1:2], labels=ids[1:2]).loss, model.parameters())
    assert_close(3 * gradients.flat()[1], torch.cat([x.flatten() for x in alone]))


def test_a_loss_that_bypasses_the_outputs_is_refused():
    model, x = zoo.UNFACTORED["flattened"]()
    for backward in torch.Tensor.backward, stats.backward_loss:
        with stats.collect(model, stats.SampleNorms()), pytest.raises(RuntimeError):
            backward(model(x).sum() + model.f.weight.square().sum())


def test_a_random_module_keeps_the_masks_that_it_drew():
    core = nn.LSTM(2, 3, num_layers=2, dropout=0.3, batch_first=True)
    model, x = zoo.Net(lambda m, x: m.f(x)[0], f=core), zoo.noise(5, 2)
    with stats.collect(model, gradients := stats.SampleGradients()):
        zoo.losses_of(model(x)).sum().backward()
    assert_close(gradients.flat().sum(0), torch.cat([p.grad.flatten() for p in model.parameters()]))


@pytest.mark.parametrize(
    "noisy",
    [
        lambda h: F.dropout(h),
        lambda h: h + torch.randn_like(h),
        lambda h: h * (torch.rand(len(h), 1) + 0.5).floor(),
        lambda h: h * random.random(),
        lambda h: h + torch.randint(9, (len(h), 1)),
        lambda h: h * F.gumbel_softmax(h),
        lambda h: F.scaled_dot_product_attention(*[h[:, :, None]] * 3, dropout_p=0.5),
    ],
)
def test_randomness_is_no_mixing(noisy):
    model = zoo.Net(lambda m, x: noisy(m.f(x.flatten(0, 1)).view(len(x), -1)), f=nn.Linear(3, 5))
    x = torch.randn(9, 2, 3)
    with stats.collect(model, gradients := stats.SampleGradients()):
        zoo.losses_of(model(x)).sum().backward()
    assert_close(gradients.result()["f.weight"].sum(0), model.f.weight.grad)
    assert 0 < step_on(private(model), model, x).norm() <= 0.9


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_iterates_once_in_each_step_whatever_the_batch(norm):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(norm(nn.Linear(6, 5)), nn.Tanh(), nn.Linear(5, 2))

    model, plain, x = build(), build(), zoo.noise(6)
    optimizer = private(model)
    for batch in x, x[:0], x[:3]:
        plain.train()(x)
        actual = step_on(optimizer, model, batch)
        assert_close(model.state_dict(), plain.state_dict())
    assert_close(actual, clipped(gradient_rows(plain.eval(), x[:3]).values(), 0.1))
    optimizer.close()
    with stats.collect(model, gradients := stats.SampleGradients()):
        zoo.losses_of(model(x)).sum().backward()
    plain.train()(x)
    assert_close(model.state_dict(), plain.state_dict())
    assert_close(gradients.flat(), torch.cat(list(gradient_rows(plain.eval(), x).values()), 1))


def test_time_first_outputs_of_a_frozen_layer_have_a_row_for_each_sample():
    parts = {"core": nn.GRU(6, 4).requires_grad_(False), "f": nn.Linear(4, 2)}
    model, x = zoo.Net(lambda m, x: m.f(m.core(x)[0]), **parts), torch.randn(9, 4, 6)
    with stats.collect(model, gradients := stats.SampleGradients()):
        model(x).sin().sum().backward()
    (expected,) = torch.autograd.grad(model(x[:, 2:3]).sin().sum(), model.f.weight)
    assert len(gradients.flat()) == 4
    assert_close(gradients.result()["f.weight"][2], expected)


@pytest.mark.parametrize("case", ["mlp", "lenet", "tied", "encoder", "lstm", "functional head"])
def test_whitening_is_the_same_under_vmap_and_in_a_loop(case):
    model, x = (zoo.EXACT | zoo.UNFACTORED)[case]()
    optimizer = private(model, whiten=[x.flip(0)], loss="mse")
    mapped = step_on(optimizer, model, x)
    next(model.parameters()).register_hook(torch.clone)  # which vmap cannot run
    assert_close(step_on(optimizer, model, x), mapped)


@pytest.mark.parametrize("physical_batch_size", [None, 3])
def test_augmentations_of_one_example_are_clipped_together(physical_batch_size):
    model, x = zoo.lenet(), zoo.noise(1, 28, 28)
    views = zoo.Net(lambda m, x: m.f(torch.cat([x, x.flip(3)])).view(1, -1), f=model)
    expected = clipped(gradient_rows(views, x).values(), 0.1)
    optimizer = private(model, physical_batch_size=physical_batch_size)
    assert_close(step_on(optimizer, views, x), expected)


def test_examples_may_take_different_branches_and_their_own_dropout():
    model, x = nn.Linear(3, 2), torch.randn(9, 3)
    optimizer = private(model)
    losses = optimizer.backward(lambda v: model(v).sum() if v.sum() > 0 else -model(v).sum(), x)
    assert_close(losses, model(x).sum(1) * x.sum(1).sign())
    losses = optimizer.backward(lambda v: F.dropout(model(0 * v).expand(50, 2)).sum(), x)
    assert len(losses.unique()) > 5


def test_inputs_by_keyword():
    class Keyed(nn.Linear):
        def forward(self, features, scale):
            return super().forward(features * scale)

    model, y = Keyed(3, 2), torch.randn(4, 2)
    inputs = {"features": torch.randn(4, 3), "scale": torch.rand(4, 1)}
    loss, _ = stats.mean_gradient(model, [(inputs, y)], nn.MSELoss())
    assert_close(loss, F.mse_loss(model(**inputs), y))
    private(model, whiten=[(inputs, y)], loss="mse").close()


@pytest.mark.parametrize("case", ["computed table", "hook on a weight", "hook on an activation"])
def test_what_vmap_would_get_wrong(case):
    def run(m, ids):
        h = F.embedding(ids, 2 * m.f.weight, padding_idx=0)
        if case == "hook on an activation" and h.requires_grad:
            h.register_hook(torch.neg)
        return h

    model = zoo.Net(run, f=nn.Embedding(3, 2))
    if case == "hook on a weight":
        model.f.weight.register_hook(lambda grad: grad * torch.tensor([1, 0]))
    check(model, zoo.ids(size=3), 1e-9)


def test_reentrant_checkpointing_is_refused():
    build, message = zoo.INEXACT["reentrant checkpoint"]
    model, x = build()
    model.f.requires_grad_(False).register_forward_hook(lambda m, x, y: y.requires_grad_())
    with pytest.raises(RuntimeError, match=message):
        step_on(private(model), model, x)


class Peak(Log):
    """The most memory that tensors held at once."""

    peak_bytes = 0

    def note(self, tensor):
        super().note(tensor)
        self.storages = {key: size for key, size in self.storages.items() if not key.expired()}
        self.peak_bytes = max(self.peak_bytes, self.live_bytes())


USES = {
    "a tied head": lambda m, ids: m.table(ids) @ m.table.weight.T,
    "a weight made of small ones": lambda m, ids: F.linear(m.table(ids), m.up @ m.down),
    "a weight used at every position": lambda m, ids: sum(
        (m.table(ids)[:, n] @ (m.table.weight * n).T).tanh() for n in range(4)
    ),
    "on a branch that the first example misses": lambda m, ids: (
        m.table(ids) @ m.table.weight.T if ids[0, 0] > 0 else m.table(ids)
    ),
    "beside attention": lambda m, ids: m.attention(*[m.table(ids.repeat(1, 16))] * 3)[0],
    "in a loop": lambda m, ids: m.table(ids) @ m.table.weight.T * ids[0, 0].item(),
}


@pytest.mark.parametrize("use", USES)
def test_memory_stays_within_the_budget_however_a_weight_is_used(use, monkeypatch):
    budget, ids = 2**20, torch.randint(1, 1000, (96, 4))
    monkeypatch.setattr(
        "kfacopt.privacy.gradients.traits", lambda _: CPU._replace(example_elements=budget)
    )
    halves = {"up": nn.Parameter(torch.randn(1000, 2)), "down": nn.Parameter(torch.randn(2, 40))}
    model = zoo.Net(USES[use], table=nn.Embedding(1000, 40), **halves)
    model.attention = nn.MultiheadAttention(40, 10, batch_first=True)
    ids[0, 0] = 0
    expected = clipped(gradient_rows(model, ids).values(), 0.1)
    with Peak() as log:
        assert_close(step_on(private(model), model, ids), expected)
    # All the examples' gradients of the table would be 3.7 budgets.
    assert log.peak_bytes < 1.5 * 8 * budget
