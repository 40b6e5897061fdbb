"""The back end for laplace-torch, against that package's own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests import oracles
from tests.curvature.test_operator import convnet, trainable

laplace = pytest.importorskip("laplace")
kinds = pytest.importorskip("laplace.likelihoods", reason="needs laplace-torch 0.5")
GGN = pytest.importorskip("kfacopt.curvature.laplace").GGN

# Each with its targets, for a model of four outputs.
LIKELIHOODS = {
    "classification": lambda: ("classification", torch.randint(4, (20,))),
    "regression": lambda: ("regression", torch.randn(20, 4)),
    "noise for each output": lambda: (
        kinds.GaussianLikelihood(sigma_noise=torch.rand(4) + 1),
        torch.randn(20, 4),
    ),
    "heteroscedastic": lambda: (kinds.HeteroscedasticGaussianLikelihood(), torch.randn(20, 2)),
    "bernoulli": lambda: (kinds.BernoulliLikelihood(), torch.randint(2, (20, 4)).double()),
    "smoothed": lambda: (kinds.CategoricalLikelihood(label_smoothing=0.1), torch.randint(4, (20,))),
    "preferences": lambda: (kinds.BradleyTerryLikelihood().fit_likelihood, torch.randint(4, (20,))),
}


@pytest.mark.parametrize("method", ["kron", "diag"])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_every_likelihood(name, method):
    model, x = nn.Sequential(convnet(), nn.Linear(3, 4), nn.Softplus()), torch.randn(20, 2, 4, 4)
    likelihood, y = LIKELIHOODS[name]()
    results = []
    for backend in GGN, laplace.curvature.CurvlinopsGGN:
        loss, matrix = getattr(backend(model, likelihood), method)(x, y, N=20)
        results.append([loss, matrix.to_matrix() if method == "kron" else matrix])
    assert_close(*results)


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("structure", ["kron", "diag"])
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
def test_the_laplace_back_end_equals_that_packages_own(likelihood, structure, subset):
    model, x = convnet(), torch.randn(20, 2, 4, 4)
    y = torch.randint(3, (20,)) if likelihood == "classification" else torch.randn(20, 3)
    loader, results = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 8), []
    for backend in GGN, laplace.curvature.CurvlinopsGGN:
        approximation = laplace.Laplace(model, likelihood, subset, structure, backend=backend)
        approximation.fit(loader)
        results.append([approximation.log_marginal_likelihood(), approximation(x[:4])])
    assert_close(*results)


def test_the_laplace_back_end_takes_a_norm_as_diagonal():
    model, x = nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 2)), torch.randn(9, 3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(9, 2)), 4)
    approximation = laplace.Laplace(model, "regression", "all", "kron", backend=GGN)
    approximation.fit(loader)
    expected = oracles.jacobian(model(x), trainable(model[0])).square().sum(0)
    assert_close(approximation.H_facs.to_matrix()[:6, :6], expected.diag())
    with pytest.raises(ValueError, match="no place for 'weight'"):
        GGN(nn.Embedding(3, 2), "regression").kron(torch.arange(3), x[:3, :2], N=3)
