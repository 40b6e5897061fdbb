"""The optimizers that race. kfacopt's run on their defaults: only the learning rate is tuned."""

from functools import partial

from torch import nn
from torch.optim import Optimizer

from benchmarks.race import peers
from benchmarks.race.training import Contestant, Learner
from benchmarks.race.workloads import Workload
from kfacopt import EKFAC, KFAC, DiagGGN

BASELINE = "adamw"


def adamw(model: nn.Module, workload: Workload, lr: float, **options: float) -> Learner:
    return Learner([peers.adamw(model.parameters(), lr, **options)])


def ours(
    kind: type[Optimizer], model: nn.Module, workload: Workload, lr: float, **options: object
) -> Learner:
    return Learner([kind(model, lr, **{"loss": workload.loss} | options)])


CONTESTANTS: dict[str, Contestant] = {
    BASELINE: adamw,
    "kfac": partial(ours, KFAC),
    "kfac-empirical": partial(ours, KFAC, loss=None),
    "kfac-untuned": partial(ours, KFAC),
    "ekfac": partial(ours, EKFAC),
    "diag-ggn": partial(ours, DiagGGN),
    "sgd": peers.sgd,
    "muon": peers.muon,
    "soap": peers.soap,
    "singd": peers.singd,
    "asdl": peers.asdl,
}

RACE = [BASELINE, "kfac", "muon", "soap"]
"""The others race only when they are asked for."""

AT_BASELINES_LR = ["kfac-untuned"]

TUNED_DECAY = ["muon"]
"""The closest rival has its weight decay tuned too."""
