"""A physics-informed network solves Poisson's equation, -Δu = f, on the unit square."""

import argparse
from math import pi

import torch
from torch import Tensor, nn

from kfacopt import KFAC


def solution(x: Tensor) -> Tensor:
    """It is zero on the boundary, and has f = 5 π² u."""
    return (pi * x[:, :1]).sin() * (2 * pi * x[:, 1:]).sin()


def network() -> nn.Module:
    hidden = (module for _ in range(2) for module in (nn.Linear(64, 64), nn.Tanh()))
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))


def points(count: int = 512) -> tuple[Tensor, Tensor]:
    """Some inside the square, and a quarter as many on its boundary."""
    edge = torch.rand(count // 4, 2)
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].round(), edge[1::2, 1].round()
    return torch.rand(count, 2), edge


def physics_loss(model: nn.Module, inside: Tensor, edge: Tensor) -> Tensor:
    x = inside.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    bends = (torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in (0, 1))
    residual = sum(bends) + 5 * pi**2 * solution(inside).flatten()
    return residual.square().mean() + 100 * model(edge).square().mean()


@torch.no_grad()
def relative_error(model: nn.Module) -> float:
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    return float((model(grid) - solution(grid)).norm() / solution(grid).norm())


def main(steps: int) -> None:
    torch.manual_seed(0)
    model = network()
    # With no loss=, as this loss is no function of the output.
    optimizer = KFAC(model, lr=5e-3, update="normalized")
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        physics_loss(model, *points()).backward()
        optimizer.step()
        scheduler.step()
        if step % max(1, steps // 10) == 0:
            print(f"step {step}: relative error {relative_error(model):.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    main(parser.parse_args().steps)
