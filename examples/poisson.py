"""A physics-informed network solves Poisson's equation, -Δu = f, on the unit square.

With --out, it also trains by AdamW for as long, and draws both errors. That needs matplotlib.
"""

import argparse
import time
from collections.abc import Callable
from math import pi
from pathlib import Path

import torch
from torch import Tensor, nn

from kfacopt import GaussNewton


def solution(x: Tensor) -> Tensor:
    """The solution is zero on the boundary, and has f = 5 π² u."""
    return (pi * x[:, :1]).sin() * (2 * pi * x[:, 1:]).sin()


def network() -> nn.Module:
    hidden = (module for _ in range(2) for module in (nn.Linear(64, 64), nn.Tanh()))
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))


def residuals(model: nn.Module, count: int = 256) -> tuple[Tensor, Tensor]:
    """Return the equation's error at random points, and the solution's at a quarter as many."""
    x, edge = torch.rand(count, 2, requires_grad=True), torch.rand(count // 4, 2)
    edge[::2, 0], edge[1::2, 1] = edge[::2, 0].round(), edge[1::2, 1].round()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    bends = (torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in (0, 1))
    inside = sum(bends) + 5 * pi**2 * solution(x).flatten()
    return inside / len(x) ** 0.5, 10 * model(edge) / len(edge) ** 0.5


@torch.no_grad()
def relative_error(model: nn.Module) -> float:
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 101)] * 2)
    return float((model(grid) - solution(grid)).norm() / solution(grid).norm())


def errors(model: nn.Module, step: Callable[[float], object], seconds: float) -> dict[float, float]:
    """Call `step(share of the time spent)`, and return the error after each twentieth of that."""
    by_time, spent = {}, 0.0
    for part in range(1, 21):
        while spent < seconds * part / 20:
            start = time.perf_counter()
            step(spent / seconds)
            spent += time.perf_counter() - start
        by_time[spent] = relative_error(model)
    return by_time


def with_gauss_newton(seconds: float) -> dict[float, float]:
    optimizer = GaussNewton(model := network())
    return errors(model, lambda _: optimizer.step(lambda: residuals(model)), seconds)


def with_adamw(seconds: float) -> dict[float, float]:
    def step(progress: float) -> None:
        optimizer.param_groups[0]["lr"] = 0.007 * (1 - progress)
        optimizer.zero_grad()
        sum(term.square().sum() for term in residuals(model)).backward()
        optimizer.step()

    optimizer = torch.optim.AdamW((model := network()).parameters(), weight_decay=0)
    return errors(model, step, seconds)


def main(seconds: float, out: Path | None) -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)  # in float32, the error stops near 3e-5
    curves = {"GaussNewton": with_gauss_newton(seconds)}
    for spent, error in curves["GaussNewton"].items():
        print(f"{spent:.1f} s: relative error {error:.1e}")
    if out is not None:
        from matplotlib.figure import Figure

        curves["AdamW"] = with_adamw(seconds)
        axes = (figure := Figure(figsize=(5.5, 3.2), layout="constrained")).subplots()
        for label, curve in curves.items():
            axes.semilogy(curve.keys(), curve.values(), label=label)
        axes.set(xlabel="seconds", ylabel="relative error")
        axes.legend()
        figure.savefig(out, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--out", type=Path, help="where to save the picture")
    main(**vars(parser.parse_args()))
