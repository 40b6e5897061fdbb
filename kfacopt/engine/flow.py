"""Reads from the autograd graph where each matrix's output goes, which decides its role."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from kfacopt import internals
from kfacopt.engine.graph import is_fused, leaves_viewed_by, marks
from kfacopt.layers.roles import Role

_PRODUCT = re.compile("[Mm]mBackward|Matmul|^Linear|Trilinear|Convolution|Attention|Rnn|Lstm")


class _Sources(NamedTuple):
    """A tensor's sources are the matrices that it comes from, back to the last product."""

    weights: frozenset[object] = frozenset()
    """The matrices that have been in no product yet, as for a transpose or an embedding's rows."""
    outputs: frozenset[object] = frozenset()
    """The matrices whose products it comes from, with no other product in between."""


class Flow:
    """A flow follows the matrices through the graphs of one step's forward passes.

    A matrix is hidden if its output goes into another product, or joins a residual stream that
    does. Any other is a head, so a model may have several, or none.
    """

    def __init__(self) -> None:
        self.stand_ins: dict[Tensor, Tensor] = {}
        """The tensor that a module runs on in place of a parameter, as under FSDP."""
        self.last_weight: Tensor | None = None
        """The weight that a backward pass reached first."""
        self._used: set[Tensor] = set()
        self._hidden: set[object] = set()
        self._links: list[tuple[frozenset[object], frozenset[object]]] = []
        """Pairs of sets: if any matrix of the first is hidden, so are all of the second."""
        self._compiled: set[object] = set()
        """The matrices within compiled graphs, whose order does not show."""
        self._has_checkpoints = False
        self._key = object()

    def follow(self, outputs: Iterable[Tensor]) -> None:
        """Read the part of the graph behind a module's outputs that has not been read yet."""
        checkpoint = None if internals.backward_id() is None else internals.running_node()
        if checkpoint is not None and not _is_checkpoint(checkpoint):
            return
        # A reentrant checkpoint builds its graph only now, from detached copies of its inputs.
        inputs = _Sources() if checkpoint is None else self._sources_in(checkpoint)
        for node in filter(None, (output.grad_fn for output in outputs)):
            self._mark_sources(node, inputs)
            if checkpoint is not None:
                self._links.append((self._placeholder(checkpoint), self._sources(node).outputs))

    def role(self, weight: Tensor) -> Role | None:
        """Return whether the weight is a head or hidden, or None if no graph has shown that."""
        while self._links:
            count = len(self._hidden)
            self._hidden.update(*(then for when, then in self._links if when & self._hidden))
            if len(self._hidden) == count:
                self._links = []
        in_graph = self.stand_ins.get(weight, weight)
        if in_graph in self._hidden:
            return Role.HIDDEN
        return Role.HEAD if in_graph in self._used and in_graph not in self._compiled else None

    def is_likely_head(self, weight: Tensor, was_compiled: bool) -> bool:
        """Guess whether a weight is a head, until a graph shows its role."""
        if was_compiled or self._compiled:
            return weight is self.last_weight
        # A fused loss may have taken it after the last module, unless a checkpoint hid its use.
        return weight.grad is not None and bool(self._used) and not self._has_checkpoints

    def _mark_sources(self, start: Node, inputs: _Sources) -> None:
        """Mark each node behind `start` with its sources, in the order of the forward pass."""
        pending = [start]
        while pending:
            node = pending[-1]
            if unread := [x for x in _operands(node) if self._key not in marks(x)]:
                pending += unread
            elif self._key not in marks(pending.pop()):
                leaf = getattr(node, "variable", None)
                sources = self._sources_out(node) if leaf is None else self._of_leaf(leaf, inputs)
                marks(node)[self._key] = sources

    def _of_leaf(self, leaf: Tensor, inputs: _Sources) -> _Sources:
        if not isinstance(leaf, nn.Parameter):
            return inputs
        self._used.add(leaf)
        return _Sources(weights=frozenset([leaf] if leaf.dim() > 1 else []))

    def _sources_out(self, node: Node) -> _Sources:
        """Record what the node does to the matrices that enter it, and return its sources."""
        weights, outputs = self._sources_in(node)
        if _is_checkpoint(node):
            self._has_checkpoints = True
            return _Sources(weights, outputs | self._placeholder(node))
        if is_compiled := node.name() == "CompiledFunctionBackward" and bool(weights):
            self._compiled |= weights
        is_fused_product = is_fused(node) and (
            (weights and outputs) or not weights.isdisjoint(leaves_viewed_by(node))
        )
        if is_compiled or is_fused_product or _PRODUCT.search(node.name()):
            self._hidden |= outputs
            return _Sources(outputs=weights)
        if self._adds_branches(node):
            self._links.append((weights | outputs, outputs))
        return _Sources(weights, outputs)

    def _adds_branches(self, node: Node) -> bool:
        """Return whether the node adds two branches, as a residual does, and not two losses."""
        if not node.name().startswith("AddBackward"):
            return False
        branches = sum(any(self._sources(operand)) for operand in _operands(node))
        return branches > 1 and bool(internals.result_shape(node))

    def _sources_in(self, node: Node) -> _Sources:
        by_kind = zip(_Sources(), *map(self._sources, _operands(node)), strict=True)
        return _Sources(*(frozenset().union(*sets) for sets in by_kind))

    def _sources(self, node: Node) -> _Sources:
        return marks(node).get(self._key, _Sources())

    def _placeholder(self, checkpoint: Node) -> frozenset[object]:
        """Return a placeholder for the last matrices inside a checkpoint, until they are seen."""
        return marks(checkpoint).setdefault((self._key, "token"), frozenset([object()]))


def _operands(node: Node) -> list[Node]:
    return [operand for operand, _ in node.next_functions if operand is not None]


def _is_checkpoint(node: Node) -> bool:
    return "Checkpoint" in node.name()
