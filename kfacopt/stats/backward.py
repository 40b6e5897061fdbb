"""Backward passes whose per-sample gradients are the rows of a root of a curvature matrix."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from kfacopt.devices import full_precision
from kfacopt.estimation.hessian import check_exact_passes, curvature_vectors
from kfacopt.estimation.losses import known_loss
from kfacopt.messages import check_count
from kfacopt.samples.mixing import batch_norm_problem, problem_behind
from kfacopt.samples.recorder import Reached, Receiver, Recorder, send
from kfacopt.stats.collection import Collection, open_collections
from kfacopt.stats.passes import marked_outputs


def backward_loss(loss: Tensor, *, retain_graph: bool = False) -> None:
    """Feed the statistics as `loss.backward()` does, but compute no `.grad`, which is faster."""
    collections = _require_collections()
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError("loss must be a single number, computed with gradients enabled.")
    for collection in collections:
        collection.checked_graph([loss])
    for collection, reached in _one_pass(loss, torch.ones_like(loss), retain_graph).items():
        collection.deliver(collection.batches(reached))


def backward_ggn(
    output: Tensor,
    loss: str | nn.Module,
    *,
    target: Tensor | None = None,
    class_dim: int | None = None,
    samples: int | None = None,
    retain_graph: bool = False,
) -> None:
    """Send a root of the loss's Hessian backward, so that `Σ g gᵀ` is its GGN, `Jᵀ H J`.

    No `.grad` changes.

    Args:
        output: The logits, with the samples along the first axis.
        loss: The name of one that `KFAC` knows, which stands for a mean, or torch's module for it.
            Its reduction sets the scale; `"none"` counts as a sum.
        target: As the loss takes it. It matters only for class weights and ignored positions.
        class_dim: The axis of cross-entropy's classes: -1 for a language model's `[N, T, V]`. None
            is the one that fits the target. If 1 and -1 both do, it raises.
        samples: How many random passes to estimate from, drawn from torch's random stream. None
            is exact, and takes a pass for each of a sample's outputs, up to 1,024.
        retain_graph: Whether the forward is needed again.
    """
    _check_arguments(output, samples)
    known = known_loss(loss, class_dim)
    known.settle_axis(output, target)
    with full_precision([output.device]):
        root = known.root(output.detach(), target)
    _send_passes(output, root, samples, retain_graph, known.ignored(target))


def backward_jacobian(
    output: Tensor, *, samples: int | None = None, retain_graph: bool = False
) -> None:
    """Send each output's unit vector backward, so that `Σ g gᵀ` is `JᵀJ`, summed over the batch.

    The arguments are those of `backward_ggn`.
    """
    _check_arguments(output, samples)
    _send_passes(output, None, samples, retain_graph)


def _require_collections() -> Sequence[Collection]:
    if not (collections := open_collections.get()):
        raise RuntimeError(
            "Call this, and the forward before it, inside stats.collect(model, ...)."
        )
    return collections


def _one_pass(output: Tensor, vector: Tensor, retain_graph: bool) -> dict[Collection, Reached]:
    by_collection: dict[Collection, Reached] = {key: [] for key in _require_collections()}

    def receiver(reached: Reached) -> Receiver:
        return lambda forward, call: reached.append((forward, call))

    receivers: dict[Recorder, Receiver] = {key: receiver(x) for key, x in by_collection.items()}
    send(receivers, [output], [vector], retain_graph)
    return by_collection


def _check_arguments(output: Tensor, samples: int | None) -> None:
    _require_collections()
    if not (isinstance(output, Tensor) and output.dim() and output.requires_grad):
        raise ValueError(
            "output must be the model's logits: a tensor with the samples along its first axis, "
            "computed with gradients enabled."
        )
    check_count("samples", samples, optional=True)
    if samples is None:
        check_exact_passes(output, "The exact matrix", "Pass samples= to estimate it.")


def _send_passes(
    output: Tensor,
    root: Callable[[Tensor], Tensor] | None,
    samples: int | None,
    retain_graph: bool,
    ignored: Tensor | None = None,
) -> None:
    collections, exact = _require_collections(), samples is None
    shared = {collection: _shared_samples(collection, output, exact) for collection in collections}
    passes = samples or math.prod(output.shape[1:])
    # Where rows need not be samples none were probed. Signs cancel any cross terms on average.
    signed = exact and not any(collection.needs_samples for collection in collections)
    generator = torch.Generator().manual_seed(0) if exact else None
    for index, vector in enumerate(curvature_vectors(output, samples, generator, signed)):
        vector = (vector if root is None else root(vector)).to(output.dtype)
        retains = retain_graph or index + 1 < passes
        for collection, reached in _one_pass(output, vector, retains).items():
            must_match = exact and shared[collection] and reached
            if must_match and all(call.samples % len(output) for _, call in reached):
                raise RuntimeError(
                    f"output has {len(output)} rows, and the layers have {reached[0][1].samples} "
                    "samples. Pass it unflattened, with class_dim= if need be, or pass samples=."
                )
            batches = collection.batches(reached, shared[collection])
            for batch in batches:
                batch.index, batch.passes, batch.of_jacobian = index, passes, exact and root is None
                batch.output_shape, batch.ignored = None, ignored if len(batches) == 1 else None
            collection.deliver(batches)


def _shared_samples(collection: Collection, output: Tensor, exact: bool) -> int | None:
    """Return the number of the output's rows, if each is one sample in every forward behind it."""
    graph = collection.checked_graph([output])
    if any(marked_outputs(collection.mark, output)):
        return None  # it takes a pass for each sample, which checks the rest
    if exact:
        # One pass serves all samples only if each row of the output is a sample of its own.
        if collection.needs_samples:
            problem = problem_behind(collection, graph, [(output, 0)], len(output))
        elif problem := batch_norm_problem(collection.model):
            problem += " Or pass samples=."
        if problem:
            raise RuntimeError(f"The exact matrix would be wrong. {problem}")
        return len(output)
    several = len({forward for _, forward in graph.taps.values()}) > 1
    joins = several and not problem_behind(collection, graph, [(output, 0)], len(output))
    return len(output) if joins else None
