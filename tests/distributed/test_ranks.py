"""What ranks send, how they fail, and how they resume."""

import copy
import os
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

from kfacopt import KFAC
from kfacopt.distributed.ranks import Ranks
from kfacopt.layers.normalization import SyncBatchNorm
from tests.distributed import scenarios
from tests.distributed.launch import device, join, launch
from tests.distributed.scenarios import KINDS, build_pair, run_steps, snapshot
from tests.helpers import Tagger, flat, mlp, train
from tests.optim.test_resources import Log


def traffic(rank, size):
    model, optimizer = build_pair("KFAC", size, options={"curvature": "sampled"})
    run_steps(model, optimizer, rank, size, slice(1))
    sent = []
    for step in range(1, 5):
        with (
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast,
            patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh,
        ):
            run_steps(model, optimizer, rank, size, slice(step, step + 1), micro_batches=3)
        sent.append(
            [
                [c.args[0].numel() for c in mock.call_args_list]
                for mock in (all_reduce, broadcast, eigh)
            ]
        )
    factors = [v for s in optimizer.state.values() for k, v in s.items() if k.endswith("_factor")]
    return sent, [list(factor.shape) for factor in factors]


def sampled_factor(rank, size):
    """BB for two ranks with the same one sample: of rank 1 if they drew the same vector."""
    torch.manual_seed(0)
    model = DDP(nn.Linear(2, 30).to(device()))
    optimizer = KFAC(model, loss="mse")
    train(model, optimizer, [(torch.ones(1, 2, device=device()), None)], lambda z, _: z.sum())
    return int(torch.linalg.matrix_rank(optimizer.state[model.module.weight]["output_factor"]))


def mismatches(rank, size):
    messages = []
    for different in (
        {"factor_every": 3},
        {"lr": 0.5},
        {"skip": ["head"]},
        {"curvature": "empirical"},
    ):
        model, optimizer = build_pair("KFAC", size, options=different if rank else {})
        before = flat(model)
        with pytest.raises(RuntimeError, match="ranks differ") as error:
            run_steps(model, optimizer, rank, size)
        assert torch.equal(flat(model), before)
        optimizer.close()
        messages.append(str(error.value))
    return messages


def refusals(rank, size):
    flattened = FullyShardedDataParallel(mlp(4, 4, 4), device_id=device())
    messages = []
    for params in flattened, flattened.parameters():
        with pytest.raises(ValueError, match="not supported") as error:
            KFAC(params)
        messages.append(str(error.value))
    return messages


WRAPPERS = {"ddp": None} | ({"fsdp": scenarios.shard} if scenarios.CAN_SHARD else {})
needs_sharding = pytest.mark.skipif(not scenarios.CAN_SHARD, reason="torch cannot shard on a CPU")


def through_dcp(rank, size, folder):
    results = {}
    for kind in KINDS:
        for name, wrap in WRAPPERS.items():
            pair, fresh = (
                build_pair(kind, size, wrap=wrap, options={"curvature": "sampled"})
                for _ in range(2)
            )
            run_steps(*pair, rank, size, slice(3))
            path = f"{folder}/{kind}-{name}"
            options = StateDictOptions(flatten_optimizer_state_dict=kind == "EKFAC")
            saved, loaded = (
                dict(zip("mo", get_state_dict(*one, options=options), strict=True))
                for one in (pair, fresh)
            )
            dcp.save(saved, checkpoint_id=path)
            dcp.load(loaded, checkpoint_id=path)
            set_state_dict(
                *fresh, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
            )
            for one in pair, fresh:
                run_steps(*one, rank, size, slice(3, None))
                one[1].close()
            results[kind, name] = snapshot(*pair), snapshot(*fresh)
    return results


class Peak(Log):
    """The most memory that new tensors held at once, seen beneath any sharding."""

    peak_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if types:
            return NotImplemented
        if func.is_view or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes())
        return result


def largest_under_fsdp(rank, size):
    """The most that `step()` holds at once, in units of the whole model's gradient."""
    model = mlp(*[32] * 41).to(device())
    mesh = init_device_mesh(device().type, (size,))
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    with patch("kfacopt.devices.BATCH_ELEMENTS", 1):
        optimizer = KFAC(model, factor_every=9)
        train(model, optimizer, [torch.randn(2, 4, 32, device=device())], F.mse_loss)
    peaks = []
    for _ in range(7):
        with Peak() as log, patch("kfacopt.preconditioners.exchange.ROUND_ELEMENTS", 1):
            optimizer.step()
        peaks.append(log.peak_bytes)
    # On a busy machine gloo's thread is now and then slow to let go of a finished transfer.
    return min(peaks) / sum(p.numel() * p.element_size() for p in model.parameters())


def adapted_damping(rank, size, shard=False):
    torch.manual_seed(0)
    place = device() if size > 1 else "cpu"
    inner, x = mlp(3, 4, 2).to(place), torch.randn(8, 3).to(place)
    model, x = (DDP(inner) if size > 1 else inner), x[rank::size]
    optimizer = KFAC(
        model, lr=1, loss="mse", curvature="exact", update="natural", damping="auto", shard=shard
    )

    def closure():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :2].sin())
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
    return flat(model), optimizer.param_groups[0]["damping"]


def awkward_fsdp(rank, size):
    """Ordinary uses of FSDP that leave parameters gathered, gradients aside or ranks unequal."""
    results, x = {}, next(scenarios.batches())[0].to(device())
    model, optimizer = build_pair("KFAC", size, wrap=scenarios.shard)
    with torch.no_grad():
        model(x)
    optimizer.load_state_dict(optimizer.state_dict())
    results["coverage after validation"] = optimizer.summary().coverage
    optimizer.close()

    policy = MixedPrecisionPolicy(param_dtype=torch.float32, reduce_dtype=torch.float64)
    for micro_batches in 1, 3:
        wrap = partial(scenarios.shard, mp_policy=policy)
        model, optimizer = build_pair("KFAC", size, wrap=wrap, options=scenarios.EMPIRICAL)
        run_steps(model, optimizer, rank, size, slice(1), micro_batches)
        saved = get_state_dict(model, optimizer)[1]["state"]["head.weight"]
        results[micro_batches] = saved["output_factor"]
        optimizer.close()

    torch.manual_seed(0)
    model = fully_shard(mlp(3, 4, 2).to(device()))
    optimizer = KFAC(model, loss="mse", curvature="exact")
    sequences = torch.randn(2, 2 + rank, 3, device=device())
    train(model, optimizer, [(sequences, sequences[..., :2])], F.mse_loss)
    results["unequal lengths"] = snapshot(model, optimizer)
    optimizer.close()

    options = scenarios.EMPIRICAL if rank else {}
    model, optimizer = build_pair("KFAC", size, wrap=scenarios.shard, options=options)
    with pytest.raises(RuntimeError, match="ranks differ: curvature"):
        model(x)
    optimizer.close()
    return results


def parts_met_in_another_order(rank, size):
    torch.manual_seed(0)
    first, second = (DDP(nn.Linear(3, 3).to(device())) for _ in range(2))
    optimizer = KFAC([*first.parameters(), *second.parameters()])
    x = torch.randn(2, 8, 3, device=device())[rank]
    if rank == 0:
        with torch.no_grad():
            second.module(x)
    model = nn.Sequential(first, second)
    train(lambda x: second(first(x)), optimizer, [(x, x.sin())] * 4, F.mse_loss)
    assert copy.deepcopy((model, optimizer))[1].summary().coverage == 1
    with pytest.raises(RuntimeError, match="Join is not supported"), first.join():
        first(x)
    optimizer.close()
    return flat(model)


def two_ranks(rank, size, folder):
    # The optimizer comes first here, and the group and the wrapper after it.
    inner, optimizer = build_pair("KFAC", 1)
    join(rank, size, folder)
    model = DDP(inner.to(device()))
    run_steps(model, optimizer, rank, size)
    optimizer.close()
    checks = traffic, sampled_factor, mismatches, adapted_damping, parts_met_in_another_order
    if scenarios.CAN_SHARD:
        checks += refusals, largest_under_fsdp, awkward_fsdp
    results = {check.__name__: check(rank, size) for check in checks}
    results["sharded damping"] = adapted_damping(rank, size, shard=True)
    return results | {"late": snapshot(model, optimizer), "dcp": through_dcp(rank, size, folder)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(two_ranks, 2, tmp_path_factory.mktemp("ranks"), joins=False)


def test_the_group_may_come_after_the_optimizer(ranks):
    for rank in ranks:
        torch.testing.assert_close(
            rank["late"]["weights"], scenarios.run("wrapper", "KFAC")["weights"]
        )


def test_only_steps_that_collect_or_decompose_send_anything(ranks):
    (first, collecting, third, decomposing), shapes = ranks[0]["traffic"]
    assert first == third == [[], [], []]
    triangles = sum(g * k * d * (d + 1) // 2 for g, k, d, _ in shapes)
    (reduced,), broadcasts, _ = collecting
    assert triangles < reduced < triangles + 12 * len(shapes)  # a few counts for each layer
    assert not broadcasts
    assert [len(sizes) for sizes in decomposing[:2]] == [2, 2]  # the second says if any failed
    decomposed = [sum(rank["traffic"][0][3][2]) for rank in ranks]
    assert min(decomposed) > 0
    assert sum(decomposed) == sum(g * k * d * d for g, k, d, _ in shapes if d > 1)


def test_ranks_draw_their_own_samples(ranks):
    assert ranks[0]["sampled_factor"] == 2


def test_ranks_that_differ_are_told_how(ranks):
    for rank in ranks:
        causes = [
            "factor_every is 2 on rank 0 and 3 on rank 1",
            "lr of group 0",
            "parameter 11",
            "curvature",
        ]
        for message, cause in zip(rank["mismatches"], causes, strict=True):
            assert cause in message


@needs_sharding
def test_other_kinds_of_sharding_are_refused_by_name(ranks):
    assert [message.split()[0] for message in ranks[0]["refusals"]] == ["FSDP1", "FSDP1"]


@needs_sharding
def test_fsdp_gathers_a_few_layers_at_a_time(ranks):
    assert 0 < ranks[0]["largest_under_fsdp"] <= 20 / 40


@needs_sharding
def test_awkward_uses_of_fsdp(ranks):
    first, second = (rank["awkward_fsdp"] for rank in ranks)
    assert first["coverage after validation"] == KFAC(Tagger()).summary().coverage
    torch.testing.assert_close(first[3], first[1], rtol=0, atol=1e-6)
    torch.testing.assert_close(first["unequal lengths"], second["unequal lengths"], rtol=0, atol=0)


def test_ranks_may_meet_the_parts_in_any_order(ranks):
    assert torch.equal(*(rank["parts_met_in_another_order"] for rank in ranks))


def test_ranks_adapt_one_damping(ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["adapted_damping"], adapted_damping(0, 1))
        torch.testing.assert_close(rank["sharded damping"], adapted_damping(0, 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_distributed_checkpoint_round_trips(ranks, kind, wrapper):
    for rank in ranks:
        torch.testing.assert_close(*rank["dcp"][kind, wrapper], rtol=0, atol=0)


def test_deepspeeds_parameters_are_refused():
    model = Tagger()
    optimizer = KFAC(model)
    # What ZeRO stages 1 and 2 do to an optimizer, and how stage 3 marks a parameter.
    optimizer.param_groups[0]["params"] = [nn.Parameter(flat(model))]
    with pytest.raises(ValueError, match="DeepSpeed"):
        optimizer.step()
    model.head.weight.ds_id = 0
    with pytest.raises(ValueError, match=r"DeepSpeed has partitioned 'head\.weight'"):
        KFAC(model)


def until_a_rank_dies(rank, size, folder):
    join(rank, size, folder, timeout=20)
    pairs = {kind: build_pair(kind, size) for kind in KINDS}
    for model, optimizer in pairs.values():
        run_steps(model, optimizer, rank, size, slice(3))
    if rank == 0:
        torch.save(
            {k: (m.module.state_dict(), o.state_dict()) for k, (m, o) in pairs.items()},
            folder / "last",
        )
    dist.barrier()
    run_steps(model, optimizer, rank, size, slice(3, 4))
    if rank == 2:  # it dies after backward, with the others in the optimizer's own all-reduce
        optimizer.register_step_pre_hook(lambda *_: os._exit(7))
    with pytest.raises(RuntimeError) as error:
        run_steps(model, optimizer, rank, size, slice(4, None))
    return [entry.name for entry in error.traceback]


def resume(rank, size, folder, saved):
    results = {}
    for kind, (weights, state) in torch.load(saved).items():
        model, optimizer = build_pair(kind, size)
        getattr(model, "module", model).load_state_dict(weights)
        optimizer.load_state_dict(state)
        run_steps(model, optimizer, rank, size, slice(3, None))
        results[kind] = snapshot(model, optimizer)["weights"]
    return results


@pytest.mark.skipif(torch.cuda.device_count() >= 3, reason="NCCL's watchdog aborts the survivors")
def test_a_dead_rank_fails_the_others_and_fewer_resume(tmp_path):
    survivors = launch(until_a_rank_dies, 3, tmp_path / "first", joins=False, exit_codes=[0, 0, 7])
    assert all("sum_to_owners" in frames for frames in survivors)
    saved = tmp_path / "first" / "last"
    for results in [resume(0, 1, None, saved), *launch(resume, 2, tmp_path / "second", saved)]:
        for kind, weights in results.items():
            torch.testing.assert_close(weights, scenarios.run("wrapper", kind)["weights"])


def synchronized_norm(rank, size, folder):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
    )
    data = [torch.randn(8, 3) for _ in range(5)]
    if size > 1:
        model = DDP(nn.SyncBatchNorm.convert_sync_batchnorm(model).to(device()))
        data = [x[rank::size].to(device()) for x in data]
    train(model, KFAC(model), [(x, x[:, :2]) for x in data], F.mse_loss)
    return flat(model)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="SyncBatchNorm needs two GPUs")
def test_sync_batch_norm(tmp_path):
    first, second = launch(synchronized_norm, 2, tmp_path)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, synchronized_norm(0, 1, None), rtol=0, atol=1e-6)


def test_sync_batch_norm_normalizes_by_all_ranks_statistics():
    norm, x = nn.SyncBatchNorm(3), torch.randn(8, 3, 2)
    norm.weight.data, norm.bias.data = torch.tensor([2.0, -0.5, 0.0]), torch.randn(3)
    everyones, own = (F.batch_norm(rows, None, None, training=True)[:4] for rows in (x, x[:4]))
    (layer,) = SyncBatchNorm.of("norm", norm)
    (captured,) = layer.capture(x[:4], copy.copy(norm)(x)[:4])
    torch.testing.assert_close(captured, torch.cat([everyones[:, :2], own[:, 2:]], dim=1))


@pytest.mark.parametrize("size", range(2, 12))
def test_jobs_are_divided_evenly(size):
    costs = torch.randint(1, 40, (30,)).square()
    workers = Ranks(None, size, 0).divide(costs.unsqueeze(1).tolist(), fixed={3: 1})
    loads = torch.bincount(torch.tensor(workers), costs, minlength=size)
    assert (len(loads), workers[3]) == (size, 1)
    assert loads.max() - loads.min() <= costs.max()
