"""Ranks share curvature only if they train the same weights."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from kfacopt import KFAC, curvature, stats
from tests.distributed import scenarios
from tests.distributed.launch import device, launch
from tests.helpers import flat, mlp, train
from tests.privacy.mechanism import private


def trained(
    seed, rows=slice(None), place="cpu", dtype=torch.float64, wrap=None, hook=None, **options
):
    torch.manual_seed(seed)
    inner, x = mlp(4, 4, 4).to(place, dtype), torch.randn(8, 4)[rows].to(place, dtype)
    model = wrap(inner) if wrap else inner
    optimizer = KFAC(model, **options)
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


def batches():
    return [tuple(torch.randn(2, 8, 4, device=device()))]


USES = [
    lambda model, **options: train(model, KFAC(model, **options), batches(), F.mse_loss),
    lambda model, **options: curvature.fit(model, batches(), "mse", **options),
    lambda model, **options: stats.mean_gradient(model, batches(), F.mse_loss, **options),
    lambda model, **options: private(model, **options).step(),
]
"""All that the one rule for ranks serves."""


def everything(rank, size, folder):
    results, share = {}, {"rows": slice(rank, None, 2), "place": device()}
    for name in ["stage", "alone"][: 2 - rank]:
        results[name] = trained(rank, place=device(), process_group="alone")
    for use in USES:
        if rank == 0:  # nothing waits for the other
            with pytest.raises(RuntimeError, match='process_group="all"'):
                use(mlp(4, 4).to(device()))
            use(mlp(4, 4).to(device()), process_group="alone")
        torch.manual_seed(rank)
        with pytest.raises(RuntimeError, match="fingerprint of the weights"):
            use(mlp(4, 4).to(device()), process_group="all")
    for change in "thaw", "clear":
        results[change] = [changed_and_read(rank, change, reads) for reads in (False, True)]
    results["by hand"] = trained(0, hook=average, process_group="all", **share)
    results["bfloat16"] = trained(0, dtype=torch.bfloat16, wrap=DDP, **share)
    if scenarios.CAN_SHARD:
        results["sharded bfloat16"] = trained(0, dtype=torch.bfloat16, wrap=shard, **share)

    torch.manual_seed(0)
    model = DDP(nn.Sequential(*(nn.Linear(4, 4, False) for _ in range(2))).to(device()))
    optimizer, before = ZeroRedundancyOptimizer(model.parameters(), KFAC, lr=3e-3), flat(model)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        train(model, optimizer, [torch.randn(2, 8, 4).to(device())], F.mse_loss)
    dist.barrier()
    return results | {"refused step": flat(model) - before}


def shard(model):
    return fully_shard(model, mesh=init_device_mesh(device().type, (2,)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(everything, 2, tmp_path_factory.mktemp("ranks"))


def test_stages_and_a_lone_rank_train_as_one_process_does(ranks):
    for rank, results in enumerate(ranks):
        torch.testing.assert_close(results["stage"], trained(rank))
    torch.testing.assert_close(ranks[0]["alone"], trained(0))


def test_ranks_that_average_by_hand_share_their_curvature(ranks):
    for results in ranks:
        torch.testing.assert_close(results["by hand"], trained(0))


def test_ranks_that_divide_the_parameters_are_refused(ranks):
    assert not any(results["refused step"].any() for results in ranks)


@pytest.mark.parametrize("change", ["thaw", "clear"])
def test_one_rank_may_look_at_the_optimizer_after_a_change(ranks, change):
    for results in ranks:
        assert torch.equal(results[change][1], ranks[0][change][0])


def test_ranks_round_alike(ranks):
    for name in ranks[0].keys() & {"bfloat16", "sharded bfloat16"}:
        assert torch.equal(ranks[0][name], ranks[1][name])
        torch.testing.assert_close(ranks[0][name].double(), trained(0), rtol=0, atol=0.02)


def test_data_parallel_on_several_devices_is_warned_of():
    wrapper = nn.DataParallel(mlp(2, 2))
    wrapper.device_ids = [0, 1]
    with pytest.warns(RuntimeWarning, match="DistributedDataParallel"):
        KFAC(wrapper)
