"""Three partial differential equations, each as residuals at random points and a known solution."""

import runpy
from collections.abc import Callable
from math import pi
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# By its path, as some installed packages take the name "examples".
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "poisson.py"))
VISCOSITY = 0.01 / pi


class Equation(NamedTuple):
    residuals: Callable[[nn.Module, int], tuple[Tensor, Tensor]]
    solution: Callable[[Tensor], Tensor]
    corners: tuple[tuple[float, float], tuple[float, float]]

    @torch.no_grad()
    def relative_error(self, model: nn.Module) -> float:
        axes = (torch.linspace(*ends, 101, dtype=torch.float64) for ends in self.corners)
        exact = self.solution(grid := torch.cartesian_prod(*axes))
        error = (model(grid.to(next(model.parameters()).dtype)) - exact).norm() / exact.norm()
        return float(error.nan_to_num(torch.inf))


def _slope(y: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def _weighted(inside: Tensor, edge: Tensor) -> tuple[Tensor, Tensor]:
    """As in the example, the loss is the inside's mean square plus 100 times the boundary's."""
    return inside / len(inside) ** 0.5, 10 * edge / len(edge) ** 0.5


def _wave(x: Tensor) -> Tensor:
    return (pi * x[:, :1]).sin() * (4 * pi * x[:, 1:]).sin()


def _helmholtz(model: nn.Module, count: int) -> tuple[Tensor, Tensor]:
    """`Δu + u = q` on [-1, 1]², as posed by Wang, Teng and Perdikaris (2021)."""
    x, edge = (2 * torch.rand(count, 2) - 1).requires_grad_(), 2 * torch.rand(count // 4, 2) - 1
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].sign(), edge[1::2, 1].sign()
    slope = _slope(u := model(x), x)
    laplacian = sum(_slope(slope[:, i], x)[:, i] for i in (0, 1))
    return _weighted(laplacian + (u - (1 - 17 * pi**2) * _wave(x)).flatten(), model(edge))


def _burgers(model: nn.Module, count: int) -> tuple[Tensor, Tensor]:
    """`u_t + u u_x = ν u_xx` from `−sin πx`, as posed by Raissi et al. (2019)."""
    x, edge = (
        torch.rand(n, 2) * torch.tensor([2, 1]) - torch.tensor([1, 0]) for n in (count, count // 4)
    )
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].sign(), 0
    slope = _slope(u := model(x.requires_grad_()), x)
    inside = slope[:, 1] + u.flatten() * slope[:, 0] - VISCOSITY * _slope(slope[:, 0], x)[:, 0]
    return _weighted(inside, model(edge) + (pi * edge[:, :1]).sin())


def _cole_hopf(points: Tensor) -> Tensor:
    """Burgers' solution is a ratio of two integrals, taken here by Gauss-Hermite quadrature."""
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite.hermgauss(200))
    y = points[:, :1] - (4 * VISCOSITY * points[:, 1:]).sqrt() * nodes
    shares = (weights.log() - (pi * y).cos() / (2 * pi * VISCOSITY)).softmax(1)
    return -(shares * (pi * y).sin()).sum(1, keepdim=True)


EQUATIONS = {
    "Poisson": Equation(EXAMPLE["residuals"], EXAMPLE["solution"], ((0, 1), (0, 1))),
    "Burgers": Equation(_burgers, _cole_hopf, ((-1, 1), (0, 1))),
    "Helmholtz": Equation(_helmholtz, _wave, ((-1, 1), (-1, 1))),
}
