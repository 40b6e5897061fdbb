"""However the loop is written, the trajectory is the plain loop's."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.helpers import (
    INTERVALS,
    Tagger,
    assert_same_weights,
    flat,
    mlp,
    tagger_batches,
    token_loss,
    train,
)

OPTIONS = {"loss": "cross_entropy", "lr": 0.01, **INTERVALS}


def backward(model, x, y):
    loss = token_loss(model(x), y)
    loss.backward()
    return loss


def model_zero_grad(model, optimizer, x, y, set_to_none):
    backward(model, x, y)
    optimizer.step()
    model.zero_grad(set_to_none)


def zero_grad_after_forward(model, optimizer, x, y):
    loss = token_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def with_closure(model, optimizer, x, y):
    optimizer.step(lambda: optimizer.zero_grad() or backward(model, x, y))


def with_validation(model, optimizer, x, y):
    optimizer.zero_grad()
    held = model(x.flip(1))
    loss = token_loss(model(x), y)
    with torch.no_grad():
        model(x[:3])
    with torch.inference_mode():
        model(x[:3])
    loss.backward()
    model(x[:2])
    optimizer.step()
    del held


def with_other_gradients(model, optimizer, x, y):
    optimizer.zero_grad()
    kept = []
    handle = model.mix.register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    probe = token_loss(model(x.flip(1)), y)
    handle.remove()
    torch.autograd.grad(probe, kept, retain_graph=True)
    torch.autograd.grad(probe, list(model.parameters()), retain_graph=True)
    probe.backward(inputs=kept)
    token_loss(model(x), y).backward(inputs=list(model.parameters()))
    optimizer.step()


def with_a_skipped_batch(model, optimizer, x, y, set_to_none, factor):
    model.zero_grad(set_to_none)
    (token_loss(model(x.flip(1)), y) * factor).backward()
    model.zero_grad(set_to_none)
    backward(model, x, y)
    optimizer.step()


def with_a_second_go_at_one_graph(model, optimizer, x, y):
    logits = model(x)
    token_loss(logits, y.flip(0)).backward(retain_graph=True)
    optimizer.zero_grad()
    token_loss(logits, y).backward()
    optimizer.step()
    optimizer.zero_grad()


def with_copies(model, optimizer, x, y):
    optimizer.zero_grad()
    file = io.BytesIO()
    torch.save(model, file)
    for other in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        backward(other, x.flip(1), y)
    backward(model, x, y)
    optimizer.step()


def with_checkpointing(model, optimizer, x, y, **options):
    model.run_block = partial(checkpoint, model.block, **{"use_reentrant": False} | options)
    train(model, optimizer, [(x, y)])


def with_the_whole_model_checkpointed(model, optimizer, x, y):
    train(partial(checkpoint, model, use_reentrant=False), optimizer, [(x, y)])


def accumulating(model, optimizer, x, y):
    optimizer.zero_grad()
    for part in slice(3), slice(3, 8):
        (token_loss(model(x[part]), y[part]) * len(x[part]) / 8).backward()
    optimizer.step()


def two_forwards_and_one_backward(model, optimizer, x, y):
    optimizer.zero_grad()
    token_loss(torch.cat([model(x[:4]), model(x[4:])]), y).backward()
    optimizer.step()


LOOPS = {
    "model.zero_grad()": partial(model_zero_grad, set_to_none=True),
    "zeroed in place": partial(model_zero_grad, set_to_none=False),
    "zero_grad after forward": zero_grad_after_forward,
    "closure": with_closure,
    "validation": with_validation,
    "other gradients": with_other_gradients,
    "skipped NaN": partial(with_a_skipped_batch, set_to_none=True, factor=torch.nan),
    "skipped NaN, zeroed in place": partial(
        with_a_skipped_batch, set_to_none=False, factor=torch.nan
    ),
    "skipped batch, zeroed in place": partial(with_a_skipped_batch, set_to_none=False, factor=1),
    "one graph twice": with_a_second_go_at_one_graph,
    "copies": with_copies,
    "checkpointing": with_checkpointing,
    "whole model checkpointed": with_the_whole_model_checkpointed,
}


def assert_plain_trajectory(kind, loop, **options):
    model, batches = Tagger(), tagger_batches(7)
    plain = copy.deepcopy(model)
    train(plain, kind(plain, **OPTIONS | options), batches)
    optimizer, start = kind(model, **OPTIONS | options), flat(model)
    for x, y in batches:
        loop(model, optimizer, x, y)
    assert optimizer.state[model.head.weight]["collections"] == 4
    assert (flat(model) != start).float().mean() > 0.9
    assert_same_weights(model, plain)


@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("loop", LOOPS)
def test_loop(kind, loop, curvature):
    assert_plain_trajectory(kind, LOOPS[loop], curvature=curvature)


@pytest.mark.parametrize("update", ["normalized", "natural"])
@pytest.mark.parametrize("curvature", ["empirical", "exact"])
@pytest.mark.parametrize("loop", [accumulating, two_forwards_and_one_backward])
def test_split_batches(kind, loop, curvature, update):
    assert_plain_trajectory(kind, loop, curvature=curvature, update=update, damping=0.05)


SELECTIVE = {
    "context_fn": partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
}


@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, SELECTIVE], ids=["reentrant", "selective"]
)
def test_checkpointing_that_allows_one_backward(kind, options):
    def loop(model, *args):
        model.block[2].inplace = False  # a selective checkpoint forbids changing what it caches
        with_checkpointing(model, *args, **options)

    assert_plain_trajectory(kind, loop, curvature="empirical")
    model = Tagger()
    before = flat(model)
    with pytest.raises(RuntimeError, match='use_reentrant=False, or pass curvature="empirical"'):
        loop(model, kind(model, **OPTIONS), *tagger_batches(1)[0])
    assert torch.equal(flat(model), before)


def test_a_reentrant_first_block_is_not_silently_dropped(kind):
    model = mlp(3, 4, 3)
    model.forward = lambda x: model[2](checkpoint(model[0], x.requires_grad_(), use_reentrant=True))
    with pytest.raises(RuntimeError, match="reentrant checkpoint of '0'"):
        train(model, kind(model, **OPTIONS), [(torch.randn(5, 3), torch.randint(3, (5,)))])


@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("form", ["parameters", "named", "groups", "moved"])
def test_ways_to_build_it(kind, form, curvature):
    model, batches = Tagger().float().double(), tagger_batches(7)
    plain = copy.deepcopy(model)
    train(plain, kind(plain, curvature=curvature, **OPTIONS), batches)
    params = {
        "parameters": model.parameters(),
        "named": model.named_parameters(),
        "groups": [{"params": [p for p in model.parameters() if p.dim() == d]} for d in (1, 2, 3)],
        "moved": model.float() if form == "moved" else None,
    }[form]
    optimizer = kind(params, curvature=curvature, **OPTIONS)
    train(model.double(), optimizer, batches)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("curvature", ["empirical", "exact"])
def test_two_optimizers_on_one_model(kind, curvature):
    model, batches = Tagger(), tagger_batches(7)
    plain, head = copy.deepcopy(model), set(model.head.parameters())
    train(plain, kind(plain, curvature=curvature, **OPTIONS), batches)
    parts = [[p for p in model.parameters() if (p in head) == side] for side in (True, False)]
    optimizers = [kind(part, curvature=curvature, **OPTIONS) for part in parts]
    for x, y in batches:
        model.zero_grad()
        backward(model, x, y)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, plain)


@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
def test_a_gans_critic_learns_nothing_from_the_generators_turn(kind, curvature):
    def run(freeze_critic):
        torch.manual_seed(0)
        generator, critic = mlp(2, 4, 3), mlp(3, 4, 1)
        for_generator = kind(generator, curvature="empirical", **INTERVALS)
        for_critic = kind(critic, loss="bce_with_logits", curvature=curvature, **INTERVALS)
        for _ in range(6):
            real, fake = torch.randn(8, 3), generator(torch.randn(8, 2))
            for_critic.zero_grad()
            F.softplus(-critic(real)).mean().backward()
            F.softplus(critic(fake.detach())).mean().backward()
            for_critic.step()
            critic.requires_grad_(not freeze_critic)
            for_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            for_generator.step()
            critic.requires_grad_(True)
        return nn.ModuleList([generator, critic])

    assert_same_weights(run(freeze_critic=False), run(freeze_critic=True))


def test_a_gradient_penalty_keeps_its_gradient(kind):
    model = mlp(3, 4, 1)
    twin, x = copy.deepcopy(model), torch.randn(5, 3, requires_grad=True)
    optimizer = kind(model, loss="mse")
    for net in model, twin:
        y = net(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.square().mean() + slope.square().mean()).backward()
    optimizer.step()
    torch.testing.assert_close(*([p.grad for p in net.parameters()] for net in (model, twin)))
