"""Replaces BatchNorm and the usual language-model loss, which would tie examples together."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.estimation.cross_entropy import next_token_labels
from kfacopt.samples.mixing import BATCH_NORMS


def replace_batch_norm(model: nn.Module, groups: int = 32) -> nn.Module:
    """Put a GroupNorm (Wu and He, 2018) in place of each BatchNorm, and return the model.

    It takes over the scale and shift themselves, so an optimizer that holds them stays right. The
    running statistics are dropped; to keep a pretrained model's, use eval mode instead.

    Args:
        groups: The most groups for an image's norm. A `BatchNorm1d` gets one, since a channel may
            be a single number there.
    """
    standard_forwards = [kind.forward for kind in BATCH_NORMS]
    for name, part in model.named_modules():
        if isinstance(part, BATCH_NORMS) and type(part).forward not in standard_forwards:
            raise ValueError(
                f"{name!r} ({type(part).__name__}) has a forward of its own, which would be lost. "
                "Replace it yourself first."
            )
    if isinstance(model, BATCH_NORMS):
        has_space = isinstance(model, nn.BatchNorm2d | nn.BatchNorm3d)
        count = math.gcd(groups, model.num_features) if has_space else 1
        norm = nn.GroupNorm(count, model.num_features, model.eps, model.affine)
        norm.weight, norm.bias = model.weight, model.bias
        return norm.train(model.training)
    for name, part in list(model.named_modules(remove_duplicate=False)):
        if isinstance(part, BATCH_NORMS):
            model.set_submodule(name, replace_batch_norm(part, groups))
    return model


def causal_lm_loss(logits: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Return each sequence's mean next-token cross-entropy, `[N]`, or zero if it has no target.

    The usual loss divides by the whole batch's count of tokens, which ties the examples together.

    Args:
        logits: `[N, T, vocabulary]`. Position t predicts label t + 1.
        labels: `[N, T]`, not shifted, as a Hugging Face model takes them.
    """
    if logits.dim() != 3 or logits.shape[:2] != labels.shape:
        raise ValueError(
            f"logits must be [N, T, vocabulary] and labels [N, T], not {list(logits.shape)} and "
            f"{list(labels.shape)}."
        )
    targets = next_token_labels(labels, ignore_index)
    rows = logits.flatten(0, 1).to(working_dtype(logits))
    losses = F.cross_entropy(rows, targets.flatten(), ignore_index=ignore_index, reduction="none")
    return losses.view_as(targets).sum(1) / (targets != ignore_index).sum(1).clamp_min(1)
