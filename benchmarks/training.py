"""One complete training run, with its own whole schedule."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from benchmarks.workloads import Workload

Contestant = Callable[[nn.Module, Workload, float], Optimizer]


@dataclass(frozen=True)
class Result:
    steps: int
    seconds: float
    loss: float


def clock(device: torch.device) -> float:
    """Seconds, once the device has done all it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def schedule(step: int, steps: int) -> float:
    """The learning rate's factor: up over the first 5%, flat, then down over the last 60%."""
    return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.6 * steps))


class Run:
    """A seeded model and optimizer. The seed fixes the weights and the order of the batches."""

    def __init__(
        self,
        workload: Workload,
        contestant: Contestant,
        lr: float,
        steps: int,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        torch.manual_seed(seed)
        self.workload, self.steps, self.device = workload, steps, torch.device(device)
        self.model = workload.model().to(self.device)
        self.optimizer = contestant(self.model, workload, lr)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: schedule(step, steps)
        )
        self.batches = self._batches(torch.Generator().manual_seed(seed))
        self.seconds = 0.0

    def _batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, targets = self.workload.train
        size = self.workload.batch_size
        while True:
            order = torch.randperm(len(inputs), generator=generator)
            for rows in order[: len(order) // size * size].view(-1, size):
                yield inputs[rows].to(self.device), targets[rows].to(self.device)

    def train(self, steps: int) -> None:
        """Take `steps` steps and add their time to `seconds`."""
        self.model.train()
        start = clock(self.device)
        for _ in range(steps):
            inputs, targets = next(self.batches)
            self.optimizer.zero_grad()
            self.workload.criterion(self.model(inputs), targets).backward()
            self.optimizer.step()
            self.scheduler.step()
        self.seconds += clock(self.device) - start

    @torch.no_grad()
    def validate(self) -> float:
        """The mean validation loss, infinite for a run that diverged. The clock does not run."""
        self.model.eval()
        inputs, targets = self.workload.validation
        total = sum(
            len(x)
            * self.workload.criterion(self.model(x.to(self.device)), y.to(self.device)).item()
            for x, y in zip(inputs.split(256), targets.split(256), strict=True)
        )
        return total / len(inputs) if math.isfinite(total) else math.inf

    def finish(self) -> Result:
        self.train(self.steps)
        return Result(self.steps, self.seconds, self.validate())
