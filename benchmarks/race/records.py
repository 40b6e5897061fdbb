"""The files in `tuned/`: for one workload, what each contestant's untimed runs found."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Record:
    steps: int
    """The length of the runs that tune."""
    options: dict[str, float] = field(default_factory=dict)
    """The best that are known, with `lr`. Tuning starts from these."""
    trials: dict[str, float] = field(default_factory=dict)
    """The validation loss under each set of options that was tried, with seed 0."""
    losses: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each seed of the race, the loss of runs of several lengths with the best options."""
    crossings: list[float | None] = field(default_factory=list)
    """For each seed, the steps to AdamW's loss. None is a miss."""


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
