"""No rank may report a lower epsilon than its weights have cost."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.launch import device, launch
from tests.helpers import mlp
from tests.privacy.mechanism import SIZES, private, spent, step_on


def train_one_step(optimizer, model):
    (x,) = optimizer.loader(torch.ones(20, 3), steps=1)
    step_on(optimizer, model, x.to(device()))


def epsilon_after_rank_zero_trained_alone(rank, size, folder):
    model = mlp(3, 2).to(device())
    alone = private(model, process_group="alone", **SIZES)
    if rank == 0:
        train_one_step(alone, model)
        torch.save(alone.state_dict(), folder / "optimizer.pt")
    alone.close()
    optimizer = private(DistributedDataParallel(model), **SIZES)  # DDP copies rank 0's weights
    with pytest.raises(RuntimeError, match="the privacy ledger"):
        train_one_step(optimizer, model)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    train_one_step(optimizer, model)
    return optimizer.epsilon(1e-5)


def test_ranks_with_the_same_weights_must_have_the_same_ledger(tmp_path):
    epsilons = launch(epsilon_after_rank_zero_trained_alone, 2, tmp_path)
    assert epsilons == pytest.approx([spent((0.1, 2, 2))] * 2)
