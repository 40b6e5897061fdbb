"""Finds tensors in whatever a model takes and returns, and the graph behind them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    elif isinstance(logits := getattr(value, "logits", None), Tensor):
        yield logits


def logits_in(output: object) -> Tensor | None:
    """The output itself, its "logits" key or its `logits` field. A scalar is a loss, not logits."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    logits = getattr(output, "logits", output)
    return logits if isinstance(logits, Tensor) and logits.dim() else None


def masked_positions(inputs: object) -> Tensor | None:
    """`[N, T]`, if the model was given Hugging Face's `attention_mask`, alone or in a batch."""
    if isinstance(inputs, Mapping):
        mask = inputs.get("attention_mask")
        return mask == 0 if isinstance(mask, Tensor) and mask.dim() == 2 else None
    for item in inputs if isinstance(inputs, tuple) else ():
        if (mask := masked_positions(item)) is not None:
            return mask
    return None


def edge_before_casts(logits: Tensor) -> GradientEdge:
    """Where the logits enter the graph, before any change of precision.

    accelerate returns a float32 copy of the logits, while the loss was taken from the original.
    """
    edge = get_gradient_edge(logits)
    while edge.node.name() == "ToCopyBackward0":
        source, output_nr = edge.node.next_functions[0]
        assert source is not None
        edge = GradientEdge(source, output_nr)
    return edge


def nodes_behind(
    starts: Iterable[Node | None], is_end: Callable[[Node], bool] = lambda node: False
) -> Iterator[Node]:
    """Each node once, from `starts` back to the leaves, without entering an end."""
    pending = [node for node in dict.fromkeys(starts) if node is not None]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for source, _ in node.next_functions:
            if source is not None and source not in seen and not is_end(source):
                seen.add(source)
                pending.append(source)


def new_nodes_behind(starts: Iterable[Node | None], walker: object) -> Iterator[Node]:
    """`nodes_behind`, as far as this walker's earlier starts.

    Where a model's parts are called one by one, each walk then covers one part.
    """
    own = [node for node in starts if node is not None]
    for node in own:
        marks(node)[walker] = True
    return nodes_behind(own, lambda node: walker in marks(node))


@contextmanager
def gradients_shown(
    outputs: Iterable[Tensor], show: Callable[[Node, Sequence[Tensor]], None]
) -> Iterator[None]:
    """Within this, call `show(node, gradients)` as each node behind the outputs gets any."""

    def hook(node: Node, grads: Sequence[Tensor | None]) -> None:
        if given := [grad for grad in grads if grad is not None and grad.numel()]:
            show(node, given)

    with ExitStack() as stack:
        for node in nodes_behind(y.grad_fn for y in outputs):
            stack.enter_context(node.register_prehook(partial(hook, node)))
        yield


def marks(node: Any) -> dict[object, Any]:
    """A place for notes that go when the graph goes. torch declares it as a method."""
    return node.metadata


def consumers_among(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node, those of `nodes` that take its result."""
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source, _ in node.next_functions:
            if source is not None:
                consumers[source].append(node)
    return consumers
