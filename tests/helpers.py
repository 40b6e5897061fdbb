"""Small models, data and loops that many tests share."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

INTERVALS = {"factor_every": 2, "eigen_every": 4}
UPDATES = ["orthogonal", "normalized", "natural"]


def mlp(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class Tagger(nn.Module):
    """One of everything that makes a loop hard: ids `[N, 5]` to logits `[N, 5, tags]`."""

    def __init__(self, tags=7):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(7, 6), nn.Embedding(5, 6)
        self.mix = nn.Conv1d(6, 6, 3, padding=1)
        self.block = nn.Sequential(
            nn.LayerNorm(6), nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 6)
        )
        self.gain = nn.Parameter(torch.ones(6))
        self.head = nn.Linear(6, tags)

    def run_block(self, x):
        return self.block(x)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(5, device=ids.device))
        x = self.mix(x.mT).mT.tanh()
        return self.head((x + self.run_block(x)) * self.gain)


class Adapted(nn.Module):
    """A frozen matrix with a low-rank pair beside it."""

    def __init__(self, inputs, outputs, rank=2):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def tagger_batches(count, size=8):
    generator = torch.Generator(torch.get_default_device()).manual_seed(1)
    ids = [torch.randint(7, (size, 5), generator=generator) for _ in range(count)]
    return [(x, (x + x.roll(1, 1)) % 7) for x in ids]


def token_loss(logits, targets, **options):
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten(), **options)


def train(model, optimizer, batches, criterion=token_loss):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = criterion(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def flat(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


def assert_same_weights(actual, expected, atol=1e-7):
    torch.testing.assert_close(flat(actual), flat(expected), rtol=0, atol=atol)


def assert_same_state(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    assert actual["state"].keys() == expected["state"].keys()
    for key, state in expected["state"].items():
        assert actual["state"][key].keys() == state.keys()
        for name, value in state.items():
            other = actual["state"][key][name]
            if torch.is_tensor(value):
                assert value.dtype == other.dtype, name
                assert torch.equal(value, other), name
            else:
                assert value == other, name


def natural_step(kind, model, x, loss_of, **options):
    """The optimizer after one natural step of `lr=1` on a copy, and each parameter's decrease."""
    twin = copy.deepcopy(model)
    optimizer = kind(twin, **{"lr": 1, "update": "natural", "momentum": 0} | options)
    loss_of(twin(x)).backward()
    optimizer.step()
    optimizer.close()
    pairs = list(zip(model.parameters(), twin.parameters(), strict=True))
    steps = {old: (old - new).detach() for old, new in pairs}
    return {old: optimizer.state[new] for old, new in pairs}, steps


def factors(state):
    """BB and AA, each `[G, d, d]`, put together from their diagonal blocks."""
    return [
        torch.stack([torch.block_diag(*blocks) for blocks in state[f"{side}_factor"]])
        for side in ("output", "input")
    ]


def hook_count(model):
    """How many hooks and wrappers of `forward` are on the model."""
    return sum(
        len(m._forward_hooks) + len(m._forward_pre_hooks) + hasattr(m.forward, "wrapper")
        for m in model.modules()
    )
