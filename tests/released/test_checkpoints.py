"""What each release saved still opens, and training goes on as it did there."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from kfacopt import curvature
from tests.released.runs import RUNS, SAVED_AT, SETUPS, STEPS, build, build_private, train

FIRST, SECOND = RELEASES = [Path(__file__).parent / version for version in ("0.1.0", "0.2.0")]
SAVED = [(x, *run) for x in RELEASES for run in RUNS if x == FIRST or run[1] == "default"]

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Another device would draw other random numbers."""
    with torch.device("cpu"):
        yield


def assert_goes_on_as_it_did(folder, name, model, optimizer, start=SAVED_AT):
    expected = torch.load(folder / f"{name}.later.pt")
    torch.testing.assert_close(train(model, optimizer, start, STEPS), expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("folder", "kind", "setup"), SAVED)
def test_an_unchanged_program_resumes(folder, kind, setup):
    model, optimizer = build(kind, setup)
    weights, state = torch.load(folder / f"{kind}-{setup}.pt", weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert_goes_on_as_it_did(folder, f"{kind}-{setup}", model, optimizer)


@pytest.mark.parametrize(("kind", "setup"), RUNS)
def test_a_named_update_gives_what_it_gave(kind, setup):
    pair = build(kind, setup, update=SETUPS[setup].get("update", "normalized"))
    assert_goes_on_as_it_did(FIRST, f"{kind}-{setup}", *pair, start=0)


def load_distributed_checkpoint(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": state}
    dcp.load(saved, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_release
def test_a_distributed_checkpoint_resumes_once_its_update_is_named(folder, tmp_path):
    shutil.unpack_archive(folder / "KFAC-default.dcp.zip", tmp_path)
    pair = build("KFAC", "default", update="normalized" if folder == FIRST else None)
    load_distributed_checkpoint(*pair, tmp_path)
    assert_goes_on_as_it_did(folder, "KFAC-default", *pair)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_until_then_it_is_refused(kind, tmp_path):
    model, optimizer = build(kind.__name__, "default")
    optimizer.load_state_dict(torch.load(FIRST / f"{kind.__name__}-default.pt")[1])
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=tmp_path)
    refusals = dcp.CheckpointException, ValueError
    model, optimizer = build(kind.__name__, "default")
    with pytest.raises(refusals, match=r"Missing key|with update='normalized'"):
        load_distributed_checkpoint(model, optimizer, tmp_path)
    assert optimizer.param_groups[0]["settings"]["update"] == "orthogonal"


@each_release
def test_an_optimizer_that_was_pickled_whole_resumes(folder):
    pair = torch.load(folder / "KFAC-default.pickle", weights_only=False)
    assert_goes_on_as_it_did(folder, "KFAC-default", *pair)


@each_release
def test_a_privacy_ledger_keeps_its_epsilon(folder):
    pytest.importorskip("dp_accounting")
    state, epsilon = torch.load(folder / "private.pt", weights_only=True)
    _, private = build_private()
    private.load_state_dict(state)
    assert private.epsilon(1e-5) == pytest.approx(epsilon, rel=1e-6)
    private.close()


def test_a_curvature_operator_keeps_its_product():
    whole, state, product = torch.load(SECOND / "operator.pt", weights_only=True)
    for operator in whole, curvature.Operator.from_state_dict(state):
        torch.testing.assert_close(operator @ torch.ones(len(product)), product)
