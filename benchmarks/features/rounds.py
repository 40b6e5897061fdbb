"""Time and memory of short tasks, each as a ratio to a baseline, in interleaved rounds."""

import argparse
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import models
from benchmarks.memory import peak_bytes
from benchmarks.race.training import clock
from benchmarks.tables import Table

Task = Callable[[nn.Module, Tensor, Tensor], Callable[[], object]]
"""Sets up on a model and a batch, and returns the action to be timed."""

WARM_UP = 4


class GPTWithBatchedPositions(models.GPT):
    """The peers need position ids for each sample."""

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.shape[1], device=ids.device).repeat(len(ids), 1)
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(positions))))


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]

    def start(self, task: Task, device: torch.device) -> Callable[[], object]:
        torch.manual_seed(0)
        return task(self.model().to(device), *(x.to(device) for x in self.batch()))


def classifier(model: Callable[[], nn.Module], *shape: int) -> Case:
    return Case(model, lambda: (torch.rand(256, *shape), torch.randint(10, (256,))))


def language_model(vocabulary: int, width: int, depth: int) -> Case:
    return Case(
        lambda: GPTWithBatchedPositions(vocabulary, 64, width, depth),
        lambda: (torch.randint(vocabulary, (32, 64)), torch.randint(vocabulary, (32, 64))),
    )


def losses(logits: Tensor, y: Tensor) -> Tensor:
    """One cross-entropy for each sample."""
    each = F.cross_entropy(logits.flatten(0, -2), y.flatten(), reduction="none")
    return each.view(len(y), -1).mean(1)


def sample_gradients(model: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """By `vmap(grad)`."""

    def loss(parameters: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return losses(torch.func.functional_call(model, parameters, x[None]), y[None]).sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, y)


def compare(case: Case, tasks: Mapping[str, Task], options: argparse.Namespace) -> dict[str, str]:
    """`"time / memory"` as ratios to the first task, and that task's own in ms and MiB.

    Memory is the peak over setting up and two calls. Time is the median of the rounds' ratios.
    """
    device, memory, actions = torch.device(options.device), {}, {}
    for name, task in tasks.items():

        def twice(task: Task = task) -> None:
            action = case.start(task, device)
            action()
            action()

        try:
            twice()  # so that no library's workspace counts against whichever task is first
        except NotImplementedError:
            continue
        memory[name], actions[name] = peak_bytes(twice, device), case.start(task, device)
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(WARM_UP + options.rounds):
        for name in random.sample(list(actions), len(actions)):
            start = clock(device)
            actions[name]()
            seconds[name].append(clock(device) - start)
    base, *others = actions
    found = {base: f"{1000 * median(seconds[base]):.3g} ms / {memory[base] / 2**20:.0f} MiB"}
    for name in others:
        ratios = [own / plain for own, plain in zip(seconds[name], seconds[base], strict=True)]
        found[name] = f"{median(ratios[WARM_UP:]):.2f} / {memory[name] / memory[base]:.2f}"
    return {name: found.get(name, "unsupported") for name in tasks}


def run(file: str, description: str, cases: Mapping[str, Case], tasks: Mapping[str, Task]) -> None:
    """Runs a command that compares the tasks. It stores only rows that have every model."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--tasks", help="only those with this in their name", default="")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=13)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tasks = {k: task for i, (k, task) in enumerate(tasks.items()) if not i or options.tasks in k}
    columns = [compare(cases[name], tasks, options) for name in options.models]
    table = Table(["time / memory", *options.models], file if options.models == [*cases] else None)
    for name in tasks:
        table.add(name, *(column[name] for column in columns))
