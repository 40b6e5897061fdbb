"""Fine-tune a pretrained text classifier with LoRA and Hugging Face's Trainer.

It trains twice, with AdamW and with KFAC, at the rate that suits AdamW on BANKING77's train.csv
(Casanueva et al., 2020). Any CSV file with a header, texts and their labels will do.

pip install transformers accelerate peft
python examples/with_trainer.py train.csv [--columns text category] [--optimizer KFAC]
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import kfacopt

OPTIMIZERS = ["AdamW", "KFAC", "EKFAC", "DiagGGN"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("table", type=Path)
parser.add_argument("--columns", nargs=2, default=["text", "category"], metavar=("TEXT", "LABEL"))
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS[:2])
parser.add_argument("--lr", type=float, default=7e-3)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

try:
    with args.table.open(encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file, restval="", strict=True))
    pairs = [[record[column].strip() for column in args.columns] for record in records]
except (OSError, UnicodeDecodeError, csv.Error) as error:
    parser.error(f"cannot read {args.table} as UTF-8 CSV: {error}")
except KeyError as error:
    parser.error(f"{args.table} has no column {error} in its comma-separated first line.")
pairs = [pair for pair in pairs if all(pair)]
classes = sorted({label for _, label in pairs})
if len(pairs) < 10 or len(classes) < 2:
    parser.error(f"{args.table} needs at least 10 labelled texts, of two classes or more.")

tokenizer = AutoTokenizer.from_pretrained(args.model)
rows = [
    {**tokenizer(text, truncation=True, max_length=32), "labels": classes.index(label)}
    for text, label in random.Random(0).sample(pairs, len(pairs))
]
held_out = len(rows) // 10


def fine_tune(name: str, folder: str) -> str:
    set_seed(args.seed)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(classes))
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    settings = TrainingArguments(
        folder,
        learning_rate=args.lr,
        max_steps=args.steps,
        warmup_steps=args.steps // 10,
        per_device_train_batch_size=16,
        seed=args.seed,
        save_strategy="no",
        report_to="none",
    )
    options = {"loss": "cross_entropy"}
    trainer = Trainer(
        model,
        settings,
        train_dataset=rows[held_out:],
        eval_dataset=rows[:held_out],
        processing_class=tokenizer,
        optimizer_cls_and_kwargs=None if name == "AdamW" else (getattr(kfacopt, name), options),
    )
    seconds = trainer.train().metrics["train_runtime"]
    loss = trainer.evaluate()["eval_loss"]
    return f"{name} at lr={args.lr:g}: validation loss {loss:.3f} after {seconds:.0f} s"


with tempfile.TemporaryDirectory() as scratch:
    print(*[fine_tune(name, scratch) for name in args.optimizer], sep="\n")
