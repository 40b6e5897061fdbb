"""Unmodified frameworks drive the optimizers, on one rank and on two."""

import os

import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from tests.distributed.launch import launch
from tests.distributed.scenarios import KINDS, snapshot
from tests.helpers import flat
from tests.integration.frameworks import with_accelerate, with_lightning, with_trainer

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("ignore::UserWarning")]


def assert_trained(optimizer, steps=6):
    assert optimizer.param_groups[0]["step"] == steps
    assert optimizer.summary().coverage > 0.98
    blocks = [state for state in optimizer.state.values() if "collections" in state]
    assert {state["collections"] for state in blocks} == {3}


@pytest.mark.parametrize(
    ("framework", "variant"),
    [
        (with_trainer, "optimizers"),
        (with_trainer, "optimizer_cls_and_kwargs"),
        (with_accelerate, "bf16"),
        (with_accelerate, "fp16"),
        (with_lightning, "bf16, module"),
        (with_lightning, "bf16, parameters"),
        (with_lightning, "fp16, module"),
    ],
)
def test_training_and_resuming(kind, framework, variant, tmp_path):
    model, optimizer = framework(kind, tmp_path, variant)
    assert_trained(optimizer, steps=5 if variant == "fp16" else 6)
    optimizer.close()
    resumed, _ = framework(kind, tmp_path, variant, resume=True)
    assert torch.equal(flat(resumed), flat(model))


def on_a_rank(rank, size, folder, framework, port):
    torch.set_default_dtype(torch.float32)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in place.items()})
    results = []
    for kind in KINDS.values():
        if framework == "trainer":
            model, optimizer = with_trainer(kind, folder, "optimizer_cls_and_kwargs")
        else:
            variant = "bf16, module" if results else "bf16, parameters"
            model, optimizer = with_lightning(kind, folder, variant, devices=size, strategy="ddp")
        assert torch.distributed.get_world_size() == size
        assert_trained(optimizer)
        optimizer.close()
        results.append(snapshot(model, optimizer))
    return results


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_two_ranks_stay_identical(framework, tmp_path):
    port = LightningEnvironment().main_port  # a free one
    torch.testing.assert_close(
        *launch(on_a_rank, 2, tmp_path, framework, port, joins=False), rtol=0, atol=0
    )
