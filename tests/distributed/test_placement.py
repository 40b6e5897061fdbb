"""Ranks share curvature only if they train the same weights."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from kfacopt import KFAC
from tests.distributed import scenarios
from tests.distributed.launch import device, launch
from tests.helpers import flat, mlp, train


def trained(seed, rows=slice(None), place="cpu", dtype=torch.float64, wrap=None, hook=None):
    torch.manual_seed(seed)
    inner, x = mlp(4, 4, 4).to(place, dtype), torch.randn(8, 4)[rows].to(place, dtype)
    model = wrap(inner) if wrap else inner
    optimizer = KFAC(model)
    if hook:
        optimizer.register_step_pre_hook(lambda *_: hook(inner))
    train(model, optimizer, [(x, x.sin())] * 4, F.mse_loss)
    return scenarios.snapshot(inner, optimizer)["weights"]


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.div_(2))


def changed_and_read(rank, change, reads):
    """The weights, if rank 0 alone looks at the optimizer after a change, or if none does."""
    torch.manual_seed(0)
    model, x = mlp(4, 4, 4).to(device()), torch.randn(8, 4)[rank::2].to(device())
    model[0].requires_grad_(change != "thaw")
    optimizer, batches = KFAC(model), [(x, x.sin())] * 3
    train(DDP(model), optimizer, batches, F.mse_loss)
    model.requires_grad_()
    if change == "clear":
        optimizer.state.clear()
    if reads and rank == 0:
        optimizer.summary()
        optimizer.state_dict()
    train(DDP(model), optimizer, batches, F.mse_loss)
    return flat(model)


def everything(rank, size, folder):
    found, share = {}, {"rows": slice(rank, None, 2), "place": device()}
    with patch("kfacopt.distributed.placement.PATIENCE", 0.1):
        for name in ["stage", "alone"][: 2 - rank]:
            with pytest.warns(RuntimeWarning, match="keeps its curvature to itself"):
                found[name] = trained(rank, place=device())
        if rank == 0:
            with pytest.warns(RuntimeWarning, match="keeps its curvature to itself"):
                trained(2, place=device())
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="went on alone"):
                trained(2, place=device())
    for change in "thaw", "clear":
        found[change] = [changed_and_read(rank, change, reads) for reads in (False, True)]
    with patch("kfacopt.distributed.placement.PATIENCE", 60):
        found["by hand"] = trained(0, hook=average, **share)
    found["bfloat16"] = trained(0, dtype=torch.bfloat16, wrap=DDP, **share)
    if scenarios.CAN_SHARD:
        found["sharded bfloat16"] = trained(0, dtype=torch.bfloat16, wrap=shard, **share)

    torch.manual_seed(0)
    model = DDP(nn.Sequential(*(nn.Linear(4, 4, False) for _ in range(2))).to(device()))
    optimizer, before = ZeroRedundancyOptimizer(model.parameters(), KFAC, lr=3e-3), flat(model)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        train(model, optimizer, [torch.randn(2, 8, 4).to(device())], F.mse_loss)
    dist.barrier()
    return found | {"refused step": flat(model) - before}


def shard(model):
    return fully_shard(model, mesh=init_device_mesh(device().type, (2,)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(everything, 2, tmp_path_factory.mktemp("ranks"))


def test_stages_and_a_lone_rank_train_as_one_process_does(ranks):
    for rank, found in enumerate(ranks):
        torch.testing.assert_close(found["stage"], trained(rank))
    torch.testing.assert_close(ranks[0]["alone"], trained(0))


def test_ranks_that_average_by_hand_share_their_curvature(ranks):
    for found in ranks:
        torch.testing.assert_close(found["by hand"], trained(0))


def test_ranks_that_divide_the_parameters_are_refused(ranks):
    assert not any(found["refused step"].any() for found in ranks)


@pytest.mark.parametrize("change", ["thaw", "clear"])
def test_one_rank_may_look_at_the_optimizer_after_a_change(ranks, change):
    for found in ranks:
        assert torch.equal(found[change][1], ranks[0][change][0])


def test_ranks_round_alike(ranks):
    for name in ranks[0].keys() & {"bfloat16", "sharded bfloat16"}:
        assert torch.equal(ranks[0][name], ranks[1][name])
        torch.testing.assert_close(ranks[0][name].double(), trained(0), rtol=0, atol=0.02)


def test_data_parallel_on_several_devices_is_warned_of():
    wrapper = nn.DataParallel(mlp(2, 2))
    wrapper.device_ids = [0, 1]
    with pytest.warns(RuntimeWarning, match="DistributedDataParallel"):
        KFAC(wrapper)
