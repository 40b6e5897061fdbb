"""Ways to train on several ranks. Run with one rank and no wrapper, each is its own reference."""

import contextlib
from functools import partial
from itertools import cycle, pairwise, product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.distributed.dtensors import gather_full
from tests.distributed.launch import device
from tests.helpers import INTERVALS, Adapted, Tagger, mlp, tagger_batches, token_loss

KINDS = {kind.__name__: kind for kind in (KFAC, EKFAC, DiagGGN)}
STEPS = 6
TAGS = 3
"""Few, as exact curvature takes a pass for each at each position."""


class Branching(Tagger):
    """Has a layer that only samples starting with token 0 use."""

    def __init__(self):
        super().__init__(TAGS)
        self.rare = nn.Linear(TAGS, TAGS)

    def forward(self, ids):
        logits, rows = super().forward(ids), ids[:, 0] == 0
        return logits.index_put((rows,), self.rare(logits[rows])) if rows.any() else logits


class OneLayer(nn.Embedding):
    def __init__(self):
        super().__init__(7, 7)


class Attending(Tagger):
    """Has attention, a tied head, and checkpointing."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
        self.head.weight = self.tokens.weight

    def run_block(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


class Thrifty(Tagger):
    """Has adapters, and a table of rare rows. Its hidden layers count as a large model's."""

    def __init__(self):
        super().__init__(TAGS)
        self.tokens, self.block = nn.Embedding(99, 6), nn.Sequential(self.block, Adapted(6, 6))
        self.wide = mlp(6, 20, 20, 6)

    def run_block(self, x):
        return self.wide(self.block(x))


class Routed(nn.Module):
    """A GRU, then experts, of which one meets a single rank and one meets none."""

    def __init__(self):
        super().__init__()
        self.gru, self.experts = nn.GRU(6, 6, batch_first=True), nn.Parameter(torch.randn(4, 6, 6))
        self.bare = nn.Parameter(torch.randn(6, 6))

    def forward(self, x, first):
        experts = torch.where(first == 0, 3, first % 2)
        return self.gru(x @ self.bare)[0] @ self.experts[experts]


class Mixture(Tagger):
    def __init__(self):
        super().__init__(TAGS)
        self.block = Routed()

    def forward(self, ids):
        x = self.mix((self.tokens(ids) + self.positions(torch.arange(5).to(ids))).mT).mT.tanh()
        return self.head(self.block(x, ids[:, 0]) * self.gain)


def shard(model, group=None, **options):
    mesh = DeviceMesh.from_group(group or dist.group.WORLD, device().type)
    for module in model.block, model.mix, model:
        fully_shard(module, mesh=mesh, **options)
    return model


def compiled_ddp(model, group):
    torch.compiler.reset()
    return torch.compile(DDP(model), backend="aot_eager")


def ddp(**options):
    return lambda model, group: DDP(model, process_group=group, **options)


EMPIRICAL, NATURAL = {"curvature": "empirical"}, {"update": "natural", "damping": 0.05}
NORMALIZED, SHARD = {"update": "normalized"}, {"shard": True}
SCENARIOS = {
    "wrapper": {},
    "inner module": {"given": "inner", "options": EMPIRICAL},
    "parameters": {"given": "parameters", "options": EMPIRICAL},
    "normalized": {"options": NORMALIZED},
    "natural": {"options": NATURAL | {"kl_clip": 1e-4}},
    "natural, empirical": {"options": NATURAL | EMPIRICAL},
    "no_sync": {"micro_batches": 2},
    "static_graph": {"wrap": ddp(static_graph=True), "given": "parameters"},
    "bucket view": {
        "wrap": ddp(gradient_as_bucket_view=True),
        "set_to_none": False,
        "overflow": True,
    },
    "a layer on one rank": {"build": Branching, "wrap": ddp(find_unused_parameters=True)},
    "empty batch": {"empty": True, "options": NATURAL},
    "empty batch, empirical": {"empty": True, "options": EMPIRICAL},
    "more ranks than layers": {"build": OneLayer, "options": {"max_factor_dim": 7}},
    "no curvature": {"build": OneLayer, "given": "inner"},
    "overflow on one rank": {"overflow": True, "options": EMPIRICAL},
    "failed decomposition": {"fails": True, "options": EMPIRICAL},
    "default intervals": {"first_step": 31, "options": {"factor_every": None, "eigen_every": None}},
    "earned sizes": {"build": Thrifty, "empty": True},
    "fsdp, earned sizes": {"wrap": shard, "build": Thrifty, "options": EMPIRICAL},
    "experts": {"build": Mixture},
    "fsdp, experts": {"wrap": shard, "build": Mixture, "options": EMPIRICAL},
    "owners": {"options": SHARD, "micro_batches": 2, "empty": True},
    "owners, parameters": {"options": SHARD | EMPIRICAL, "given": "parameters", "build": Mixture},
    "owners, normalized": {"options": SHARD | NORMALIZED},
    "owners, natural": {"options": SHARD | NATURAL | {"kl_clip": 1e-4}},
    "owners, earned sizes": {"options": SHARD, "build": Thrifty},
    "owners, a layer on one rank": {
        "options": SHARD,
        "build": Branching,
        "wrap": ddp(find_unused_parameters=True),
    },
    "owners, more ranks than layers": {"build": OneLayer, "options": SHARD | {"max_factor_dim": 7}},
    "owners, overflow": {"overflow": True, "options": SHARD | EMPIRICAL},
    "owners, failed decomposition": {"fails": True, "options": SHARD | EMPIRICAL},
    "fsdp, shard=False": {"wrap": shard, "build": Thrifty, "options": {"shard": False}},
    "fsdp, natural, owners": {"wrap": shard, "options": SHARD | NATURAL | {"kl_clip": 1e-4}},
    "fsdp, normalized, owners": {"wrap": shard, "options": SHARD | NORMALIZED},
    "compiled": {"wrap": compiled_ddp},
    "compiled, empirical": {"wrap": compiled_ddp, "options": EMPIRICAL, "given": "inner"},
    "fsdp": {"wrap": shard, "options": EMPIRICAL, "micro_batches": 2},
    "fsdp, normalized": {"wrap": shard, "options": NORMALIZED},
    "fsdp, natural": {"wrap": shard, "options": NATURAL | {"kl_clip": 1e-4}, "empty": True},
    "fsdp, attention": {
        "wrap": shard,
        "build": Attending,
        "given": "parameters",
        "options": EMPIRICAL,
    },
}


# In torch 2.6, fully_shard itself fails on a CPU.
CAN_SHARD = torch.__version__ >= "2.7" or torch.cuda.device_count() >= 3
SCENARIOS = {name: x for name, x in SCENARIOS.items() if CAN_SHARD or x.get("wrap") is not shard}
IN_A_GROUP = ["wrapper", "inner module", "parameters", "no curvature", *["fsdp"] * CAN_SHARD]


def own_rows(rank, size, empty=False):
    """Uneven shares of a batch of 8."""
    edges = {1: [0, 8], 2: [0, 3, 8], 3: [0, 1, 4, 8]}[size]
    if empty and size > 1:
        edges[1] = 0
    return slice(*list(pairwise(edges))[rank])


def tagger():
    return Tagger(TAGS)


def build_pair(kind, size, group=None, build=tagger, wrap=None, given="wrapper", options=None):
    torch.manual_seed(0)
    inner = build().to(device()) if size > 1 else build()
    model = (wrap or ddp())(inner, group) if size > 1 else inner
    params = {"wrapper": model, "inner": inner, "parameters": model.parameters()}[given]
    settings = (
        {"loss": "cross_entropy", "curvature": "exact", "lr": 0.01} | INTERVALS | (options or {})
    )
    return model, KINDS[kind](params, **settings)


def batches():
    for x, y in tagger_batches(STEPS):
        # Two samples take the rare branch, and both fall to the last rank.
        x[:, 0] = torch.tensor([1, 2, 3, 4, 5, 6, 0, 0])
        yield x, y % TAGS


def run_steps(
    model,
    optimizer,
    rank,
    size,
    steps=slice(None),
    micro_batches=1,
    empty=False,
    overflow=False,
    set_to_none=True,
    fails=False,
    first_step=None,
):
    if first_step is not None:
        optimizer.param_groups[0]["step"] = first_step
    place = next(model.parameters()).device
    scaler = torch.amp.GradScaler(place.type, enabled=overflow)
    for step, (x, y) in list(enumerate(batches()))[steps]:
        x, y = (tensor[own_rows(rank, size, empty)].to(place) for tensor in (x, y))
        for factor in [torch.inf if rank == 0 else 1, 1] if overflow and step == 2 else [1]:
            parts = list(
                zip(x.tensor_split(micro_batches), y.tensor_split(micro_batches), strict=True)
            )
            for index, (inputs, targets) in enumerate(parts):
                with syncing(model, index + 1 == len(parts)):
                    loss = token_loss(model(inputs), targets, reduction="sum") * size / 40
                    scaler.scale(loss * factor).backward()
            failing = fails and step == 4 and not isinstance(optimizer, DiagGGN)
            with failing_eigh(optimizer, rank == size - 1) if failing else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad(set_to_none)


def syncing(model, now):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(now)
    return model.no_sync() if isinstance(model, DDP) and not now else contextlib.nullcontext()


@contextlib.contextmanager
def failing_eigh(optimizer, here):
    """Every rank must hear of the failure, and keep the bases of the layers that it touched."""
    key = "input_root" if isinstance(optimizer, KFAC) else "input_basis"
    bases = [(state, state[key].clone()) for state in optimizer.state.values() if key in state]
    failure = patch("torch.linalg.eigh", side_effect=torch.linalg.LinAlgError)
    with (
        pytest.warns(RuntimeWarning, match="The eigendecomposition failed"),
        failure if here else contextlib.nullcontext(),
    ):
        yield
    kept = [torch.equal(state[key], old) for state, old in bases if state["stale"] and key in state]
    assert kept or not here
    assert all(kept)


def snapshot(model, optimizer):
    """The state is that which all ranks should hold alike."""
    owned = optimizer._planner.owners.held
    tensors = [torch.zeros(1)]
    for p, state in optimizer.state.items():
        own = (x for key, x in sorted(state.items()) if key not in owned.get(p, (0, ()))[1])
        tensors += [x if torch.is_tensor(x) else torch.tensor(float(x)) for x in own]
    weights, state = (
        torch.cat([gather_full(x).detach().cpu().flatten() for x in xs])
        for xs in (model.parameters(), tensors)
    )
    return {"weights": weights.cpu(), "state": state.cpu()}


def run(name, kind, rank=0, size=1, group=None):
    scenario = dict(SCENARIOS[name])
    building = {
        key: scenario.pop(key) for key in ("build", "wrap", "given", "options") if key in scenario
    }
    with patch("kfacopt.preconditioners.orthogonal.SMALL_MODEL", 500):  # only Thrifty has more
        model, optimizer = build_pair(kind, size, group, **building)
        with contextlib.closing(optimizer):
            run_steps(model, optimizer, rank, size, **scenario)
    return snapshot(model, optimizer)


def cases(all_cases):
    """Return (ranks, scenario, optimizer). Unless all are wanted, each scenario comes once."""
    if all_cases:
        return list(product((2, 3), SCENARIOS, KINDS))
    # A compiled scenario takes each rank seconds.
    sizes = [2 if "compiled" in name else 2 + index % 2 for index, name in enumerate(SCENARIOS)]
    return list(zip(sizes, SCENARIOS, cycle(KINDS)))


def run_all(rank, size, folder, all_cases):
    wanted = [(name, kind) for ranks, name, kind in cases(all_cases) if ranks == size]
    results = {case: run(*case, rank, size) for case in wanted}
    if size == 3:
        group = dist.new_group([1, 2])
        if rank:
            in_group = partial(run, rank=rank - 1, size=2, group=group)
            results |= {f"group: {name}": in_group(name, "EKFAC") for name in IN_A_GROUP}
        dist.barrier()
    return results
