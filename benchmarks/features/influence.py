"""How well influence scores predict real retraining, and how their memory grows."""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data, models
from benchmarks.features import rounds
from benchmarks.features.curvature import (
    Classification,
    Pair,
    batches,
    kronfluence_scorer,
    our_scorer,
    trained,
)
from benchmarks.memory import peak_bytes
from benchmarks.tables import Table
from kfacopt import curvature

SUBSETS, SEEDS, PASSES = 64, 3, 8
DAMPINGS = 0.3, 0.1, 0.03, 0.01, 0.003, 0.001, 3e-4, 1e-4, 1e-5, 1e-6


def learn(pair: Pair) -> nn.Module:
    """Train a CNN of 5,000 parameters, on images of 14 × 14."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, 10)),
    )
    return trained(model, pair, epochs=30)


def ranks(x: Tensor) -> Tensor:
    return F.normalize(x.argsort(0).argsort(0) - (len(x) - 1) / 2, dim=0)


def retrained(train: Pair, queries: Pair) -> tuple[Tensor, Tensor]:
    """Return random halves of the data, and the queries' losses after training on each."""

    def losses(kept: Tensor) -> Tensor:
        runs = (learn((train[0][kept], train[1][kept]))(queries[0]) for _ in range(SEEDS))
        return sum(rounds.losses(logits.detach(), queries[1]) for logits in runs)

    halves = torch.rand(SUBSETS, len(train[0])).argsort(1) < len(train[0]) // 2
    return halves, torch.stack([losses(kept) for kept in halves])


def datamodeling(train: Pair, queries: Pair) -> None:
    """Print the linear datamodeling score of Park et al. (2023), at each method's best damping.

    It is the rank correlation, over the halves, between a query's loss after retraining and minus
    the half's summed scores, averaged over the queries.
    """
    halves, losses = retrained(train, queries)

    def lds(scores: Tensor) -> float:
        return float((ranks(-halves.float() @ scores.T) * ranks(losses)).sum(0).mean())

    table = Table(["scores", "best damping", "linear datamodeling score"], "datamodeling")
    ours = our_scorer(model := learn(train), train)
    with tempfile.TemporaryDirectory() as folder:
        scorers = {
            "kronfluence": kronfluence_scorer(model, train, folder, Classification()),
            "kfacopt": ours,
            f"kfacopt, refine={PASSES}": partial(ours, refine=PASSES),
        }
        for name, scores in scorers.items():
            best, damping = max((lds(scores(queries, damping)), damping) for damping in DAMPINGS)
            table.add(name, f"{damping:g}", f"{best:.3f}")


def memory(images: Tensor, labels: Tensor) -> None:
    """Print the peak memory of LeNet-5's scores, beside the data and G, within 128 MiB."""
    model, table = (
        models.lenet(),
        Table(["examples", "queries", "peak, MiB"], "influence_memory", 2),
    )
    G = curvature.fit(model, batches((images[:256], labels[:256])), "cross_entropy", samples=1)
    for examples, queries in (512, 16), (5120, 16), (512, 160):
        pairs = (batches((images[:count], labels[:count]), 32) for count in (examples, queries))
        score = partial(curvature.influence, G, *pairs, top_k=10, max_bytes=2**27, progress=False)
        table.add(f"{examples:,}", str(queries), f"{peak_bytes(score, images.device) / 2**20:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.features.influence", description=__doc__)
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    images, labels = data.fashion_mnist(parser.parse_args().fashion_mnist, "train")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")  # the peer's own
    small = F.avg_pool2d(images, 2)
    datamodeling((small[:1500], labels[:1500]), (small[-100:], labels[-100:]))
    memory(images, labels)
