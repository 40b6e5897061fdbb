"""What the privacy tests share: the optimizer's sum, and the same sum by a loop."""

import io

import torch
from torch.utils.data import TensorDataset

from kfacopt.privacy import PrivateOptimizer
from kfacopt.privacy.accounting import epsilon_of
from tests import oracles, zoo

SIZES = {"noise_multiplier": 2, "expected_batch_size": 2, "dataset_size": 20}


def private(model, inner=None, **options):
    """By default it only clips, divides by 1, and leaves the weights where they are."""
    defaults = {"max_norm": 0.1, "noise_multiplier": 0, "expected_batch_size": 1}
    inner = inner or torch.optim.SGD(model.parameters(), lr=0)
    return PrivateOptimizer(inner, model, **defaults | options)


def released(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def step_on(optimizer, model, *batches, losses_of=zoo.losses_of):
    for x in batches:
        optimizer.backward(lambda one: losses_of(model(one)), x)
    optimizer.step()
    gradient = released(model)
    optimizer.zero_grad()
    return gradient


def run(optimizer, model, steps):
    """So many steps on the loader's batches, for a model of three inputs and `SIZES`."""
    for (x,) in optimizer.loader(TensorDataset(torch.randn(20, 3)), steps):
        step_on(optimizer, model, x)


def spent(*kinds):
    """The ε of these (rate, noise multiplier, steps)."""
    return epsilon_of({(rate, noise): steps for rate, noise, steps in kinds}, 1e-5)


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def gradient_rows(model, x):
    """`{name: [N, P]}`, with each example run on its own."""
    each = [oracles.sample_gradients(zoo.losses_of(model(one)), model) for one in x.split(1)]
    return {
        name: torch.stack([gradients[name].flatten() for gradients in each]) for name in each[0]
    }


def clipped(rows, bound):
    rows = torch.cat(list(rows), dim=1)
    return (bound / rows.norm(dim=1)).clamp_max(1) @ rows
