"""Workloads that fine-tune a model from Hugging Face's hub, without dropout."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data
from benchmarks.race.workloads import Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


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


def with_lora(model: nn.Module, **options: object) -> nn.Module:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", **options))


def encoder() -> nn.Module:
    from transformers import AutoModel

    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return AutoModel.from_pretrained(ENCODER, add_pooling_layer=False, **no_dropout)


def _intents(
    name: str,
    model: Callable[[int], nn.Module],
    folder: Path,
    batch_size: int,
    budget: int,
    every: int = 6,
) -> Workload:
    """BANKING77 at 16 tokens. One test row in `every` validates."""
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
        validation=encode(test[0][::every], test[1][::every]),
        criterion=F.cross_entropy,
        batch_size=batch_size,
        budget=budget,
    )


def lora(folder: Path) -> Workload:
    """Intent classification by MiniLM, with adapters on all its linear layers."""
    return _intents("lora", lambda n: TextClassifier(with_lora(encoder()), n), folder, 16, 80)


def finetune(folder: Path, every: int = 6) -> Workload:
    """The same task, with all weights of the last two of its six blocks trained."""

    def model(classes: int) -> nn.Module:
        body = encoder().requires_grad_(False)
        body.encoder.layer[-2:].requires_grad_(True)
        # Or at a rate that suits the encoder, no optimizer's head would learn within the run.
        return TextClassifier(body, classes, scale=12)

    return _intents("finetune", model, folder, 32, 60, every)
