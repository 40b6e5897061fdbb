"""`state_dict`: exact resumption, and refusal of what does not fit."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kfacopt import EKFAC, KFAC
from tests.helpers import Tagger, assert_same_state, flat, mlp, tagger_batches, train

CE = {"loss": "cross_entropy"}


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
@pytest.mark.parametrize("stop", [0, 4, 6])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"max_patches": 8}),
        (torch.float32, {"update": "normalized"}),
        (torch.float32, {"update": "natural", "damping": 0.1}),
        (torch.bfloat16, {"curvature": "empirical"}),
    ],
)
def test_resuming_is_bit_exact(kind, dtype, options, stop, given):
    def build(**more):
        model = Tagger().to(dtype)
        return model, kind(model if given else model.parameters(), **CE, **options, **more)

    batches = tagger_batches(12)
    model, optimizer = build(factor_every=3, eigen_every=5)
    train(model, optimizer, batches[:stop])
    saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, batches[stop:])

    torch.manual_seed(5)
    resumed, second = build(lr=1.0)
    resumed.load_state_dict(saved[0])
    second.load_state_dict(saved[1])
    assert_same_state(second.state_dict(), saved[1])
    train(resumed, second, batches[stop:])
    assert torch.equal(flat(resumed), flat(model))
    assert_same_state(second.state_dict(), optimizer.state_dict())
    held = [v for state in second.state.values() for v in state.values() if torch.is_tensor(v)]
    assert {tensor.dtype for tensor in held} == {torch.float32}


def test_a_copy_of_model_and_optimizer_goes_on_alone(kind):
    model, batches = Tagger(), tagger_batches(8)
    optimizer = kind(model, **CE)
    train(model, optimizer, batches[:3])
    twin, second = copy.deepcopy((model, optimizer))
    copy.copy(optimizer).close()  # which must leave the original its own state
    train(model, optimizer, batches[3:])
    train(twin, second, batches[3:])
    assert torch.equal(flat(twin), flat(model))
    assert_same_state(second.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("update", ["orthogonal", "normalized"])
def test_a_model_that_is_pickled_with_its_hooks_on_goes_on_as_it_would(update):
    model, batches = Tagger(), tagger_batches(6)
    optimizer = KFAC(model, loss="cross_entropy", update=update, factor_every=1)
    train(model, optimizer, batches[:3])
    alone, pair = (pickle.loads(pickle.dumps(x)) for x in (model, (model, optimizer)))
    assert KFAC(alone, update=update).summary().coverage == optimizer.summary().coverage
    train(model, optimizer, batches[3:])
    train(*pair, batches[3:])
    assert torch.equal(flat(pair[0]), flat(model))


def test_a_plain_pickle_holds_each_number_once():
    optimizer = KFAC(mlp(*[32] * 13))
    held = sum(
        x.nbytes for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)
    )
    assert len(pickle.dumps(optimizer.state_dict())) < 1.2 * held
    assert len(pickle.dumps(optimizer)) < 1.5 * held


def test_loading_does_not_alias_the_checkpoint():
    model = Tagger()
    optimizer = KFAC(model)
    saved = through_a_file(optimizer.state_dict())
    optimizer.load_state_dict(saved)
    untouched = copy.deepcopy(saved)
    train(model, optimizer, tagger_batches(2))
    assert_same_state(saved, untouched)


def newer():
    saved = KFAC(mlp(3, 4, 3)).state_dict()
    saved["param_groups"][0]["format_version"] += 1
    return saved


def other_layer_type():
    model = nn.Sequential(nn.Embedding(4, 3), nn.PReLU(4), nn.Linear(4, 3))
    return KFAC(model).state_dict()


def truncated():
    saved = KFAC(mlp(3, 4, 3)).state_dict()
    del saved["state"][2]["input_root"]
    return saved


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda: KFAC(mlp(3, 5, 3)).state_dict(), r"'0.weight' has shape \(5, 3\).*another model"),
        (lambda: KFAC(mlp(3, 4, 3, 3)).state_dict(), r"\[6\] parameters"),
        (other_layer_type, "transposed weight"),
        (truncated, "input_root"),
        (lambda: EKFAC(mlp(3, 4, 3)).state_dict(), "EKFAC"),
        (lambda: KFAC(mlp(3, 5, 3), update="natural").state_dict(), "update='natural'"),
        (lambda: KFAC(mlp(3, 4, 3), loss="mse").state_dict(), "curvature='sampled'"),
        (lambda: KFAC(mlp(3, 4, 3), max_factor_dim=2).state_dict(), "max_factor_dim=2"),
        (newer, "format version is 4"),
    ],
)
def test_what_does_not_fit_is_refused(saved, cause):
    model = mlp(3, 4, 3)
    optimizer = KFAC(model)
    train(model, optimizer, [(torch.randn(5, 3), torch.randint(3, (5,)))])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved())
    assert_same_state(optimizer.state_dict(), before)


def test_a_named_update_refuses_another():
    with pytest.raises(ValueError, match="saved with update='natural'"):
        KFAC(mlp(3, 3), update="orthogonal").load_state_dict(
            KFAC(mlp(3, 3), update="natural").state_dict()
        )


def test_adams_count_starts_again_with_moments_that_were_not_loaded():
    """`torch.distributed.checkpoint` loads only the state that a new optimizer has."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    def step(optimizer):
        optimizer.zero_grad()
        model[1](F.linear(torch.randn(5, 3), *model[0].parameters())).square().sum().backward()
        with pytest.warns(RuntimeWarning, match="no statistics"):
            optimizer.step()

    first = KFAC(model, lr=0.1, update="natural")
    step(first)
    saved = copy.deepcopy(first.state_dict())
    del saved["state"][0]["second_moment"]
    second = KFAC(model, update="natural")
    with pytest.warns(RuntimeWarning, match="its moments start again"):
        second.load_state_dict(saved)
    before = model[0].weight.detach().clone()
    step(second)
    # Adam's first step moves every entry by lr.
    torch.testing.assert_close((model[0].weight - before).abs(), torch.full((3, 3), 0.1))
    assert [second.state[p]["adam_steps"] for p in model[0].parameters()] == [1, 2]
