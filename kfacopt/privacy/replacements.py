"""Replacements for a norm and a loss that would tie a batch's examples together."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from kfacopt.devices import working_dtype
from kfacopt.samples.mixing import BATCH_NORMS


def replace_batch_norm(model: nn.Module, groups: int = 32) -> nn.Module:
    """Put a GroupNorm (Wu and He, 2018) in place of each BatchNorm, and return the model.

    It takes over the scale and shift themselves, so an optimizer that holds them stays right. The
    running statistics are dropped; to keep a pretrained model's, use eval mode instead.

    Args:
        groups: The most in the norm of an image. A `BatchNorm1d` gets one, since a channel may be a
            single number there.
    """
    for name, part in model.named_modules():
        usual = (kind.forward for kind in BATCH_NORMS)
        if isinstance(part, BATCH_NORMS) and type(part).forward not in usual:
            raise ValueError(
                f"{name!r} ({type(part).__name__}) has a forward of its own, which would be lost. "
                "Replace it yourself first."
            )
    return _replaced(model, groups)


def _replaced(module: Any, groups: int) -> nn.Module:
    if isinstance(module, BATCH_NORMS):
        has_space = isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d)
        count = math.gcd(groups, module.num_features) if has_space else 1
        new = nn.GroupNorm(count, module.num_features, module.eps, module.affine)
        new.weight, new.bias = module.weight, module.bias
        return new.train(module.training)
    for name, child in module.named_children():
        if (replaced := _replaced(child, groups)) is not child:
            setattr(module, name, replaced)
    result: nn.Module = module
    return result


def causal_lm_loss(logits: Tensor, labels: Tensor, *, ignore_index: int = -100) -> Tensor:
    """Each sequence's mean next-token cross-entropy, `[N]`; zero for one with no token to predict.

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
    targets = F.pad(labels[:, 1:], (0, 1), value=ignore_index)
    rows = logits.flatten(0, 1).to(working_dtype(logits))
    losses = F.cross_entropy(rows, targets.flatten(), ignore_index=ignore_index, reduction="none")
    return losses.view_as(targets).sum(1) / (targets != ignore_index).sum(1).clamp_min(1)
