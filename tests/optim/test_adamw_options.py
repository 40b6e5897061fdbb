"""AdamW's line can be copied, and its run taken over."""

import copy
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.optim import AdamW
from torch.optim.lr_scheduler import OneCycleLR

from kfacopt import KFAC
from tests.helpers import (
    UPDATES,
    Tagger,
    assert_same_weights,
    flat,
    mlp,
    tagger_batches,
    token_loss,
    train,
)


def test_every_argument_is_taken_and_in_its_place():
    ours, theirs = (list(inspect.signature(x).parameters) for x in (KFAC, AdamW))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("where", ["constructor", "group", "later"])
@pytest.mark.parametrize(
    "options",
    [{"betas": (0.5, 0.8)}, {"eps": 1.0}, {"maximize": True}, {"foreach": True, "fused": False}],
    ids=str,
)
def test_adamws_steps_are_torchs(options, where):
    model, batches = Tagger(), tagger_batches(4)
    twin = copy.deepcopy(model)
    for net, build in (model, partial(KFAC, model=model, skip=model)), (twin, AdamW):
        group = {"params": net.parameters()} | (options if where == "group" else {})
        common = {"lr": 0.01, "eps": 1e-8, "weight_decay": 0.1}
        optimizer = build([group], **common | (options if where == "constructor" else {}))
        optimizer.param_groups[0].update(options if where == "later" else {})
        train(net, optimizer, batches)
    assert_same_weights(model, twin, 1e-12)


@pytest.mark.parametrize("update", UPDATES)
def test_maximize_and_beta1_reach_every_update(kind, update):
    model, batches = Tagger(), tagger_batches(3)
    twin, options = copy.deepcopy(model), {"update": update, "curvature": "empirical"}
    optimizer = kind(model, 1e-3, (0.5, 0.999), maximize=True, **options)
    train(model, optimizer, batches, lambda z, y: -token_loss(z, y))
    optimizer = kind(twin, 1e-3, momentum=0.5, **options)
    optimizer.param_groups[0]["betas"] = 0.5, 0.999
    train(twin, optimizer, batches)
    assert_same_weights(model, twin, 1e-10)


@pytest.mark.parametrize("where", ["constructor", "group"])
def test_a_scheduler_may_set_either_name_of_the_momentum(where):
    model, betas = Tagger(), {"betas": (0.5, 0.999)}
    twin = copy.deepcopy(model)
    named = KFAC(model, **betas) if where == "constructor" else None
    named = named or KFAC([{"params": model.parameters(), **betas}], model=model)
    for net, optimizer in (model, named), (twin, KFAC(twin)):
        scheduler = OneCycleLR(optimizer, 0.01, total_steps=8)
        for batch in tagger_batches(4):
            train(net, optimizer, [batch])
            scheduler.step()
    assert torch.equal(flat(model), flat(twin))


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"capturable": True},
        {"differentiable": True},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": -1},
        {"momentum": 0.8, "betas": (0.5, 0.9)},
        {"momentum": 0.9, "betas": (0.5, 0.9)},
    ],
    ids=str,
)
def test_the_rest_is_refused_by_name(options):
    model, name = mlp(2, 2), next(iter(options))
    with pytest.raises(ValueError, match=name):
        KFAC(model, **options)
    with pytest.raises(ValueError, match=name):
        KFAC([{"params": model.parameters(), **options}])


@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
def test_a_run_switches_from_adamw(given):
    model, batches = Tagger(), tagger_batches(6)
    adamw = AdamW(model.parameters(), 0.02, (0.8, 0.9), 1e-6, 0.1, fused=True)
    before = train(model, adamw, batches[:5])
    twin = copy.deepcopy(model)
    optimizer = KFAC(twin if given else twin.parameters())
    optimizer.load_state_dict(adamw.state_dict())
    train(model, adamw, batches[5:6])
    train(twin, optimizer, batches[5:6])
    torch.testing.assert_close(twin.gain, model.gain, rtol=0, atol=1e-12)
    assert optimizer.summary().coverage == KFAC(Tagger()).summary().coverage
    assert train(twin, optimizer, batches[5:6] * 20)[-1] < 0.5 * before[-1]
    KFAC(twin).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (partial(AdamW, amsgrad=True), "amsgrad"),
        (torch.optim.Adamax, "another class"),
        (partial(torch.optim.SGD, lr=1), "another optimizer"),
    ],
)
def test_other_checkpoints_are_refused(build, cause):
    model = Tagger()
    train(model, other := build(model.parameters()), tagger_batches(1))
    with pytest.raises(ValueError, match=cause):
        KFAC(model).load_state_dict(other.state_dict())


@pytest.mark.float32
@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 1e-4), (torch.float16, 1e-5)])
def test_narrow_weights_keep_their_small_steps(kind, dtype, lr):
    model, x, y = mlp(12, 24, 24, 4).to(dtype), torch.randn(48, 12), torch.randint(4, (48,))

    def fall(net, inputs):
        def loss():
            return F.cross_entropy(copy.deepcopy(net).float()(x), y).item()

        before, stream = loss(), torch.get_rng_state()
        optimizer = kind(net, lr, curvature="empirical")
        train(net, optimizer, [(inputs, y)] * 60, lambda z, y: token_loss(z.float(), y))
        assert torch.equal(torch.get_rng_state(), stream)
        return before - loss()

    expected = fall(copy.deepcopy(model).float(), x)
    assert fall(model, x.to(dtype)) == pytest.approx(expected, rel=0.15)
