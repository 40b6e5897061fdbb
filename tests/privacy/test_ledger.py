"""The ledger counts every step once, and follows the weights."""

import copy
import io
import json
import math
import pickle
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from tests import zoo
from tests.helpers import mlp
from tests.privacy.mechanism import SIZES, private, run, saved, spent, step_on


def test_the_ledger_counts_every_step_once_across_resumes_and_rollbacks():
    model = mlp(3, 2)
    optimizer = private(model, **SIZES)
    assert optimizer.epsilon(1e-5) == 0
    run(optimizer, model, 20)
    checkpoint = saved(optimizer)
    run(optimizer, model, 10)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.epsilon(1e-5) == spent((0.1, 2, 30))
    optimizer.close()

    inner = torch.optim.SGD(model.parameters(), lr=0)
    inner.load_state_dict(checkpoint)
    resumed = private(model, inner, **SIZES | {"noise_multiplier": 3})
    run(resumed, model, 5)
    resumed.load_state_dict(checkpoint)
    assert resumed.epsilon(1e-5) == pytest.approx(spent((0.1, 2, 30), (0.1, 3, 5)))

    resumed.close()
    resumed = private(model, inner, **SIZES)
    assert resumed.epsilon(1e-5) == pytest.approx(spent((0.1, 2, 30), (0.1, 3, 5)))

    with pytest.raises(ValueError, match="no privacy ledger"):
        resumed.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    group = checkpoint["param_groups"][0]
    group["privacy_ledger"] = group["privacy_ledger"].replace('version": 1', 'version": 2')
    with pytest.raises(ValueError, match="Upgrade"):
        resumed.load_state_dict(checkpoint)


def test_clipping_alone_protects_nothing():
    model = mlp(3, 2)
    step_on(optimizer := private(model), model, zoo.noise(3))
    assert optimizer.epsilon(1e-5) == math.inf


def test_the_ledger_stays_with_the_weights():
    model = mlp(3, 2)
    run(optimizer := private(model, **SIZES), model, 10)
    optimizer.close()
    for again in model, copy.deepcopy(model), nn.Sequential(model[0], nn.Linear(2, 2)):
        optimizer = private(again, torch.optim.Adam(again.parameters()), **SIZES)
        assert optimizer.epsilon(1e-5) == spent((0.1, 2, 10))
        optimizer.close()
    earlier, optimizer = private(model, **SIZES), private(model, **SIZES)
    optimizer.reset_ledger()
    earlier.close()  # as the garbage collector may do at any time
    run(optimizer, model, 3)
    assert optimizer.epsilon(1e-5) == spent((0.1, 2, 3))


def test_the_ledger_outlasts_merging_an_adapter():
    base = mlp(3, 4, 2)
    for total in 5, 10:
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
        run(optimizer := private(model, **SIZES), model, 5)
        assert optimizer.epsilon(1e-5) == spent((0.1, 2, total))
        optimizer.close()
        base = model.merge_and_unload()


def test_a_model_that_was_pickled_whole_keeps_its_ledger():
    model, old = mlp(3, 2), mlp(3, 2)
    run(optimizer := private(model, **SIZES), model, 4)
    torch.save(model, file := io.BytesIO())
    # Version 0.2.0 left the ledger's text on the modules.
    old[0]._kfacopt_privacy_ledger = saved(optimizer)["param_groups"][0]["privacy_ledger"]
    for loaded in torch.load(io.BytesIO(file.getvalue()), weights_only=False), old:
        assert private(loaded, **SIZES).epsilon(1e-5) == spent((0.1, 2, 4))


def test_a_pickle_of_the_wrapped_optimizer_has_every_step():
    model = mlp(3, 2)
    run(
        optimizer := private(model, inner := torch.optim.SGD(model.parameters()), **SIZES), model, 3
    )
    resumed = private(mlp(3, 2), **SIZES)
    resumed.load_state_dict(pickle.loads(pickle.dumps(inner)).state_dict())
    assert resumed.epsilon(1e-5) == optimizer.epsilon(1e-5) > 0


def test_the_ledger_hinders_no_export_and_lies_on_weights_alone():
    model = mlp(3, 4, 2)
    run(optimizer := private(model, **SIZES), model, 3)
    optimizer.close()
    assert torch.equal(torch.jit.script(model)(torch.ones(3)), model(torch.ones(3)))
    assert private(nn.Sequential(nn.Linear(3, 2), model[1]), **SIZES).epsilon(1e-5) == 0


def test_the_wrapped_optimizers_own_checkpoint_has_every_step():
    model = mlp(3, 2)
    optimizer = private(model, inner := torch.optim.SGD(model.parameters(), 0.1), **SIZES)
    for total in 3, 6:
        run(optimizer, model, 3)
        if total == 6:
            optimizer.close()
        resumed = private(mlp(3, 2), **SIZES)
        resumed.load_state_dict(saved(inner))
        assert resumed.epsilon(1e-5) == spent((0.1, 2, total))


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("inner", [torch.optim.Adam, torch.optim.SGD])
def test_a_distributed_checkpoint_adds_no_step(inner, flatten, tmp_path):
    def start():
        model = mlp(3, 2)
        return model, private(model, inner(model.parameters(), 0.1), **SIZES)

    def state(pair):
        return dict(zip("mo", get_state_dict(*pair, options=options), strict=True))

    first, second, options = (
        start(),
        start(),
        StateDictOptions(flatten_optimizer_state_dict=flatten),
    )
    run(first[1], first[0], 5)
    first[1].noise_multiplier = 3
    dcp.save(state(first), checkpoint_id=tmp_path)
    dcp.load(loaded := state(second), checkpoint_id=tmp_path)
    set_state_dict(
        *second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    for key, moments in saved(first[1])["state"].items():
        torch.testing.assert_close(saved(second[1])["state"][key], moments)
    for model, optimizer in first, second:
        run(optimizer, model, 2)
        assert optimizer.epsilon(1e-5) == spent((0.1, 2, 5), (0.1, 3, 2))


def test_an_empty_step_at_a_rate_of_zero_has_noise_and_counts():
    model = mlp(3, 2)
    optimizer = private(model, **SIZES | {"expected_batch_size": 1e-12})
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in optimizer.loader(torch.ones(20, 3), 3):
        optimizer.step()
        assert model[0].weight.grad.all()
        optimizer.zero_grad(set_to_none=False)
    (entry,) = json.loads(saved(optimizer)["param_groups"][0]["privacy_ledger"])["entries"]
    assert entry[-2:] == [True, 3]


@pytest.mark.parametrize("bound", [0.5, {"0": 0.5, "": 2.0}])
def test_a_resume_keeps_what_was_assigned(bound):
    optimizer = private(mlp(3, 4, 2), **SIZES)
    untouched = saved(optimizer)
    optimizer.noise_multiplier, optimizer.max_norm = 4, bound
    for _ in range(2):  # what was loaded is saved again
        checkpoint, optimizer = saved(optimizer), private(mlp(3, 4, 2), **SIZES)
        optimizer.load_state_dict(checkpoint)
        assert (optimizer.noise_multiplier, optimizer.max_norm) == (4, bound)
    optimizer = private(mlp(3, 4, 2), **SIZES | {"noise_multiplier": 7})
    optimizer.load_state_dict(untouched)
    assert optimizer.noise_multiplier == 7


def test_no_step_of_a_noise_schedule_reads_or_writes_the_whole_ledger():
    model = mlp(3, 2)
    run(optimizer := private(model, **SIZES), model, 1)
    with (
        patch("kfacopt.privacy.ledger.json", None),
        patch("collections.Counter.__ior__", None),
    ):
        for optimizer.noise_multiplier in range(3, 7):
            run(optimizer, model, 1)
    assert optimizer.epsilon(1e-5) == spent(*((0.1, noise, 1) for noise in range(2, 7)))
