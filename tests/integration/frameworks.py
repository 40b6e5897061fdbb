"""Trainer, accelerate and Lightning, each with mixed precision, clipping and accumulation.

Each function trains for 6 optimizer steps, saves after 3, and with `resume` starts from that save.
"""

import os

import lightning
import torch
import transformers as hf
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

from tests.helpers import INTERVALS, Tagger, tagger_batches, token_loss
from tests.integration.test_hugging_face_models import gpt2, llama

OPTIONS = {"lr": 0.02, "loss": "cross_entropy", **INTERVALS}


def with_trainer(kind, folder, variant, resume=False):
    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())
    torch.manual_seed(0)
    model = gpt2()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(5, (96, 6))]
    arguments = hf.TrainingArguments(
        output_dir=folder / "trainer",
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    if variant == "optimizers":
        route = {"optimizers": (kind(model, **OPTIONS), None)}
    else:
        route = {"optimizer_cls_and_kwargs": (kind, dict(OPTIONS))}
    trainer = hf.Trainer(model, arguments, train_dataset=data, **route)
    trainer.train(resume_from_checkpoint=str(folder / "trainer/checkpoint-3") if resume else None)
    return model, trainer.optimizer.optimizer


def with_accelerate(kind, folder, variant, resume=False):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, mixed_precision=variant, gradient_accumulation_steps=2)
    if variant == "fp16":  # accelerate makes no scaler on a CPU. This one overflows at first.
        accelerator.native_amp, accelerator.scaler = (
            True,
            torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2**-8),
        )
    inner = Tagger()
    model, optimizer = accelerator.prepare(inner, kind(inner, **OPTIONS))
    if resume:
        accelerator.load_state(folder / "accelerate")
    for index, (x, y) in list(enumerate(tagger_batches(12)))[6 * resume :]:
        with accelerator.accumulate(model):
            accelerator.backward(token_loss(model(x), y))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        if index == 5:
            accelerator.save_state(folder / "accelerate")
    return inner, optimizer.optimizer


def with_accelerates_fsdp(kind, folder, given, resume=False):
    """In one process, the plain loop that it should equal."""
    torch.manual_seed(0)
    model, batches, rows = llama(), torch.randint(20, (6, 4, 6)), slice(None)
    # The exact curvature does not depend on how the batch is divided.
    options = OPTIONS | {"curvature": "exact", "skip": model.model.layers[1].mlp}
    optimizer = inner = kind(model if given else model.parameters(), **options)
    if "RANK" in os.environ:
        AcceleratorState._reset_state(reset_partial_state=True)
        accelerator = Accelerator(cpu=True)
        # accelerate chooses FSDP only on accelerators.
        accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap", sync_module_states=False
        )
        model, optimizer = accelerator.prepare(model, optimizer)
        rows = slice(accelerator.process_index, None, 2)
        if resume:
            accelerator.load_state(folder / "fsdp")
    # With fewer tokens, the gradients of queries and keys would be nothing but rounding error.
    for index, ids in list(enumerate(batches[:, rows, :3]))[3 * resume :]:
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        if index == 2 and optimizer is not inner:
            accelerator.save_state(folder / "fsdp")
    return model, inner


class Module(lightning.LightningModule):
    def __init__(self, kind, given):
        super().__init__()
        self.kind, self.given, self.net = kind, given, Tagger()

    def training_step(self, batch):
        return token_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.net(batch[0])

    def configure_optimizers(self):
        return self.kind(self if self.given else self.parameters(), **OPTIONS)


def with_lightning(kind, folder, variant, resume=False, **distribution):
    torch.manual_seed(0)
    module = Module(kind, given="parameters" not in variant)
    precision = {"precision": "bf16-mixed"}
    if "fp16" in variant:
        precision = {
            "plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**10))
        }
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        callbacks=ModelCheckpoint(
            folder / "lightning", "{epoch}", save_top_k=-1, enable_version_counter=False
        ),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision | distribution,
    )
    rows = [
        row for x, y in tagger_batches(6 * trainer.world_size) for row in zip(x, y, strict=True)
    ]
    saved = folder / "lightning/epoch=0.ckpt" if resume else None
    trainer.fit(module, DataLoader(rows, 8), DataLoader(rows[:8], 4), ckpt_path=saved)
    return module, trainer.optimizers[0]
