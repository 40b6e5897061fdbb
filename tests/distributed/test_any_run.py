"""A drawn model, loop, layout and resume give the weights of the plain run in one process."""

import io
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from kfacopt import EKFAC, KFAC, DiagGGN
from kfacopt.distributed.dtensors import gather_full
from tests.distributed.launch import device, launch
from tests.distributed.scenarios import CAN_SHARD
from tests.helpers import Adapted, mlp, token_loss
from tests.zoo import Net

STEPS, SEEDS, WIDTH = 10, range(24), 6

# No part looks ahead, so that padding at the end changes no earlier position.
PARTS = [
    lambda: mlp(WIDTH, 9, WIDTH),
    lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)),
    lambda: Adapted(WIDTH, WIDTH),
    lambda: Net(lambda m, x: m.f(x)[0], f=nn.GRU(WIDTH, WIDTH, batch_first=True)),
    lambda: Net(lambda m, x: x.cumsum(1) @ m.f, f=nn.Parameter(torch.randn(WIDTH, WIDTH) / 3)),
    lambda: Net(lambda m, x: m.f(F.pad(x.mT, (1, 0))).mT, f=nn.Conv1d(WIDTH, WIDTH, 2)),
]


@dataclass
class Step:
    size: int
    frozen: set[int]
    micro_batches: int
    padding: int
    reentrant: bool | None


class Run:
    def __init__(self, seed):
        draw = random.Random(seed)
        self.seed, self.parts = seed, draw.sample(PARTS, 3)
        self.is_tied, self.has_spare, self.gives_model = (draw.random() < 0.5 for _ in range(3))
        self.kind, self.resume_at = draw.choice([KFAC, KFAC, EKFAC, DiagGGN]), draw.randrange(STEPS)
        self.options = draw.choice([{}, {}, {"update": "normalized"}, {"factor_every": 3}])
        self.layout = draw.choice(["alone", "ddp", "by hand", "owners", *["fsdp"] * CAN_SHARD])
        # DDP cannot look for unused parameters through a reentrant checkpoint.
        modes = [None, False] if self.layout == "ddp" else [None, False, True]
        self.steps, frozen = [], set()
        for _ in range(STEPS):
            if draw.random() < 0.3 and self.layout != "fsdp":
                frozen = frozen ^ {draw.randrange(3)}
            loop = draw.choice([1, 1, 2]), draw.choice([0, 3]), draw.choice(modes)
            self.steps.append(Step(draw.choice([4, 9, 40]), frozen, *loop))

    def build(self, layout):
        torch.manual_seed(self.seed)
        parts = nn.ModuleList(part() for part in self.parts)
        model = Net(wiring, tokens=nn.Embedding(7, WIDTH), parts=parts, head=nn.Linear(WIDTH, 7))
        model.spare = nn.Linear(2, 2) if self.has_spare else None
        if self.is_tied:
            model.head.weight = model.tokens.weight
        model.trainable = [[p for p in x.parameters() if p.requires_grad] for x in parts]
        if layout not in ("plain", "alone"):
            model.to(device())
        if layout == "fsdp":
            fully_shard(model)
        options = {"curvature": "empirical", "shard": layout == "owners"} | self.options
        if layout in ("by hand", "owners", "alone"):
            options["process_group"] = "alone" if layout == "alone" else "all"
        return model, self.kind(model if self.gives_model else model.parameters(), **options)

    def weights(self, layout):
        model, optimizer = self.build(layout)
        data = torch.Generator().manual_seed(self.seed)
        for index, step in enumerate(self.steps):
            if index == self.resume_at and layout != "plain":
                torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
                optimizer.close()
                model, optimizer = self.build(layout)
                saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
                model.load_state_dict(saved[0])
                optimizer.load_state_dict(saved[1])
            for number, parameters in enumerate(model.trainable):
                for parameter in parameters:
                    parameter.requires_grad_(number not in step.frozen)
            optimizer.zero_grad()
            backward(model, layout, step, *torch.randint(7, (2, step.size, 4), generator=data))
            optimizer.step()
        optimizer.close()
        return torch.cat([gather_full(p).detach().flatten().cpu() for p in model.parameters()])


def wiring(model, ids):
    x = model.tokens(ids)
    for part in model.parts:
        is_plain = model.reentrant is None
        x = x + (part(x) if is_plain else checkpoint(part, x, use_reentrant=model.reentrant)).tanh()
    return model.head(x)


def backward(model, layout, step, x, y):
    if layout == "plain":
        step = Step(step.size, step.frozen, 1, 0, None)
    rank, size = (0, 1) if layout in ("plain", "alone") else (dist.get_rank(), 2)
    x, y = F.pad(x, (0, step.padding)), F.pad(y, (0, step.padding), value=-100)
    model.reentrant, place = step.reentrant, model.head.bias.device
    run = DDP(model, find_unused_parameters=True) if layout == "ddp" else model
    shares = (z[rank::size].to(place).tensor_split(step.micro_batches) for z in (x, y))
    for inputs, targets in zip(*shares, strict=True):
        (token_loss(run(inputs), targets, reduction="sum") * size / step.size).backward()
    for parameter in model.parameters() if layout in ("by hand", "owners") else ():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(size))


def on_two(rank, size, folder):
    return [Run(seed).weights(Run(seed).layout) for seed in SEEDS]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch(on_two, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_run(ranks, seed):
    expected = Run(seed).weights("plain")
    for rank in ranks:
        torch.testing.assert_close(rank[seed], expected, rtol=0, atol=1e-7)
