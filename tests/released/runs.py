"""The runs whose checkpoints are stored beside this file. It uses the public API alone.

`write(folder)`, with float64 as the default dtype, stores them with whichever kfacopt is imported.
Each folder came from the release that it is named for, and is never written again.
"""

import copy
import shutil
import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import kfacopt
from kfacopt.privacy import PrivateOptimizer

SAVED_AT, STEPS = 34, 54
"""The checkpoint falls between two of a round's decompositions, and a collection follows it."""

SETUPS = {
    "default": {"loss": "cross_entropy"},
    "split": {"curvature": "empirical", "max_factor_dim": 3, "weight_decay": 0.1},
    "natural": {"loss": "cross_entropy", "update": "natural", "damping": 0.1, "kl_clip": 1e-4},
}
RUNS = [(kind, setup) for kind in ("KFAC", "EKFAC", "DiagGGN") for setup in SETUPS]


class Model(nn.Module):
    """A tied table, a grouped convolution, a norm, two layers of one shape and a bare parameter."""

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.tokens.weight
        self.mix = nn.Conv1d(4, 4, 3, padding=1, groups=2)
        self.body = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, ids):
        x = self.mix(self.tokens(ids).mT).mT.tanh()
        return self.head((x + self.body(x)) * self.gain)


def build(kind, setup, **options):
    torch.manual_seed(0)
    model = Model().double()
    return model, getattr(kfacopt, kind)(model, 0.01, **SETUPS[setup] | options)


def train(model, optimizer, start, stop):
    for step in range(start, stop):
        ids = torch.randint(5, (16, 6), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(ids).mT, (ids + ids.roll(1, 1)) % 5).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def build_private():
    model = nn.Linear(2, 1)
    options = {"noise_multiplier": 1.5, "expected_batch_size": 4, "dataset_size": 40}
    inner = torch.optim.SGD(model.parameters(), 0.1)
    return model, PrivateOptimizer(inner, model, max_norm=1, **options)


def write_operator(folder):
    """With its product with ones. Version 0.1.0 had no operator."""
    from kfacopt import curvature

    ids = torch.randint(5, (16, 6))
    G = curvature.fit(Model(), [(ids, ids)], "cross_entropy", class_dim=-1, samples=1)
    torch.save([G, G.state_dict(), G @ torch.ones(G.shape[0])], folder / "operator.pt")


def build_least_squares():
    model, x = nn.Sequential(nn.Linear(1, 3), nn.Tanh(), nn.Linear(3, 1)), torch.linspace(-1, 1, 9)
    return model, kfacopt.GaussNewton(model), lambda: model(x[:, None])[:, 0] - x.exp()


def write_least_squares(folder):
    """With the weights one step later. It came with version 0.3.0."""
    model, optimizer, residuals = build_least_squares()
    optimizer.step(residuals)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    optimizer.step(residuals)
    later = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.save([*saved, later], folder / "gauss_newton.pt")


def write(folder, runs=RUNS):
    model, private = build_private()
    for (x,) in private.loader(torch.utils.data.TensorDataset(torch.randn(40, 2)), steps=7):
        private.backward(lambda one: model(one).square().sum(), x)
        private.step()
    torch.save([private.state_dict(), private.epsilon(1e-5)], folder / "private.pt")
    private.close()
    for kind, setup in runs:
        model, optimizer = build(kind, setup)
        train(model, optimizer, 0, SAVED_AT)
        name = f"{kind}-{setup}"
        torch.save([model.state_dict(), optimizer.state_dict()], folder / f"{name}.pt")
        if name == "KFAC-default":
            saved = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
            with tempfile.TemporaryDirectory() as scratch:
                dcp.save(saved, checkpoint_id=scratch)
                shutil.make_archive(folder / f"{name}.dcp", "zip", scratch)
            torch.save([model, optimizer], folder / f"{name}.pickle")
        torch.save(train(model, optimizer, SAVED_AT, STEPS), folder / f"{name}.later.pt")
