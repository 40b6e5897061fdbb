"""Prints a benchmark's rows as Markdown, and stores them in `results/` as CSV."""

import csv
import platform
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import torch

FOLDER = Path(__file__).parent / "results"


def read(name: str) -> list[list[str]]:
    """Returns a stored table, header first. Its last column says where each row comes from."""
    with (FOLDER / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


class Table:
    """Prints each row as it comes and, if it has a name, stores it.

    A row replaces the stored one whose first `keys` cells are the same, so a partial run keeps
    the others. A new header starts the file afresh.
    """

    def __init__(self, header: Sequence[str], name: str | None = None, keys: int = 1) -> None:
        self.header, self.name, self.keys = [*header, "source"], name, keys
        print("\n|", " | ".join(header), "|\n|" + "---|" * len(header))

    def add(self, *cells: str) -> None:
        print("|", " | ".join(cells), "|", flush=True)
        if self.name is None:
            return
        path = FOLDER / f"{self.name}.csv"
        header, *rows = read(self.name) if path.exists() else [self.header]
        by_key = {tuple(row[: self.keys]): row for row in rows} if header == self.header else {}
        device = torch.cuda.get_device_name() if torch.cuda.is_initialized() else platform.machine()
        source = f"{date.today()}; torch {torch.__version__}; {device}"
        by_key[cells[: self.keys]] = [*cells, source]
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([self.header, *by_key.values()])
