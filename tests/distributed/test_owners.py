"""Sharded curvature on four ranks: meshes, memory, checkpoints and faults."""

import copy
import os
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from benchmarks.costs import sharding
from kfacopt import KFAC
from kfacopt.distributed.dtensors import gather_full
from tests.distributed import scenarios
from tests.distributed.launch import device, join, launch
from tests.distributed.scenarios import KINDS
from tests.helpers import INTERVALS, flat, mlp, tagger_batches, token_loss

pytestmark = pytest.mark.skipif(not scenarios.CAN_SHARD, reason="torch cannot shard on a CPU")


def model_for_meshes():
    torch.manual_seed(0)
    body = nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8), nn.LayerNorm(8), nn.Linear(8, 8)
    return nn.Sequential(nn.Embedding(8, 8), *body, nn.Linear(8, 4, bias=False))


def split(model, mesh):
    """Layer 5 stays whole."""
    plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel()}
    plan |= {"3": RowwiseParallel(), "6": ColwiseParallel(output_layouts=Replicate())}
    return parallelize_module(model, mesh, plan)


def sharded(model, mesh):
    for module in model[1], model[3], model:
        fully_shard(module, mesh=mesh)
    return model


@cache
def mesh_of(*shape):
    return init_device_mesh(device().type, shape, mesh_dim_names=("outer", "inner")[: len(shape)])


# What wraps the model, and how many different batches there are.
LAYOUTS = {
    "one process": (lambda model: model, 1),
    "ddp": (DDP, None),
    "fsdp": (lambda model: sharded(model, mesh_of(dist.get_world_size())), None),
    "hsdp": (lambda model: sharded(model, mesh_of(2, 2)), 4),
    "tensor": (lambda model: split(model, mesh_of(4)), 1),
    "two axes": (lambda m: sharded(split(m, mesh_of(2, 2)["inner"]), mesh_of(2, 2)["outer"]), 2),
}
OPTIONS = {
    "default": {},
    "natural": {"update": "natural", "damping": 0.05, "kl_clip": 1e-4},
}
CASES = [
    ("ddp", "EKFAC", "default"),
    ("fsdp", "KFAC", "default"),
    ("hsdp", "EKFAC", "default"),
    ("tensor", "DiagGGN", "default"),
    ("two axes", "KFAC", "default"),
    ("two axes", "EKFAC", "natural"),
]


def build(layout, kind="KFAC", options="default", **more):
    model = model_for_meshes()
    model = model if layout == "one process" else LAYOUTS[layout][0](model.to(device()))
    given = {"loss": "cross_entropy", "curvature": "exact", "lr": 0.01} | INTERVALS
    given |= {"shard": True} if layout == "ddp" or options == "natural" else {}
    return model, KINDS[kind](model, **given | OPTIONS[options] | more)


def train(layout, model, optimizer, steps=slice(None)):
    rank, size = (0, 1) if layout == "one process" else (dist.get_rank(), dist.get_world_size())
    count, place = LAYOUTS[layout][1] or size, next(model.parameters()).device
    for batch in tagger_batches(6, size=7)[steps]:
        x, y = (z[:, :2].tensor_split(count)[rank * count // size].to(place) for z in batch)
        optimizer.zero_grad()
        (token_loss(model(x), y % 4, reduction="sum") * count / 14).backward()
        optimizer.step()
    return torch.cat([gather_full(p).detach().flatten() for p in model.parameters()]).cpu()


@cache
def reference(kind, options="default"):
    return train("one process", *build("one process", kind, options))


def save(folder, model, optimizer):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def resume(folder, layout, kind):
    pair = build(layout, kind)
    loaded = dict(zip("mo", get_state_dict(*pair), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*pair, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    return train(layout, *pair, slice(4, None))


def refusal(action):
    with pytest.raises(ValueError, match=r"part|refused") as error:
        action()
    return str(error.value)


def checkpoints(rank, folder):
    results = {}
    for layout, kind in ("ddp", "EKFAC"), ("fsdp", "KFAC"), ("two axes", "EKFAC"):
        train(layout, *(pair := build(layout, kind)), slice(4))
        save(folder / layout, *pair)
        results[layout] = resume(folder / layout, "fsdp" if layout == "ddp" else "ddp", kind)

    whole = StateDictOptions(full_state_dict=True)
    results["whole"] = copy.deepcopy(get_state_dict(*pair, options=whole))
    model, optimizer = build("ddp")
    train("ddp", model, optimizer, slice(4))
    if rank == 0:
        torch.save(optimizer.state_dict(), folder / "rank 0")
        torch.save(model.module.state_dict(), folder / "weights")
    dist.barrier()
    twin, resumed = build("ddp")
    twin.load_state_dict(model.state_dict())
    with pytest.warns(RuntimeWarning, match="start again"):
        resumed.load_state_dict(torch.load(folder / "rank 0"))
    results["first part"] = train("ddp", twin, resumed, slice(4, None))
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    results["own part"] = train("ddp", twin, resumed, slice(4, None))
    return results


def thawing(layout):
    model, optimizer = build(layout)
    for step, trains in enumerate([False, True, True, False, True, True]):
        model[5].weight.requires_grad_(trains)
        weights = train(layout, model, optimizer, slice(step, step + 1))
    return weights


class Stray(nn.Sequential):
    def forward(self, ids):
        return self[6](F.linear(self[0](ids), self[5].weight))


def awkward_uses(rank, folder):
    """Pairs of weights that should be equal. Refusals are checked here, on every rank."""
    results, flattened = {}, StateDictOptions(flatten_optimizer_state_dict=True)
    with patch("kfacopt.optim.owners._LEAST_SPLIT", 8):
        train("fsdp", *(pair := build("fsdp")), slice(4))
        saved, twin = copy.deepcopy(get_state_dict(*pair, options=flattened)), build("fsdp")
    set_state_dict(*twin, model_state_dict=saved[0], optim_state_dict=saved[1], options=flattened)
    results["flattened"] = [train("fsdp", *x, slice(4, None)) for x in (pair, twin)]
    refusal(lambda: KFAC(pair[0][5]))
    own = pair[1].state_dict()

    model = DDP(model_for_meshes().to(device()), find_unused_parameters=True)
    model.module[1].requires_grad_(False)
    optimizer = KFAC(model, loss="cross_entropy", curvature="exact", shard=True, **INTERVALS)
    train("ddp", model, optimizer, slice(2))
    model.requires_grad_(True)
    train("ddp", model, optimizer, slice(2, 4))
    (twin := build("ddp"))[0].load_state_dict(model.state_dict())
    twin[1].load_state_dict(optimizer.state_dict())
    results["thawed"] = [train("ddp", *x, slice(4, None)) for x in ((model, optimizer), twin)]
    with pytest.raises(ValueError, match=r"damaged|refused"):
        optimizer.load_state_dict(optimizer.state_dict() if rank else {})

    if rank == 0:
        torch.save(own, folder / "shards")
        torch.save(optimizer, folder / "pickled")
    dist.barrier()
    refusal(lambda: pair[1].load_state_dict(torch.load(folder / "shards", weights_only=False)))
    if rank:
        refusal(lambda: torch.load(folder / "pickled", weights_only=False))

    for shard in False, True:
        model = DDP(Stray(*model_for_meshes()).to(device()), find_unused_parameters=True)
        optimizer = KINDS["DiagGGN"](model, loss="cross_entropy", update="natural", shard=shard)
        with pytest.warns(RuntimeWarning, match="AdamW"):
            results.setdefault("on AdamW", []).append(train("ddp", model, optimizer))

    for layout in "one process", "tensor":
        model = LAYOUTS[layout][0](model_for_meshes().to(device())).requires_grad_(False)
        model[4:6].requires_grad_(True)
        group = "alone" if layout == "one process" else None
        optimizer = KFAC(model, loss="cross_entropy", curvature="exact", process_group=group)
        results.setdefault("frozen and split", []).append(train(layout, model, optimizer))
    return results


def with_a_bad_batch(rank):
    """Only the statistics are spoilt, as by an overflow in the extra pass."""
    model, optimizer = build("ddp", curvature="sampled")
    train("ddp", model, optimizer, slice(2))
    spoilt = patch("kfacopt.estimation.hessian.random_signs", lambda like, _: like + torch.nan)
    if rank == 1:
        spoilt.start()
    with pytest.warns(RuntimeWarning, match="not finite"):
        weights = train("ddp", model, optimizer, slice(2, None))
    patch.stopall()
    return weights


def pipeline(rank, size):
    """Two stages, each on two ranks."""
    torch.manual_seed(0)
    stages, data = [mlp(4, 6, 6), mlp(6, 6, 2)], torch.randn(4, 8, 4)
    if size == 1:
        model = nn.Sequential(*stages)
        optimizers = [KFAC(stage) for stage in stages]
        for x in data:
            model.zero_grad()
            F.mse_loss(model(x), x[:, :2]).backward()
            for optimizer in optimizers:
                optimizer.step()
        return list(map(flat, stages))
    mesh, index = mesh_of(2, 2), rank // 2
    model = fully_shard(stages[index].to(device()), mesh=mesh["inner"])
    optimizer = KFAC(model)
    stage = PipelineStage(model, index, 2, device(), group=mesh["outer"].get_group())
    schedule = ScheduleGPipe(stage, 2, F.mse_loss)
    for x in data[:, rank % 2 :: 2].to(device()):
        optimizer.zero_grad()
        schedule.step(target=x[:, :2]) if index else schedule.step(x)
        optimizer.step()
    return torch.cat([gather_full(p).detach().flatten() for p in model.parameters()]).cpu()


class Experts(nn.Module):
    """Each row of the batch is the tokens of one expert, as after an all-to-all."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(8, *x) / 3) for x in ((3, 5), (5, 3)))

    def forward(self, x):
        up, down = (p.to_local() if hasattr(p, "to_local") else p for p in (self.up, self.down))
        return torch.stack([h @ w for h, w in zip(torch.bmm(x, up).tanh(), down, strict=True)])


def expert_parallel(rank, size):
    torch.manual_seed(0)
    model, data = Experts(), torch.randn(4, 8, 6, 3)
    for name, p in list(model.named_parameters()) if size > 1 else ():
        setattr(model, name, nn.Parameter(distribute_tensor(p, mesh_of(4), [Shard(0)])))
    optimizer = KFAC(model)
    for x in data.chunk(size, dim=1)[rank].to(model.up.device):
        optimizer.zero_grad()
        (model(x) - x.sin()).square().sum().backward()
        optimizer.step()
    assert optimizer.summary().shares["whitened"] == 1
    return torch.cat([gather_full(p).detach().flatten() for p in model.parameters()]).cpu()


def built_on_the_meta_device():
    with torch.device("meta"):
        model = sharded(model_for_meshes(), mesh_of(4))
    optimizer = KFAC(model, 0.01, loss="cross_entropy", curvature="exact", **INTERVALS)
    model.to_empty(device=device())
    model.load_state_dict(build("fsdp")[0].state_dict())
    return train("fsdp", model, optimizer)


def on_four(rank, size, folder):
    results = {case: train(case[0], *build(*case)) for case in CASES}
    results["sampled"] = train("tensor", *build("tensor", curvature="sampled"))
    results["shares"] = {
        name: sharding.shares(name, width=16, depth=4) for name in sharding.WRAPPERS
    }
    checks = {"thawing": partial(thawing, "tensor"), "bad batch": partial(with_a_bad_batch, rank)}
    results |= {name: check() for name, check in checks.items()}
    results |= {"experts": expert_parallel(rank, size), "meta": built_on_the_meta_device()}
    results["awkward"] = awkward_uses(rank, folder)
    return results | {"pipeline": pipeline(rank, size)} | checkpoints(rank, folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("owners")


@pytest.fixture(scope="module")
def ranks(folder):
    return launch(on_four, 4, folder)


def assert_alike(ranks, key, expected=None):
    assert all(torch.equal(rank[key], ranks[0][key]) for rank in ranks)
    assert ranks[0][key].isfinite().all()
    if expected is not None:
        torch.testing.assert_close(ranks[0][key], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_every_layout_gives_one_processs_result(ranks, case):
    assert_alike(ranks, case, reference(*case[1:]))


def test_ranks_that_split_a_layer_send_the_same_samples(ranks):
    model, optimizer = build("one process", curvature="sampled")
    # One process draws them from another of its streams.
    with patch.object(type(optimizer._planner.placement), "data_size", 0.5):
        assert_alike(ranks, "sampled", train("one process", model, optimizer))


def test_the_fullest_rank_has_at_most_two_fifths(ranks):
    for rank in ranks:
        assert all(0.1 < share <= 0.4 for shares in rank["shares"].values() for share in shares)


@pytest.mark.parametrize("case", ["flattened", "thawed", "on AdamW", "frozen and split"])
def test_awkward_uses(ranks, case):
    for rank in ranks:
        torch.testing.assert_close(*rank["awkward"][case])


def test_expert_parallelism_gives_one_processs_result(ranks):
    assert_alike(ranks, "experts", expert_parallel(0, 1))


def test_the_optimizer_may_be_built_on_the_meta_device(ranks):
    assert_alike(ranks, "meta", reference("KFAC"))


def test_a_layer_may_be_thawed(ranks):
    assert_alike(ranks, "thawing", thawing("one process"))


def test_statistics_that_one_rank_spoils_are_left_out_by_all(ranks):
    assert_alike(ranks, "bad batch")


def test_a_pipeline_stage_has_its_own_group(ranks):
    for stage, expected in zip((ranks[:2], ranks[2:]), pipeline(0, 1), strict=True):
        assert_alike(stage, "pipeline", expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("layout", "kind"), [("ddp", "EKFAC"), ("fsdp", "KFAC"), ("two axes", "EKFAC")]
)
def test_a_checkpoint_resumes_in_another_layout_or_in_one_process(ranks, folder, layout, kind):
    assert_alike(ranks, layout, reference(kind))
    torch.testing.assert_close(resume(folder / layout, "one process", kind), reference(kind))


def test_a_gathered_checkpoint_is_whole(ranks):
    pair, (weights, state) = build("one process", "EKFAC"), ranks[0]["whole"]
    set_state_dict(*pair, model_state_dict=weights, optim_state_dict=state)
    torch.testing.assert_close(train("one process", *pair, slice(4, None)), reference("EKFAC"))


def test_the_parts_resume_exactly_and_one_alone_resumes_anywhere(ranks, folder):
    assert_alike(ranks, "own part", reference("KFAC"))
    model, optimizer = build("one process")
    model.load_state_dict(torch.load(folder / "weights"))
    with pytest.warns(RuntimeWarning, match="start again"):
        optimizer.load_state_dict(torch.load(folder / "rank 0"))
    assert optimizer.param_groups[0]["step"] == 4
    assert_alike(ranks, "first part", train("one process", model, optimizer, slice(4, None)))


def on_three_until_one_dies(rank, size, folder, saved):
    join(rank, size, folder, timeout=20)
    weights = resume(saved / "fsdp", "fsdp", "KFAC")
    model, optimizer = build("fsdp")
    train("fsdp", model, optimizer, slice(1))
    if rank == 2:
        optimizer.register_step_pre_hook(lambda *_: os._exit(7))
    with pytest.raises(RuntimeError):
        train("fsdp", model, optimizer, slice(1, None))
    return weights


@pytest.mark.skipif(torch.cuda.device_count() >= 3, reason="NCCL's watchdog aborts the survivors")
def test_fewer_ranks_resume_and_a_dead_one_fails_the_others(ranks, folder, tmp_path):
    options = {"joins": False, "exit_codes": [0, 0, 7]}
    for weights in launch(on_three_until_one_dies, 3, tmp_path, folder, **options):
        torch.testing.assert_close(weights, reference("KFAC"))
