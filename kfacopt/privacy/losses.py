"""Losses in which each example depends on itself alone."""

import torch.nn.functional as F
from torch import Tensor

from kfacopt.devices import working_dtype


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
