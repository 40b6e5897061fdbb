"""Fine-tune a pretrained language model on a text file with Hugging Face's Trainer.

It trains twice, with AdamW and with KFAC, at the learning rate that suits AdamW.

pip install transformers accelerate peft
python examples/with_trainer.py book.txt [--lora] [--optimizer KFAC]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import kfacopt

LENGTH, HELD_OUT = 64, 32
OPTIMIZERS = ["AdamW", "KFAC", "EKFAC", "DiagGGN"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--optimizer", nargs="+", choices=OPTIMIZERS, default=OPTIMIZERS[:2])
parser.add_argument("--lora", action=argparse.BooleanOptionalAction, default=False)
parser.add_argument("--lr", type=float, help="2e-4, or 5e-3 with --lora")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--batch-size", type=int, default=16)
args = parser.parse_args()

try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeDecodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
if len(ids) < 2 * HELD_OUT * LENGTH:
    parser.error(f"{args.text} has {len(ids)} tokens, and {2 * HELD_OUT * LENGTH} are needed.")
rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, LENGTH, LENGTH)]

lr = args.lr or (5e-3 if args.lora else 2e-4)


def fine_tune(name: str, folder: str) -> str:
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = get_peft_model(model, adapters)

    settings = TrainingArguments(
        folder,
        learning_rate=lr,
        max_steps=args.steps,
        warmup_steps=args.steps // 10,
        per_device_train_batch_size=args.batch_size,
        save_strategy="no",
        report_to="none",
    )
    # Trainer makes the groups and their weight decay, but passes the rate only to its own AdamW.
    options = {"lr": settings.learning_rate, "loss": "cross_entropy"}
    trainer = Trainer(
        model,
        settings,
        train_dataset=rows[:-HELD_OUT],
        eval_dataset=rows[-HELD_OUT:],
        optimizer_cls_and_kwargs=None if name == "AdamW" else (getattr(kfacopt, name), options),
    )
    seconds = trainer.train().metrics["train_runtime"]
    loss = trainer.evaluate()["eval_loss"]
    return f"{name} at lr={lr:g}: validation loss {loss:.3f} after {seconds:.0f} s"


with tempfile.TemporaryDirectory() as scratch:
    print(*[fine_tune(name, scratch) for name in args.optimizer], sep="\n")
