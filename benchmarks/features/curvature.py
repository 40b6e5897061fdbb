"""`kfacopt.curvature` beside curvlinops and kronfluence, on the layers that they support."""

import argparse
import copy
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import curvlinops
import kronfluence
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import data, models
from benchmarks.memory import peak_bytes
from benchmarks.tables import Table
from kfacopt import curvature

BATCH, DAMPING = 128, 1e-2
Pair = tuple[Tensor, Tensor]


class NextCharacter(nn.Sequential):
    """One row of logits for each text, as curvlinops's EKFAC needs."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids)[:, -1]


def batches(pair: Pair, size: int = BATCH) -> list[Pair]:
    return list(zip(*(x.split(size) for x in pair), strict=True))


def trained(model: nn.Module, pair: Pair, epochs: int) -> nn.Module:
    """Afterwards only its linear layers and convolutions are trainable."""
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    for _ in range(epochs):
        order = torch.randperm(len(pair[0]))
        for x, y in batches((pair[0][order], pair[1][order])):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    for module in model.modules():
        module.requires_grad_(isinstance(module, nn.Linear | nn.Conv2d))
    model.zero_grad()
    return model.eval()


class Classification(kronfluence.Task):
    def compute_train_loss(self, batch: Pair, model: nn.Module, sample: bool = False) -> Tensor:
        logits = model(batch[0])
        y = torch.multinomial(logits.detach().softmax(1), 1)[:, 0] if sample else batch[1]
        return F.cross_entropy(logits, y, reduction="sum")

    def compute_measurement(self, batch: Pair, model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)


def kronfluence_scorer(
    model: nn.Module, train: Pair, folder: str, task: kronfluence.Task
) -> Callable[[Pair, float], Tensor]:
    """Fits EKFAC, and returns what scores queries at a damping."""
    prepared, examples = (
        kronfluence.prepare_model(copy.deepcopy(model), task),
        TensorDataset(*train),
    )
    options = {"cpu": True, "disable_tqdm": True, "output_dir": folder, "log_level": logging.ERROR}
    analyzer = kronfluence.Analyzer("peer", prepared, task, **options)
    analyzer.fit_all_factors("ekfac", examples, BATCH, overwrite_output_dir=True)

    def scores(queries: Pair, damping: float) -> Tensor:
        analyzer.compute_pairwise_scores(
            *("scores", "ekfac", TensorDataset(*queries), examples, BATCH, BATCH),
            score_args=kronfluence.ScoreArguments(damping_factor=damping),
            overwrite_output_dir=True,
        )
        return analyzer.load_pairwise_scores("scores")["all_modules"]

    return scores


def our_scorer(model: nn.Module, train: Pair, **options) -> Callable[..., Tensor]:
    G = curvature.fit(model, batches(train), "cross_entropy", progress=False, **options)
    return lambda queries, damping, **options: curvature.influence(
        G, batches(train), batches(queries), damping, progress=False, **options
    )


def seconds(actions: list[Callable[[], object]], repeats: int) -> list[float]:
    """The median of each one's processor time, taking turns."""

    def once(action: Callable[[], object]) -> float:
        start = time.process_time()
        action()
        return time.process_time() - start

    laps = [[once(action) for action in actions] for _ in range(repeats)]
    return [median(own) for own in zip(*laps, strict=True)]


def fitting(table: Table, name: str, model: nn.Module, train: Pair, repeats: int) -> None:
    """One sampled pass for each batch. Only ours decomposes K-FAC's factors as it fits."""
    loss, wanted = nn.CrossEntropyLoss(), [p for p in model.parameters() if p.requires_grad]

    def theirs(kind: type, pair: Pair) -> None:
        options = {"num_data": len(pair[0]), "num_per_example_loss_terms": 1}
        options |= {"check_deterministic": False, "separate_weight_and_bias": False}
        operator = kind(model, loss, wanted, batches(pair), **options)
        operator @ torch.zeros(operator.shape[0])  # it fits on first use

    def ours(structure: str, pair: Pair) -> None:
        G = curvature.fit(
            model, batches(pair), loss, structure=structure, samples=1, progress=False
        )
        G @ torch.zeros(G.shape[0])

    few = train[0][: 2 * BATCH], train[1][: 2 * BATCH]
    peers = {"kfac": curvlinops.KFACLinearOperator, "ekfac": curvlinops.EKFACLinearOperator}
    for structure, kind in peers.items():
        both = partial(ours, structure), partial(theirs, kind)
        peaks = [peak_bytes(partial(fit, few), torch.device("cpu")) / 2**20 for fit in both]
        own, peer = seconds([partial(fit, train) for fit in both], repeats)
        task = "fit K-FAC" if structure == "kfac" else "fit EKFAC"
        memory = f"{peaks[0]:.0f} MiB against {peaks[1]:.0f}"
        table.add(name, task, f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}", memory)


def scoring(table: Table, name: str, model: nn.Module, train: Pair, queries: Pair) -> None:
    """From the model to the scores, with one sampled pass for each batch."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        scorers = (
            partial(our_scorer, model, train, samples=1),
            partial(kronfluence_scorer, model, train, folder, Classification()),
        )
        actions = [lambda fit=fit: found.update({fit: fit()(queries, DAMPING)}) for fit in scorers]
        own, peer = seconds(actions, repeats=1)
    correlation = torch.stack([x.flatten() for x in found.values()]).corrcoef()[0, 1]
    cells = f"{own:.1f}", f"{peer:.1f}", f"{peer / own:.2f}", f"correlation {correlation:.3f}"
    table.add(name, f"fit, and influence on {len(queries[0])} queries", *cells)


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    images, labels = data.fashion_mnist(options.fashion_mnist, "train")
    ids, vocabulary = data.character_ids(data.read_text(options.text))
    texts = ids.unfold(0, 17, 17)
    cases = {
        "lenet-5": (models.lenet(), (images, labels)),
        "gpt": (NextCharacter(models.GPT(vocabulary, 16, 128)), (texts[:, :-1], texts[:, -1])),
    }
    table = Table(["model", "task", "seconds", "the peer's", "speed-up", ""], "curvature", keys=2)
    for name in options.models:
        model, (x, y) = cases[name]
        train = x[: options.examples], y[: options.examples]
        trained(model, train, epochs=1)
        if options.repeats:
            fitting(table, name, model, train, options.repeats)
        if options.influence:
            scoring(table, name, model, train, (x[-32:], y[-32:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.features.curvature", description=__doc__)
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--models", nargs="*", default=["lenet-5", "gpt"])
    parser.add_argument("--examples", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3, help="of each fit; 0 times none")
    parser.add_argument("--influence", action=argparse.BooleanOptionalAction, default=True)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # the peers' own
    main(parser.parse_args())
