"""Natural steps against a peer's curvature matrices."""

import pytest
import torch
from torch import nn

from kfacopt import EKFAC, KFAC, DiagGGN
from tests.helpers import mlp, natural_step

curvlinops = pytest.importorskip("curvlinops")
PEERS = {KFAC: curvlinops.KFACLinearOperator, EKFAC: curvlinops.EKFACLinearOperator}


def convnet():
    return nn.Sequential(nn.Conv2d(2, 3, 2, stride=2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss, nn.MSELoss, nn.BCEWithLogitsLoss])
@pytest.mark.parametrize("network", ["mlp", "expand", "reduce"])
def test_agrees_with_curvlinops(kind, network, loss, reduction):
    model, x = (
        (mlp(4, 5, 3), torch.randn(20, 4))
        if network == "mlp"
        else (convnet(), torch.randn(20, 2, 4, 4))
    )
    y = torch.randint(3, (20,)) if loss is nn.CrossEntropyLoss else torch.rand(20, 3).round()
    criterion, sharing = loss(reduction=reduction), network.replace("mlp", "expand")
    parameters = list(model.parameters())
    identity = torch.eye(sum(p.numel() for p in parameters))
    if kind is DiagGGN:
        curvature = (
            (curvlinops.GGNLinearOperator(model, criterion, parameters, [(x, y)]) @ identity)
            .diag()
            .diag()
        )
    else:
        options = {
            "fisher_type": "type-2",
            "separate_weight_and_bias": False,
            "kfac_approx": sharing,
        }
        curvature = PEERS[kind](model, criterion, parameters, [(x, y)], **options) @ identity
    grads = torch.autograd.grad(criterion(model(x), y), parameters)
    expected = torch.linalg.solve(
        curvature + 0.01 * identity, torch.cat([g.flatten() for g in grads])
    )

    ours = {"loss": criterion, "curvature": "exact", "damping": 0.01, "sharing": sharing}
    _, steps = natural_step(kind, model, x, lambda z: criterion(z, y), **ours)
    torch.testing.assert_close(torch.cat([step.flatten() for step in steps.values()]), expected)
