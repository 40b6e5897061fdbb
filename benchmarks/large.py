"""The cost of a step at GPT-2 small's and ResNet-50's shapes, on a GPU, with random data."""

import argparse
import gc
from collections.abc import Callable
from itertools import pairwise
from statistics import mean, median

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks import models
from benchmarks.contestants import BASELINE, CONTESTANTS, VARIANTS
from benchmarks.workloads import Workload, token_loss
from kfacopt.optim.defaults import ORTHOGONAL

NAMES = [BASELINE, "muon", "kfac", *VARIANTS]
LR = 3e-4
WARM_UP = 4 * ORTHOGONAL.eigen_every
"""By then the default intervals have settled."""

Batch = Callable[[int], tuple[Tensor, Tensor]]


def tokens(size: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(50_257, (size, 1025))
    return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


def images(size: int) -> tuple[Tensor, Tensor]:
    return torch.randn(size, 3, 224, 224), torch.randint(1000, (size,))


MODELS: dict[str, tuple[Callable[[], nn.Module], Batch, int]] = {
    "gpt2-small": (models.gpt2_small, tokens, 32),
    "resnet-50": (models.resnet50, images, 256),
}


def step_times(model: nn.Module, optimizers: list[Optimizer], x: Tensor, y: Tensor) -> list[float]:
    """Milliseconds for each step of one whole interval. The host never waits for the device."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(WARM_UP + ORTHOGONAL.eigen_every)]
    for mark in marks:
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = token_loss(model(x), y)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(marks[WARM_UP - 1 :])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--contestants", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--batch-size", type=int, help="by default 32 sequences, or 256 images")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("This benchmark needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| model | optimizer | mean, ms | median, ms | slowest, ms | peak memory, GiB |")
    print("|---" * 6 + "|")
    for name in options.models:
        build, batch, size = MODELS[name]
        for contestant in options.contestants:
            torch.manual_seed(0)
            with torch.device("cuda"):
                model, (x, y) = build(), batch(options.batch_size or size)
            workload = Workload(name, build, (x, y), (x, y), token_loss, "cross_entropy", len(x), 0)
            optimizers = CONTESTANTS[contestant](model, workload, LR).optimizers
            torch.cuda.reset_peak_memory_stats()
            times = step_times(model, optimizers, x, y)
            figures = " | ".join(f"{f(times):.0f}" for f in (mean, median, max))
            memory = torch.cuda.max_memory_allocated() / 2**30
            print(f"| {name} | {contestant} | {figures} | {memory:.1f} |", flush=True)
            del model, optimizers
            gc.collect()


if __name__ == "__main__":
    main()
