"""kfacopt.stats beside BackPACK and vmap(grad), as ratios to a plain forward and backward."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from backpack import backpack, extend, extensions
from torch import Tensor, nn

from benchmarks import models
from benchmarks.features import rounds
from benchmarks.features.rounds import Task, losses, sample_gradients
from kfacopt import stats

CASES = {
    "mlp": rounds.classifier(models.mlp, 784),
    "lenet-5": rounds.classifier(models.lenet, 1, 28, 28),
    "gpt": rounds.language_model(vocabulary=65, width=64, depth=2),
}


def each_time(function: Callable[..., object], *leading: object) -> Task:
    return lambda model, x, y: partial(function, *leading, model, x, y)


def plain(model: nn.Module, x: Tensor, y: Tensor) -> None:
    model.zero_grad()
    losses(model(x), y).mean().backward()


def first_order(kind: type[stats.Statistic], model: nn.Module, x: Tensor, y: Tensor) -> object:
    with stats.collect(model, statistic := kind()):
        stats.backward_loss(losses(model(x), y).mean())
    return statistic.result()


def with_grad(kind: type[stats.Statistic], model: nn.Module, x: Tensor, y: Tensor) -> object:
    with stats.collect(model, statistic := kind()):
        plain(model, x, y)
    return statistic.result()


def second_order(kind: type[stats.Statistic], model: nn.Module, x: Tensor, y: Tensor) -> object:
    with stats.collect(model, statistic := kind()):
        stats.backward_ggn(model(x), "cross_entropy", class_dim=-1, samples=1)
    return statistic.result()


def by_backpack(kind: type) -> Task:
    def start(model: nn.Module, x: Tensor, y: Tensor) -> Callable[[], None]:
        model, loss = extend(model), extend(nn.CrossEntropyLoss())

        def action() -> None:
            model.zero_grad()
            with backpack(extension := kind()):
                loss(model(x).movedim(-1, 1), y).backward()
            if not all(hasattr(p, extension.savefield) for p in model.parameters()):
                raise NotImplementedError("It skips layers that it does not know.")

        return action

    return start


def norms_by_vmap(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    parts = [rows.flatten(1).norm(dim=1) for rows in sample_gradients(model, x, y).values()]
    return torch.stack(parts).norm(dim=0)


def diagonal_by_vmap(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    with torch.no_grad():
        drawn = torch.distributions.Categorical(logits=model(x)).sample()
    return [rows.square_().sum(0) for rows in sample_gradients(model, x, drawn).values()]


TASKS = {
    "forward and backward": each_time(plain),
    "norms: kfacopt": each_time(first_order, stats.SampleNorms),
    "norms: kfacopt, with .grad": each_time(with_grad, stats.SampleNorms),
    "norms: BackPACK": by_backpack(extensions.BatchL2Grad),
    "norms: vmap": each_time(norms_by_vmap),
    "gradients: kfacopt": each_time(first_order, stats.SampleGradients),
    "gradients: BackPACK": by_backpack(extensions.BatchGrad),
    "gradients: vmap": each_time(sample_gradients),
    "GGN diagonal: kfacopt": each_time(second_order, stats.Diagonal),
    "GGN diagonal: BackPACK": by_backpack(extensions.DiagGGNMC),
    "GGN diagonal: vmap": each_time(diagonal_by_vmap),
    "factors: kfacopt": each_time(second_order, stats.KroneckerFactors),
    "factors: BackPACK": by_backpack(extensions.KFAC),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # the peers' own
    rounds.run("stats", __doc__, CASES, TASKS)
