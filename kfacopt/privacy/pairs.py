"""Finds a loss that compares each example with the others, as in-batch negatives do.

If the others' side needs no gradient, only the shape of the comparison shows it.
"""

import re
from collections.abc import Sequence

from torch.autograd.graph import Node

from kfacopt.engine import internals

_COMPARES = re.compile("(Mm|Bmm|Addmm|Baddbmm|Cdist|EuclideanDist|Add|Sub|Mul|Div|Expand)Backward")


class Pairs:
    """An axis may be as long as the batch by chance. One batch of another size shows that."""

    def __init__(self) -> None:
        self._cleared: set[tuple[int, int]] = set()

    def problem(self, nodes: Sequence[Node], samples: int) -> str | None:
        """`nodes` are those between the model's outputs and the losses."""

        def long_axes(node: Node, number: int = 0) -> int:
            return internals.result_shape(node, number).count(samples)

        kind = hash(tuple(node.name() for node in nodes))
        for place, node in enumerate(nodes if samples > 1 else ()):
            if not _COMPARES.match(node.name()) or (kind, place) in self._cleared:
                continue
            if long_axes(node) < 2:
                self._cleared.add((kind, place))
            elif all(long_axes(x, n) < long_axes(node) for x, n in node.next_functions if x):
                shape = internals.result_shape(node, 0)
                return (
                    f"The loss makes a tensor of shape {shape} from {samples} examples, as it "
                    "would to compare each with the others."
                )
        return None
