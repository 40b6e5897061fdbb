"""The optimizers that race. kfacopt's run on their defaults: only the learning rate is tuned."""

from benchmarks import peers
from benchmarks.training import Contestant, Learner
from kfacopt import EKFAC, KFAC, DiagGGN

BASELINE = "adamw"

CONTESTANTS: dict[str, Contestant] = {
    BASELINE: lambda model, workload, lr: Learner([peers.adamw(model.parameters(), lr)]),
    "kfac": lambda model, workload, lr: Learner([KFAC(model, lr, loss=workload.loss)]),
    "kfac-empirical": lambda model, workload, lr: Learner([KFAC(model, lr)]),
    "ekfac": lambda model, workload, lr: Learner([EKFAC(model, lr, loss=workload.loss)]),
    "diag-ggn": lambda model, workload, lr: Learner([DiagGGN(model, lr, loss=workload.loss)]),
    "sgd": peers.sgd,
    "muon": peers.muon,
    "soap": peers.soap,
    "singd": peers.singd,
    "asdl": peers.asdl,
}

VARIANTS = ["kfac-empirical", "ekfac", "diag-ggn"]
"""kfacopt's other choices, which race only when they are asked for."""
