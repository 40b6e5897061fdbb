"""One complete training run, with its own whole schedule."""

import math
import time
from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor

from benchmarks.race.contestants import Contestant
from benchmarks.race.workloads import Workload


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
        self.optimizers = contestant(self.model, lr)
        self.schedulers = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step, steps))
            for optimizer in self.optimizers
        ]
        self.batches = self._batches(torch.Generator().manual_seed(seed))
        self.batches = chain([next(self.batches)], self.batches)  # shuffling is off the clock
        self.step_times: list[float] = []

    @property
    def seconds(self) -> float:
        return sum(self.step_times)

    def _batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        inputs, targets = self.workload.train
        size = self.workload.batch_size
        while True:
            # Held by NumPy, so that it does not count toward a run's tensor memory.
            order = torch.randperm(len(inputs), generator=generator).numpy().copy()
            for rows in map(torch.from_numpy, order[: len(order) // size * size].reshape(-1, size)):
                batch = inputs[rows], targets[rows]
                yield tuple(x.to(self.device) for x in batch)

    def train(self, steps: int) -> None:
        """Take `steps` steps and time each."""
        self.model.train()
        for _ in range(steps):
            start = clock(self.device)
            self.model.zero_grad()
            inputs, targets = next(self.batches)
            self.workload.criterion(self.model(inputs), targets).backward()
            for scheduler in self.schedulers:
                scheduler.optimizer.step()
                scheduler.step()
            self.step_times.append(clock(self.device) - start)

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

    def finish(self) -> float:
        """The validation loss at the end of the schedule. A run that diverges is cut short."""
        while (left := self.steps - len(self.step_times)) > 0:
            self.train(min(left, 25))
            if not all(p.isfinite().all() for p in self.model.parameters()):
                return math.inf
        return self.validate()


def interleave(steps: Mapping[Run, int], turns: int = 40) -> None:
    """Train each run for so many steps, by turns, so that a slow spell of the machine hits all."""
    for turn in range(1, turns + 1):
        for run, total in steps.items():
            run.train(total * turn // turns - len(run.step_times))
