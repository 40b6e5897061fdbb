"""Imports point one way, and torch's private API stays in one file."""

import ast
import re
from pathlib import Path

import pytest

import kfacopt

ROOT = Path(kfacopt.__file__).parent
ORDER = [
    "internals",
    "messages",
    "containers",
    "devices",
    "isolation",
    "layers",
    "contractions",
    "engine",
    "distributed",
    "samples",
    "estimation",
    "preconditioners",
    "least_squares",
    "optim",
    "stats",
    "curvature",
    "diagnostics",
    "privacy",
]
SOURCES = sorted(path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_file_keeps_to_its_place(path):
    part = path.relative_to(ROOT).parts[0].removesuffix(".py")
    allowed = set(ORDER[: ORDER.index(part) + 1]) - (
        {"engine"} if part in ("estimation", "preconditioners") else set()
    )
    assert {name.split(".")[1] for name in imports(path) if name.startswith("kfacopt.")} <= allowed

    source = path.read_text(encoding="utf-8")
    # The other two watch an optimizer or look for modules, and tap nothing.
    assert part in ("engine", "privacy", "least_squares") or not re.search(
        r"register_(?!prehook)\w*hook", source
    )
    assert part == "distributed" or not any("torch.distributed" in name for name in imports(path))
    # The foreach operations are documented, despite their underscore.
    private = re.search(r"torch(\.\w+)*\._(?!foreach_)[a-zA-Z]", source)
    assert path.name == "internals.py" or not private
