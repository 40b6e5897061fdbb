"""A checkpoint with one entry missing, misshapen or not finite is refused with nothing changed,
or is harmless.
"""

import copy
import math
import random
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from kfacopt import KFAC
from tests.helpers import UPDATES, Tagger, assert_same_state, flat, tagger_batches, train

GONE = object()


def places(value, path=()):
    yield from [path] if path else []
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def damaged_forms(value):
    forms = [GONE, None, "text"]
    if torch.is_tensor(value):
        forms += [value.flatten()[1:], value[None], value.bfloat16()]
        for entry in math.nan, math.inf:
            forms.append(value.flatten().index_fill(0, torch.tensor(0), entry).view_as(value))
    elif isinstance(value, bool):
        forms += [not value]
    elif isinstance(value, int | float):
        forms += [math.nan, math.inf, [value]]
    return forms


@pytest.mark.float32
@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
@pytest.mark.parametrize("update", UPDATES)
def test_any_one_damage(kind, update, given, all_cases):
    def build(model):
        options = {"update": update, "loss": "cross_entropy", "damping": 0.1, "factor_every": 2}
        return kind(model if given else model.parameters(), skip=model.mix, **options)

    model, batches, chance = Tagger(), tagger_batches(5), random.Random(f"{kind}{update}{given}")
    train(model, first := build(model), batches[:3])
    saved, refusals = first.state_dict(), 0
    first.close()
    # By kind of entry, or most would fall on the many that are alike.
    kinds = {}
    for path in places(saved):
        kinds.setdefault(tuple(x for x in path if isinstance(x, str)), []).append(path)
    chosen = [chance.choice(paths) for paths in [*kinds.values()] * (2 if all_cases else 1)]
    for *parents, key in chosen:
        broken = holder = copy.deepcopy(saved)
        for parent in parents:
            holder = holder[parent]
        holder[key] = form = chance.choice(damaged_forms(holder[key]))
        if key == "adapts_damping" and form is True:
            continue  # a run could have written that, and its step would ask for a closure
        if form is GONE:
            del holder[key]
        optimizer = build(twin := copy.deepcopy(model))
        before = copy.deepcopy(optimizer.state_dict())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(start again|starts afresh)")
            try:
                optimizer.load_state_dict(broken)
            except ValueError as error:
                assert "Cannot load the checkpoint" in str(error)  # noqa: PT017
                assert_same_state(optimizer.state_dict(), before)
                refusals += 1
            else:
                train(twin, optimizer, batches[3:])
                assert (flat(twin) - flat(model)).abs().max() < 0.2, (parents, key, form)
        optimizer.close()
    assert len(chosen) / 3 < refusals < len(chosen)


def test_curvature_without_its_layout_is_refused():
    saved = (optimizer := KFAC(nn.Linear(2, 2))).state_dict()
    del saved["state"][0]["layout"]
    with pytest.raises(ValueError, match="no layout"):
        optimizer.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_rate_that_a_scheduler_took_below_zero_is_no_damage():
    first, second = KFAC(nn.Linear(2, 2)), KFAC(nn.Linear(2, 2))
    cycle = torch.optim.lr_scheduler.OneCycleLR(first, 0.01, 20, anneal_strategy="linear")
    for _ in range(20):
        cycle.step()
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["lr"] == first.param_groups[0]["lr"] < 0


@pytest.mark.parametrize("place", [0, 1])
def test_an_empty_group_anywhere(place):
    def build(model):
        groups = [{"params": model.parameters()}]
        groups.insert(place, {"params": []})
        return KFAC(groups, model=model)

    model, batches = Tagger(), tagger_batches(6)
    train(model, first := build(model), batches[:3])
    model.zero_grad()
    second = build(twin := copy.deepcopy(model))
    set_optimizer_state_dict(twin, second, get_optimizer_state_dict(model, first))
    train(model, first, batches[3:])
    train(twin, second, batches[3:])
    assert torch.equal(flat(twin), flat(model))
