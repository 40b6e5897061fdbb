"""What each release saved still opens, with its momentum, moments and factors, and trains on."""

import copy
import pickle
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

import kfacopt
from kfacopt import KFAC, curvature
from kfacopt.estimation.factor import Structure
from kfacopt.optim import migrate
from tests.helpers import assert_same_state, flat
from tests.released.runs import (
    RUNS,
    SAVED_AT,
    SETUPS,
    STEPS,
    build,
    build_least_squares,
    build_private,
    train,
)

RELEASES = [Path(__file__).parent / version for version in ("0.1.0", "0.2.0", "0.3.0")]
FIRST, SECOND, THIRD = RELEASES
SAVED = [(x, *run) for x in RELEASES for run in RUNS if x == FIRST or run[1] == "default"]
KEPT = "momentum", "input_factor", "output_factor", "scales", "diagonal"

each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    """Another device would draw other random numbers."""
    with torch.device("cpu"):
        yield


def loaded(folder, kind="KFAC", setup="default", **options):
    """The model and the optimizer of an unchanged program that has resumed, and what it loaded."""
    model, optimizer = build(kind, setup, **options)
    weights, saved = torch.load(folder / f"{kind}-{setup}.pt", weights_only=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(saved)
    return model, optimizer, saved


@torch.no_grad()
def loss(model):
    ids = torch.randint(5, (512, 6), generator=torch.Generator().manual_seed(0))
    return F.cross_entropy(model(ids).mT, (ids + ids.roll(1, 1)) % 5)


@pytest.mark.parametrize(("folder", "kind", "setup"), SAVED)
def test_an_unchanged_program_resumes(folder, kind, setup):
    model, optimizer, saved = loaded(folder, kind, setup)
    now = optimizer.state_dict()
    assert now["param_groups"][0]["format_version"] == migrate.FORMAT_VERSION
    assert now["param_groups"][0]["step"] == SAVED_AT
    for key, old in saved["state"].items():
        new = now["state"][key]
        names = ("momentum", "second_moment") if new["adam_steps"] else KEPT
        for name in old.keys() & names:
            assert torch.equal(new[name], old[name]), (key, name)
    before = loss(model)
    train(model, optimizer, SAVED_AT, STEPS)
    assert loss(model) < before
    twin = build(kind, setup)[1]
    twin.load_state_dict(optimizer.state_dict())
    assert_same_state(twin.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(("folder", "kind", "setup"), SAVED)
def test_it_resumes_alike_without_the_model(folder, kind, setup):
    model, optimizer, saved = loaded(folder, kind, setup)
    twin = copy.deepcopy(model)
    bare = getattr(kfacopt, kind)(twin.parameters(), 0.01, **SETUPS[setup])
    bare.load_state_dict(saved)
    ends = [train(*pair, SAVED_AT, SAVED_AT + 4) for pair in ((model, optimizer), (twin, bare))]
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize(("kind", "setup"), RUNS)
def test_a_named_update_goes_on(kind, setup):
    update = SETUPS[setup].get("update", "normalized")
    model, optimizer, _ = loaded(FIRST, kind, setup, update=update)
    before, weights = loss(model), train(model, optimizer, SAVED_AT, STEPS)
    assert loss(model) < before
    if update == "natural":  # whose arithmetic is the textbook's in every release
        expected = torch.load(FIRST / f"{kind}-{setup}.later.pt")
        torch.testing.assert_close(weights, expected, atol=1e-4, rtol=0)


def test_a_norm_that_had_curvature_takes_no_leap_on_adamw():
    model, optimizer, _ = loaded(FIRST)
    before = flat(model.body[0])
    train(model, optimizer, SAVED_AT, SAVED_AT + 1)
    assert 0 < (flat(model.body[0]) - before).abs().max() < 0.015


def test_a_natural_run_is_refused_by_another_update():
    _, saved = torch.load(FIRST / "KFAC-natural.pt")
    with pytest.raises(ValueError, match="saved with update='natural'"):
        build("KFAC", "default")[1].load_state_dict(saved)


@pytest.mark.parametrize(("old", "new"), [(1, 3), (3, 1), (2, 3), (3, 2), (11, 2), (2, 11)])
def test_a_factor_keeps_what_its_new_blocks_can_hold(old, new):
    def in_blocks(matrix, side):
        padded = F.pad(matrix, (0, side.blocks * side.width - 11) * 2)
        spans = [slice(i * side.width, (i + 1) * side.width) for i in range(side.blocks)]
        return torch.stack([padded[span, span] for span in spans]).unsqueeze(0)

    factor = in_blocks(torch.randn(11, 11), Structure(11, old))
    expected = in_blocks(torch.block_diag(*factor[0])[:11, :11], Structure(11, new))
    assert torch.equal(migrate._recut(factor, Structure(11, new)), expected)


def assert_resumes_as_the_state_dict_does(folder, model, state):
    optimizer = KFAC(model, 0.01, loss="cross_entropy")
    optimizer.load_state_dict(state)
    expected = train(*loaded(folder)[:2], SAVED_AT, STEPS)
    assert torch.equal(train(model, optimizer, SAVED_AT, STEPS), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_release
def test_a_distributed_checkpoint_opens_as_one_file(folder, tmp_path):
    shutil.unpack_archive(folder / "KFAC-default.dcp.zip", tmp_path)
    model, optimizer = build("KFAC", "default")
    target = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    refusal = pytest.raises(dcp.CheckpointException, match="Missing key")
    with nullcontext() if folder == THIRD else refusal:
        dcp.load(target, checkpoint_id=tmp_path)
    optimizer.close()
    dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
    saved = torch.load(tmp_path / "whole.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    assert_resumes_as_the_state_dict_does(folder, model, saved["optimizer"])


@each_release
def test_an_optimizer_that_was_pickled_whole_opens(folder):
    load = partial(torch.load, weights_only=False) if folder == THIRD else kfacopt.load_old_pickle
    model, old = load(folder / "KFAC-default.pickle")
    assert_resumes_as_the_state_dict_does(folder, model, old.state_dict())


def test_torch_load_of_such_a_pickle_names_the_way():
    with pytest.raises(pickle.UnpicklingError, match="load_old_pickle"):
        torch.load(SECOND / "KFAC-default.pickle", weights_only=False)


@each_release
def test_a_privacy_ledger_keeps_its_epsilon(folder):
    pytest.importorskip("dp_accounting")
    state, epsilon = torch.load(folder / "private.pt", weights_only=True)
    _, private = build_private()
    private.load_state_dict(state)
    assert private.epsilon(1e-5) == pytest.approx(epsilon, rel=1e-6)
    private.close()


@pytest.mark.parametrize("folder", [SECOND, THIRD], ids=lambda folder: folder.name)
def test_a_curvature_operator_keeps_its_product(folder):
    whole, state, product = torch.load(folder / "operator.pt", weights_only=True)
    for operator in whole, curvature.Operator.from_state_dict(state):
        torch.testing.assert_close(operator @ torch.ones(len(product)), product)


def test_gauss_newton_goes_on_as_it_did():
    weights, state, later = torch.load(THIRD / "gauss_newton.pt", weights_only=True)
    model, optimizer, residuals = build_least_squares()
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    optimizer.step(residuals)
    torch.testing.assert_close(flat(model), later, atol=1e-6, rtol=0)
