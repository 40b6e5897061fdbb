"""The error that `GaussNewton` and its rivals reach on physics-informed networks, in equal time."""

import argparse
import multiprocessing
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import product
from statistics import median

import torch
from pytorch_optimizer import SOAP
from torch import Tensor, nn

from benchmarks.features.equations import EQUATIONS, EXAMPLE, Equation
from benchmarks.race.training import schedule
from benchmarks.tables import Table
from kfacopt import KFAC, GaussNewton
from kfacopt.least_squares.jacobian import LayerRecorder, jacobian

RATES, COUNTS = (0.001, 0.003, 0.01, 0.03, 0.1), (128, 256, 512, 1024, 2048)


def progress(seconds: float) -> Iterator[float]:
    """Yield the share of the processor's time that is spent, until all is."""
    start = time.process_time()
    while (share := (time.process_time() - start) / seconds) < 1:
        yield share


def backward(model: nn.Module, equation: Equation, count: int) -> Tensor:
    model.zero_grad()
    (loss := sum(term.square().sum() for term in equation.residuals(model, count))).backward()
    return loss


def first_order(
    kind: Callable, model: nn.Module, equation: Equation, seconds: float, lr: float, count: int
) -> None:
    optimizer = kind(model.parameters(), lr, weight_decay=0.0)
    for share in progress(seconds):
        optimizer.param_groups[0]["lr"] = lr * schedule(int(1000 * share), 1000)
        backward(model, equation, count)
        optimizer.step()


def adam_then_lbfgs(
    model: nn.Module, equation: Equation, seconds: float, lr: float, count: int
) -> None:
    """Adam has a third of the time. L-BFGS works in float64 on fixed points, as it needs."""
    first_order(partial(torch.optim.AdamW, fused=True), model, equation, seconds / 3, lr, 512)
    torch.set_default_dtype(torch.float64)
    never = {"tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(
        model.double().parameters(), line_search_fn="strong_wolfe", **never
    )

    def closure() -> Tensor:
        torch.manual_seed(0)
        return backward(model, equation, count)

    for _ in progress(2 * seconds / 3):
        optimizer.step(closure)


def gauss_newton(
    model: nn.Module, equation: Equation, seconds: float, lr: None, count: int
) -> None:
    torch.set_default_dtype(torch.float64)
    optimizer = GaussNewton(model.double())
    for _ in progress(seconds):
        optimizer.step(lambda: equation.residuals(model, count))


def kfac_then_gauss_newton(
    model: nn.Module, equation: Equation, seconds: float, lr: float, count: int
) -> None:
    """KFAC has a third of the time, as Adam has before L-BFGS."""
    first_order(KFAC, model, equation, seconds / 3, lr, count)
    gauss_newton(model, equation, 2 * seconds / 3, None, count)


OURS = {"GaussNewton": gauss_newton, "KFAC, then GaussNewton": kfac_then_gauss_newton}
UNTUNED = {"GaussNewton": (None, 256), "KFAC, then GaussNewton": (0.01, 256)}
"""Our rates and numbers of points, which are the same for every equation."""
RIVALS = {"SOAP": partial(first_order, SOAP), "Adam, then L-BFGS": adam_then_lbfgs}
RACERS = OURS | RIVALS


def error(
    equation: str, name: str, seconds: float, seed: int, lr: float | None, count: int
) -> float:
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(seed)
    RACERS[name](model := EXAMPLE["network"](), EQUATIONS[equation], seconds, lr, count)
    torch.set_default_dtype(torch.float32)
    return EQUATIONS[equation].relative_error(model)


def tune(equation: str, name: str, seconds: float) -> tuple[float, int]:
    """Return the best rate at 512 points, and then the best number of points, on seed 0."""
    run = cache(partial(error, equation, name, seconds, 0))
    lr = min(RATES, key=lambda lr: run(lr, 512))
    return lr, min(COUNTS, key=partial(run, lr))


def jacobian_times(count: int = 256) -> list[float]:
    """Return the milliseconds that Poisson's Jacobian takes by our engine, and by `vmap(grad)`."""
    model = EXAMPLE["network"]().double()
    x, weights = torch.rand(count, 2, dtype=torch.float64), dict(model.named_parameters())

    def by_engine() -> Tensor:
        with closing(LayerRecorder.of([model], list(weights.values()))) as recorder:
            (slope,) = torch.autograd.grad(
                model(z := x.clone().requires_grad_()).sum(), z, create_graph=True
            )
            bends = (
                torch.autograd.grad(slope[:, i].sum(), z, create_graph=True)[0] for i in (0, 1)
            )
            term = sum(bend[:, i] for i, bend in enumerate(bends))
            return jacobian([term], list(weights.values()), recorder)

    def laplacian(weights: dict[str, Tensor], point: Tensor) -> Tensor:
        return torch.func.hessian(lambda z: torch.func.functional_call(model, weights, z)[0])(
            point
        ).trace()

    def by_vmap() -> Tensor:
        detached = {name: weight.detach() for name, weight in weights.items()}
        rows = torch.vmap(torch.func.grad(laplacian), (None, 0))(detached, x)
        return torch.cat([part.flatten(1) for part in rows.values()], dim=1)

    torch.testing.assert_close(by_engine(), by_vmap())
    return [1e3 * min(timeit.repeat(method, number=1, repeat=9)) for method in (by_engine, by_vmap)]


def main(seconds: float, seeds: int) -> None:
    pairs = list(product(EQUATIONS, RIVALS))
    with multiprocessing.get_context("spawn").Pool(2) as pool:  # only the final runs are timed
        tuned = dict(
            zip(pairs, pool.starmap(partial(tune, seconds=seconds), pairs, 1), strict=True)
        )
    table = Table(
        ["equation", "optimizer", "lr", "points", "relative error (range)"], "least_squares", keys=2
    )
    for equation, name in product(EQUATIONS, RACERS):
        lr, count = UNTUNED[name] if name in OURS else tuned[equation, name]
        errors = [error(equation, name, seconds, seed, lr, count) for seed in range(1, seeds + 1)]
        spread = f"{median(errors):.1e} ({min(errors):.1e} to {max(errors):.1e})"
        table.add(equation, name, f"{lr or ''}", f"{count:,}", spread)
    print("\nA Jacobian takes {:.0f} ms, and by vmap(grad) {:.0f} ms.".format(*jacobian_times()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.features.least_squares", description=__doc__
    )
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    main(**vars(parser.parse_args()))
