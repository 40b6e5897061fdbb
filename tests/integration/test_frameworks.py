"""Unmodified frameworks drive the optimizers, on one rank and on two."""

import argparse
import os
from functools import partial

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState
from lightning.pytorch.plugins.environments import LightningEnvironment

from kfacopt import EKFAC, KFAC
from tests.distributed.launch import launch
from tests.distributed.scenarios import CAN_SHARD, KINDS, snapshot
from tests.helpers import flat
from tests.integration.frameworks import (
    with_accelerate,
    with_accelerates_fsdp,
    with_lightning,
    with_trainer,
)
from tests.integration.test_hugging_face_models import gpt2

pytestmark = [pytest.mark.float32, pytest.mark.filterwarnings("ignore::UserWarning")]
DDP = {"devices": 2, "strategy": "ddp"}


def assert_trained(optimizer, steps=6):
    assert optimizer.param_groups[0]["step"] == steps
    assert optimizer.summary().coverage > 0.98
    blocks = [state for state in optimizer.state.values() if "collections" in state]
    assert {state["collections"] for state in blocks} == {3}


@pytest.mark.parametrize(
    ("framework", "variant", "name"),
    [
        (with_trainer, "optimizers", "EKFAC"),
        (with_trainer, "optimizer_cls_and_kwargs", "KFAC"),
        (with_accelerate, "bf16", "DiagGGN"),
        (with_accelerate, "fp16", "KFAC"),
        (with_lightning, "bf16, module", "KFAC"),
        (with_lightning, "bf16, parameters", "EKFAC"),
        (with_lightning, "fp16, module", "DiagGGN"),
    ],
)
def test_training_and_resuming(framework, variant, name, tmp_path):
    kind = KINDS[name]
    model, optimizer = framework(kind, tmp_path, variant)
    assert_trained(optimizer, steps=5 if variant == "fp16" else 6)
    optimizer.close()
    resumed, _ = framework(kind, tmp_path, variant, resume=True)
    assert torch.equal(flat(resumed), flat(model))


def test_trainers_rate_and_decay_are_taken(tmp_path):
    def optimizer(**options):
        rates = {"learning_rate": 1e-5, "weight_decay": 0.3}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, report_to="none", **rates)
        trainer = hf.Trainer(gpt2(), arguments, optimizer_cls_and_kwargs=(KFAC, options))
        trainer.create_optimizer()
        trainer.optimizer.close()
        return [(x["lr"], x["weight_decay"]) for x in trainer.optimizer.param_groups]

    AcceleratorState._reset_state(reset_partial_state=True)
    assert optimizer() == [(1e-5, 0.3), (1e-5, 0)]
    assert optimizer(lr=0.003, model=gpt2()) == [(0.003, 0.3)]


def test_another_objects_arguments_are_not_taken_for_trainers():
    class Script:
        args = argparse.Namespace(learning_rate=1.0)

        def create_optimizer(self):
            return KFAC(torch.nn.Linear(2, 2))

    assert Script().create_optimizer().defaults["lr"] == 3e-3


def on_a_rank(rank, size, folder, port):
    torch.set_default_dtype(torch.float32)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    os.environ.update({key: str(value) for key, value in place.items()})
    runs = {
        "trainer": partial(with_trainer, KFAC, folder, "optimizer_cls_and_kwargs"),
        "lightning": partial(with_lightning, KFAC, folder, "bf16, parameters", **DDP),
        "lightning, module": partial(with_lightning, EKFAC, folder, "bf16, module", **DDP),
    }
    for given in [False, True] * CAN_SHARD:
        runs["fsdp", given] = partial(with_accelerates_fsdp, KFAC, folder, given)
        runs["resumed", given] = partial(with_accelerates_fsdp, KFAC, folder, given, resume=True)
    results = {}
    for name, run in runs.items():
        model, optimizer = run()
        assert torch.distributed.get_world_size() == size
        if isinstance(name, str):
            assert_trained(optimizer)
        optimizer.close()
        results[name] = snapshot(model, optimizer)["weights"]
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    port = LightningEnvironment().main_port  # a free one
    return launch(on_a_rank, 2, tmp_path_factory.mktemp("ranks"), port, joins=False)


def test_two_ranks_stay_identical(ranks):
    torch.testing.assert_close(*ranks, rtol=0, atol=0)


@pytest.mark.skipif(not CAN_SHARD, reason="torch cannot shard on a CPU")
@pytest.mark.parametrize("given", [True, False], ids=["model", "parameters"])
def test_accelerates_fsdp_equals_one_process_and_resumes(ranks, given):
    model, _ = with_accelerates_fsdp(KFAC, None, given)
    torch.testing.assert_close(ranks[0]["fsdp", given], flat(model), rtol=0, atol=1e-3)
    assert torch.equal(ranks[0]["resumed", given], ranks[0]["fsdp", given])
