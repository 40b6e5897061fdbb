"""Parameters that are swapped or resized, state that is cleared, and models of many parts."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn

from kfacopt import KFAC
from kfacopt.layers import discovery
from tests.helpers import Tagger, flat, mlp, tagger_batches, token_loss, train

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CE = {"loss": "cross_entropy"}


def swap(model, optimizer):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    optimizer.param_groups[0]["params"] = list(model.parameters())


RESETS = {
    "swap": swap,
    "clear": lambda _, optimizer: optimizer.state.clear(),
    "clear each": lambda _, optimizer: [own.clear() for own in optimizer.state.values()],
}


@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("reset", RESETS)
def test_it_goes_on_as_a_new_optimizer_would(kind, reset, steps, given):
    model, batches = Tagger(), tagger_batches(3)
    optimizer = kind(model if given else model.parameters(), skip=model.mix, **CE)
    train(model, optimizer, batches[:steps])
    RESETS[reset](model, optimizer)
    twin = copy.deepcopy(model)
    train(model, optimizer, batches)
    train(twin, kind(twin, skip=twin.mix, **CE), batches)
    assert torch.equal(flat(model), flat(twin))


@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
@pytest.mark.parametrize("reset", RESETS)
def test_a_loop_that_never_tells_the_optimizer(reset, given):
    model = Tagger()
    optimizer = KFAC(model if given else model.parameters(), **CE)
    for _ in range(2):
        RESETS[reset](model, optimizer)
        for x, y in tagger_batches(2):
            token_loss(model(x), y).backward()
            optimizer.step()
            model.zero_grad()
        assert optimizer.state[model.head.weight]["ready"]
        assert optimizer.summary().coverage == KFAC(Tagger()).summary().coverage


def test_a_new_head_of_another_size_starts_afresh():
    body, x = nn.Linear(4, 6), torch.randn(8, 4)
    optimizer = KFAC([{"params": body.parameters()}, {"params": []}])
    for head in nn.Linear(6, 3), nn.Linear(6, 5):
        optimizer.param_groups[1]["params"] = list(head.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            head(body(x)).square().mean().backward()
            optimizer.step()
        assert optimizer.state[head.weight]["ready"]


def test_a_swapped_optimizer_can_be_saved_at_once():
    model = Tagger()
    swap(model, optimizer := KFAC(model))
    assert optimizer.state_dict()["state"].keys() == KFAC(model).state_dict()["state"].keys()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_vocabulary_that_grows(kind, steps, tied):
    model = nn.Sequential(nn.Embedding(7, 4), nn.LayerNorm(4), mlp(4, 4), nn.Linear(4, 7, False))
    if tied:
        model[3].weight = model[0].weight
    optimizer = kind(model, 0.03, **CE)
    train(model, optimizer, tagger_batches(steps))
    model.zero_grad()
    for weight in {model[0].weight, model[3].weight}:  # as resize_token_embeddings does
        weight.data = torch.cat([weight.data, torch.randn(3, 4)])
    x = torch.randint(10, (8, 5))
    losses = train(model, optimizer, [(x, x)] * 20)
    assert losses[-1] < 0.7 * losses[0]
    assert optimizer.summary().coverage == 1


def test_many_parts_are_surveyed_in_linear_time():
    parts = [nn.Linear(2, 2) for _ in range(40)]
    whole = nn.Sequential(*copy.deepcopy(parts))
    optimizer = KFAC(nn.ModuleList(parts).parameters())

    def one_by_one(x):
        for part in parts:
            x = part(x)
        return x

    data = [(torch.randn(4, 2), torch.randint(2, (4,)))]
    with patch.object(discovery, "_layers_of", wraps=discovery._layers_of) as surveyed:
        train(one_by_one, optimizer, data)
    assert surveyed.call_count <= 3 * len(parts)
    train(whole, KFAC(whole), data)
    assert torch.equal(flat(whole), flat(nn.ModuleList(parts)))


def test_a_long_summary_groups_what_repeats():
    blocks = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)) for _ in range(48)]
    lines = repr(KFAC(nn.Sequential(*blocks, nn.Linear(4, 3))).summary()).splitlines()
    assert [line.split("  ")[0] for line in lines[1:5]] == [
        "96 × vectors",
        "48 × *.1",
        "48 × *.2",
        "48",
    ]
    assert "1,920" in lines[2]
    assert lines[5].startswith("Of 4,047 trainable parameters: 90.5% whitened")
