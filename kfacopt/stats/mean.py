"""The loss and gradient of a whole data set."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from kfacopt.containers import call_model, tensors_in
from kfacopt.devices import zeros
from kfacopt.distributed.placement import ranks_sharing
from kfacopt.distributed.ranks import ProcessGroup
from kfacopt.layers.discovery import unwrap

_CLASS_LOSSES = nn.CrossEntropyLoss, nn.NLLLoss


def mean_gradient(
    model: nn.Module,
    batches: Iterable[tuple[Any, Any]],
    loss: Callable[[Any, Any], Tensor],
    *,
    process_group: ProcessGroup | None = None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the mean loss over all ranks' samples, and its gradient by name, not in `.grad`.

    Args:
        batches: This rank's `(input, target)` pairs, on the model's device. Ranks may have
            different numbers of them.
        loss: Called as `loss(model(input), target)`. It gives the batch's mean, or one loss for
            each sample, or is a module whose reduction is `"sum"`. Batches count by their number
            of samples; under `nn.CrossEntropyLoss` or `nn.NLLLoss`, by what its mean divides by.
        process_group: The ranks that share the data set, as for `KFAC`.
    """
    if not callable(loss):
        raise TypeError(f"loss must be a function such as nn.CrossEntropyLoss(), not {loss!r}.")
    ranks, model = ranks_sharing(model, process_group, {}), unwrap(model)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not named:
        raise ValueError("The model has no trainable parameter.")
    sums = [zeros(p, *p.shape) for p in named.values()]
    total, count = sums[0].new_zeros(()), sums[0].new_zeros(())
    for inputs, target in batches:
        with torch.enable_grad():
            output = call_model(model, inputs)
            if isinstance(loss, _CLASS_LOSSES) and loss.reduction == "mean":
                weight = mean_divisor(loss, target, class_dim=1)
            else:
                weight = len(next(x for x in tensors_in((target, output)) if x.dim()))
            if not weight:
                continue
            value = loss(output, target).mean()
        grads = torch.autograd.grad(value, list(named.values()), materialize_grads=True)
        scale = 1 if getattr(loss, "reduction", None) == "sum" else weight
        for grad_sum, grad in zip(sums, grads, strict=True):
            grad_sum.add_(grad, alpha=scale)
        total += scale * value.detach().to(total)
        count += weight
    ranks.all_reduce_sum([total, count, *sums])
    if not count:
        raise ValueError("batches holds no sample that the loss counts.")
    return total / count, {name: x / count.to(x) for name, x in zip(named, sums, strict=True)}


def mean_divisor(loss: nn.Module, target: Tensor, class_dim: int | None = None) -> float:
    """Return what the loss divides by under `reduction="mean"`.

    Without `class_dim`, probabilities count once for each class, a factor that all batches share.
    """
    if isinstance(loss, _CLASS_LOSSES) and not target.is_floating_point():
        labels, weight = target[target != loss.ignore_index], loss.weight
        return len(labels) if weight is None else float(weight.to(labels.device)[labels].sum())
    return target.numel() // (1 if class_dim is None else target.shape[class_dim])
