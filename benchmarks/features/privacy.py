"""A DP-SGD step beside Opacus and vmap(grad), as ratios to a plain SGD step."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from opacus import GradSampleModule
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import Tensor, nn

from benchmarks import models
from benchmarks.features import rounds
from benchmarks.features.rounds import losses, sample_gradients
from kfacopt.privacy import PrivateOptimizer

BOUND, NOISE, LR = 1.0, 1.0, 0.01
CASES = {
    "mlp": rounds.classifier(models.mlp, 784),
    "lenet-5": rounds.classifier(models.lenet, 1, 28, 28),
    "gpt": rounds.language_model(vocabulary=1000, width=128, depth=4),
}
Step = Callable[[], None]


def stepping(optimizer: torch.optim.Optimizer, backward: Callable[[], object]) -> Step:
    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)

    return step


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), LR)


def plain(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    return stepping(sgd(model), lambda: losses(model(x), y).mean().backward())


def noise_alone(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    def backward() -> None:
        losses(model(x), y).mean().backward()
        for parameter in model.parameters():
            parameter.grad += torch.empty_like(parameter).normal_(0, NOISE * BOUND / len(x))

    return stepping(sgd(model), backward)


def private(model: nn.Module, x: Tensor, y: Tensor, secure_mode: bool = False) -> Step:
    def loss_of(one: tuple[Tensor, Tensor]) -> Tensor:
        return losses(model(one[0]), one[1])

    options = {"expected_batch_size": len(x), "dataset_size": 60_000, "secure_mode": secure_mode}
    optimizer = PrivateOptimizer(
        sgd(model), model, max_norm=BOUND, noise_multiplier=NOISE, **options
    )
    return stepping(optimizer, lambda: optimizer.backward(loss_of, (x, y)))


def opacus_options(x: Tensor) -> dict[str, float]:
    return {"noise_multiplier": NOISE, "max_grad_norm": BOUND, "expected_batch_size": len(x)}


def opacus_hooks(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    model = GradSampleModule(model)
    optimizer = DPOptimizer(sgd(model), **opacus_options(x))
    return stepping(optimizer, lambda: losses(model(x), y).mean().backward())


class PerSampleLoss:
    reduction = "mean"  # Opacus checks this, then sets it to "none"
    __call__ = staticmethod(losses)


def opacus_ghost(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    model = GradSampleModuleFastGradientClipping(model, max_grad_norm=BOUND)
    optimizer = DPOptimizerFastGradientClipping(sgd(model), **opacus_options(x))
    loss = DPLossFastGradientClipping(model, optimizer, PerSampleLoss())
    return stepping(optimizer, lambda: loss(model(x), y).backward())


def by_vmap(model: nn.Module, x: Tensor, y: Tensor) -> Step:
    def backward() -> None:
        gradients = sample_gradients(model, x, y).values()
        norms = torch.stack([rows.flatten(1).norm(dim=1) for rows in gradients]).norm(dim=0)
        weights = (BOUND / norms).clamp_max(1) / len(x)
        for parameter, rows in zip(model.parameters(), gradients, strict=True):
            noise = torch.empty_like(parameter).normal_(0, NOISE * BOUND / len(x))
            parameter.grad = noise.add_(torch.tensordot(weights, rows, 1))

    return stepping(sgd(model), backward)


TASKS = {
    "SGD": plain,
    "SGD with noise, not clipped": noise_alone,
    "kfacopt": private,
    "kfacopt, secure_mode": partial(private, secure_mode=True),
    "Opacus, hooks": opacus_hooks,
    "Opacus, ghost": opacus_ghost,
    "vmap": by_vmap,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)  # every step has the same batch
    rounds.run("privacy", __doc__, CASES, TASKS)
