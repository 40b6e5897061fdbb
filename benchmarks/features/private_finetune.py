"""MiniLM with LoRA learns BANKING77 privately, under Adam or KFAC. All clip at 1."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Adam
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from benchmarks import data
from benchmarks.race import pretrained
from benchmarks.race.training import schedule
from benchmarks.tables import Table
from kfacopt import KFAC
from kfacopt.privacy import PrivateOptimizer, noise_multiplier_for

DELTA, BATCH, PHYSICAL, TOKENS = 1e-5, 500, 64, 24
Rows = list[tuple[Tensor, int]]


def collate(rows: Rows, multiple: int = 1) -> tuple[Tensor, Tensor]:
    ids = pad_sequence([x for x, _ in rows], batch_first=True)
    return F.pad(ids, (0, -ids.shape[1] % multiple)), torch.tensor([y for _, y in rows])


def private_steps(
    model: nn.Module,
    inner: torch.optim.Optimizer,
    rows: Rows,
    epsilon: float,
    epochs: int,
    **whiten,
) -> Iterator[None]:
    """Trains the model, and yields after each step."""
    sizes = {"expected_batch_size": BATCH, "dataset_size": len(rows)}
    noise = noise_multiplier_for(epsilon, DELTA, epochs=epochs, **sizes)
    options = {"noise_multiplier": noise, "physical_batch_size": PHYSICAL, **sizes, **whiten}
    optimizer = PrivateOptimizer(inner, model, max_norm=1.0, **options)
    for _ in range(epochs):
        for batch in optimizer.loader(rows, collate_fn=partial(collate, multiple=4)):
            optimizer.backward(lambda one: F.cross_entropy(model(one[0]), one[1]), batch)
            optimizer.step()
            yield
    optimizer.close()


def adam_like_kfac(parameters: list[Tensor], lr: float) -> Adam:
    """Adam with about KFAC's momentum, and like it with twice the adapters' step for the head."""
    groups = [{"params": parameters[:-2]}, {"params": parameters[-2:], "lr": 2 * lr}]
    return Adam(groups, lr, betas=(0.7, 0.999))


def run(train: Callable, kind: Callable, rows: Rows, lr: float, epochs: int, seed: int):
    """The model, and the processor's seconds."""
    torch.manual_seed(seed)
    encoder = pretrained.with_lora(pretrained.encoder())
    model = pretrained.TextClassifier(encoder, classes=77).train()
    inner = kind([p for p in model.parameters() if p.requires_grad], lr)
    factor = partial(schedule, steps=epochs * (len(rows) // BATCH))
    start, scheduler = time.process_time(), torch.optim.lr_scheduler.LambdaLR(inner, factor)
    for _ in train(model, inner, rows, epochs=epochs):
        scheduler.step()
    return model, time.process_time() - start


def main(options: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(pretrained.ENCODER)
    encode = partial(tokenizer, truncation=True, max_length=TOKENS)
    splits = [data.banking77(options.banking77, part) for part in ("train", "test")]
    names = sorted(set(splits[0][1]))
    train, test = (
        [
            (torch.tensor(x), names.index(y))
            for x, y in zip(encode(texts).input_ids, intents, strict=True)
        ]
        for texts, intents in splits
    )
    lines = [x for x in data.read_text(options.text).splitlines() if len(x) > 30][:2560]
    public = DataLoader(
        [(torch.tensor(x), 0) for x in encode(lines).input_ids], 256, collate_fn=collate
    )
    trainers = {
        "adam": (private_steps, Adam),
        "adam-like-kfac": (private_steps, adam_like_kfac),
        "kfac": (private_steps, KFAC),
        "whitened-adam": (partial(private_steps, whiten=public, loss="cross_entropy"), Adam),
    }
    header = ["ε", "trainer", "lr", "seed", "test accuracy, %", "seconds"]
    table = Table(header, "private_finetune", keys=4)
    for epsilon, name, lr, seed in product(
        options.epsilons, options.trainers, options.lrs, options.seeds
    ):
        trainer, kind = trainers[name]
        trainer = partial(trainer, epsilon=epsilon)
        model, seconds = run(trainer, kind, train, lr, options.epochs, seed)
        with torch.no_grad():
            batches = DataLoader(test, 256, collate_fn=collate)
            right = sum(int((model.eval()(x).argmax(1) == y).sum()) for x, y in batches)
        accuracy = 100 * right / len(test)
        table.add(f"{epsilon:g}", name, f"{lr:g}", str(seed), f"{accuracy:.1f}", f"{seconds:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.features.private_finetune", description=__doc__
    )
    parser.add_argument("--banking77", type=Path, required=True)
    parser.add_argument("--text", type=Path, required=True, help="public text, to whiten by")
    parser.add_argument("--epsilons", type=float, nargs="+", default=[3])
    parser.add_argument("--trainers", nargs="+", default=["adam", "kfac", "whitened-adam"])
    parser.add_argument("--lrs", type=float, nargs="+", default=[0.02])
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # the peer's own
    main(parser.parse_args())
