"""The files in `tuned/`: for one workload, what each contestant's untimed runs found."""

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Record:
    steps: int
    """The length of the grid's runs."""
    grid: dict[str, float] = field(default_factory=dict)
    """The validation loss at each learning rate, with seed 0."""
    options: dict[str, float] = field(default_factory=dict)
    """The contestant's other arguments."""
    decays: dict[str, float] = field(default_factory=dict)
    """Where weight decay is tuned, the loss at each, at the first grid's best learning rate."""
    losses: list[dict[str, float]] = field(default_factory=list)
    """For each seed of the race, the loss of runs of several lengths at the best `lr`."""
    crossings: list[float | None] = field(default_factory=list)
    """For each seed, the steps to AdamW's loss. None is a miss."""

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int):
            raise ValueError(f"steps is {self.steps!r}, not a whole number")
        tables = self.grid, self.options, self.decays, *self.losses
        values = [x for table in tables for x in table.values()]
        for value in values + [x for x in self.crossings if x is not None]:
            if not isinstance(value, int | float) or math.isnan(value):
                raise ValueError(f"{value!r} is not a number")

    @property
    def lr(self) -> float:
        return float(min(self.grid, key=self.grid.__getitem__))


def read(path: Path) -> dict[str, Record]:
    try:
        saved = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: Record(**fields) for name, fields in saved.items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or delete it.") from None


def write(path: Path, name: str, record: Record) -> None:
    """Replace one record. The others are read afresh, as another process may be at work on them."""
    records = {key: asdict(value) for key, value in (read(path) | {name: record}).items()}
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(records, indent=2) + "\n")
    draft.replace(path)
