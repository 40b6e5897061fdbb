"""What version 0.1.0 saved still opens, and training goes on as it did there."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.released.runs import RUNS, SAVED_AT, SETUPS, STEPS, build, build_private, train

FOLDER = Path(__file__).parent / "0.1.0"


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Another device would draw other random numbers."""
    with torch.device("cpu"):
        yield


def assert_goes_on_as_it_did(name, model, optimizer, start=SAVED_AT):
    expected = torch.load(FOLDER / f"{name}.later.pt")
    torch.testing.assert_close(train(model, optimizer, start, STEPS), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("kind", "setup"), RUNS)
def test_an_unchanged_program_resumes(kind, setup):
    model, optimizer = build(kind, setup)
    weights, state = torch.load(FOLDER / f"{kind}-{setup}.pt", weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_goes_on_as_it_did(f"{kind}-{setup}", model, optimizer)


@pytest.mark.parametrize(("kind", "setup"), RUNS)
def test_a_named_update_gives_what_it_gave(kind, setup):
    pair = build(kind, setup, update=SETUPS[setup].get("update", "normalized"))
    assert_goes_on_as_it_did(f"{kind}-{setup}", *pair, start=0)


def load_distributed_checkpoint(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_resumes_once_its_update_is_named(tmp_path):
    shutil.unpack_archive(FOLDER / "KFAC-default.dcp.zip", tmp_path)
    pair = build("KFAC", "default", update="normalized")
    load_distributed_checkpoint(*pair, tmp_path)
    assert_goes_on_as_it_did("KFAC-default", *pair)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_until_then_it_is_refused(kind, tmp_path):
    model, optimizer = build(kind.__name__, "default")
    optimizer.load_state_dict(torch.load(FOLDER / f"{kind.__name__}-default.pt")[1])
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    refusals = dcp.CheckpointException, ValueError
    model, optimizer = build(kind.__name__, "default")
    with pytest.raises(refusals, match=r"Missing key|with update='normalized'"):
        load_distributed_checkpoint(model, optimizer, tmp_path)
    assert optimizer.param_groups[0]["settings"]["update"] == "orthogonal"


def test_an_optimizer_that_was_pickled_whole_resumes():
    pair = torch.load(FOLDER / "KFAC-default.pickle", weights_only=False)
    assert_goes_on_as_it_did("KFAC-default", *pair)


def test_a_privacy_ledger_keeps_its_epsilon():
    pytest.importorskip("dp_accounting")
    state, epsilon = torch.load(FOLDER / "private.pt", weights_only=True)
    _, private = build_private()
    private.load_state_dict(state)
    assert private.epsilon(1e-5) == pytest.approx(epsilon, rel=1e-6)
    private.close()
