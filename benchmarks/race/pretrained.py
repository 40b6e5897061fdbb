"""Workloads that fine-tune a model from Hugging Face's hub, without dropout."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data
from benchmarks.race import workloads
from benchmarks.race.workloads import Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "distilbert/distilgpt2"
RESNET = "microsoft/resnet-18"


class TextClassifier(nn.Module):
    """An encoder's mean over the tokens that are not padding, times `scale`, and a new head."""

    def __init__(self, encoder: nn.Module, classes: int, scale: float = 1.0) -> None:
        super().__init__()
        self.encoder, self.scale = encoder, scale
        self.head = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, ids: Tensor) -> Tensor:
        mask = ids != self.encoder.config.pad_token_id
        tokens = self.encoder(ids, attention_mask=mask).last_hidden_state * mask.unsqueeze(2)
        return self.head(self.scale * tokens.sum(1) / mask.sum(1, keepdim=True))


class Logits(nn.Module):
    """A Hugging Face model that takes one tensor and returns one."""

    def __init__(self, model: nn.Module, prepare: Callable[[Tensor], Tensor] = torch.clone) -> None:
        super().__init__()
        self.model, self.prepare = model, prepare

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(self.prepare(inputs)).logits


def with_lora(model: nn.Module, **options: object) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", **options))


def encoder() -> nn.Module:
    from transformers import AutoModel

    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return AutoModel.from_pretrained(ENCODER, add_pooling_layer=False, **no_dropout)


def _intents(
    name: str, model: Callable[[int], nn.Module], folder: Path, batch_size: int, budget: int
) -> Workload:
    """BANKING77 at 16 tokens. Every third test row validates. `model` takes the class count."""
    from transformers import AutoTokenizer

    train, test = data.banking77(folder, "train"), data.banking77(folder, "test")
    tokenizer, names = AutoTokenizer.from_pretrained(ENCODER), sorted({*train[1], *test[1]})

    def encode(texts: list[str], intents: list[str]) -> tuple[Tensor, Tensor]:
        ids = tokenizer(texts, padding="max_length", truncation=True, max_length=16).input_ids
        return torch.tensor(ids), torch.tensor(list(map(names.index, intents)))

    return Workload(
        name=name,
        model=lambda: model(len(names)),
        train=encode(*train),
        validation=encode(test[0][::3], test[1][::3]),
        criterion=F.cross_entropy,
        loss="cross_entropy",
        batch_size=batch_size,
        budget=budget,
    )


def lora(folder: Path) -> Workload:
    """Intent classification by MiniLM, with adapters on all its linear layers."""
    return _intents("lora", lambda n: TextClassifier(with_lora(encoder()), n), folder, 16, 100)


def finetune(folder: Path) -> Workload:
    """The same task, with all weights trained but the embeddings."""

    def model(classes: int) -> nn.Module:
        body = encoder()
        body.embeddings.requires_grad_(False)
        # Or at a rate that suits the encoder, no optimizer's head would learn within the run.
        return TextClassifier(body, classes, scale=12)

    return _intents("finetune", model, folder, 64, 50)


def finetune_16(folder: Path) -> Workload:
    """finetune with fewer rows in a batch than the layers are wide."""
    return replace(finetune(folder), name="finetune-16", batch_size=16, budget=100)


def lora_lm(text: str, train_characters: int = 1_000_000) -> Workload:
    """Next-token prediction by distilgpt2 with adapters. Every 16th window validates."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def model() -> nn.Module:
        options = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "use_cache": False}
        decoder = AutoModelForCausalLM.from_pretrained(DECODER, **options)
        return Logits(with_lora(decoder, fan_in_fan_out=True))

    tokenizer, parts = (
        AutoTokenizer.from_pretrained(DECODER),
        workloads.split(text, train_characters),
    )
    train, validation = (torch.tensor(tokenizer(x, verbose=False).input_ids) for x in parts)
    whole = workloads.next_token("lora-lm", model, train, validation, batch_size=4, budget=60)
    return replace(whole, validation=tuple(x[::16] for x in whole.validation))


def resnet(folder: Path) -> Workload:
    """Fashion-MNIST at 56 pixels, by ImageNet's ResNet-18. Every tenth test image validates."""
    from transformers import AutoModelForImageClassification

    def as_photographs(images: Tensor) -> Tensor:
        return F.interpolate((images - 0.45) / 0.225, 56, mode="bilinear").expand(-1, 3, -1, -1)

    def model() -> nn.Module:
        options = {"num_labels": 10, "ignore_mismatched_sizes": True}
        network = AutoModelForImageClassification.from_pretrained(RESNET, **options)
        return Logits(network, as_photographs)

    base = workloads.cnn(folder)
    validation = tuple(x[::10] for x in base.validation)
    return replace(
        base, name="resnet", model=model, validation=validation, batch_size=32, budget=60
    )
