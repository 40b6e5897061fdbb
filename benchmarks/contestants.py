"""The optimizers that race. Only the learning rate is tuned for each workload."""

import torch

from benchmarks.training import Contestant
from kfacopt import EKFAC, KFAC, DiagGGN

BASELINE = "adamw"

CONTESTANTS: dict[str, Contestant] = {
    BASELINE: lambda model, workload, lr: torch.optim.AdamW(
        model.parameters(), lr, betas=(0.9, 0.95), fused=True
    ),
    "kfac": lambda model, workload, lr: KFAC(model, lr, loss=workload.loss),
    "kfac-empirical": lambda model, workload, lr: KFAC(model, lr),
    "ekfac": lambda model, workload, lr: EKFAC(model, lr, loss=workload.loss),
    "diag-ggn": lambda model, workload, lr: DiagGGN(model, lr, loss=workload.loss),
}
