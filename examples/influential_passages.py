"""Fine-tune a language model with LoRA, and find the passages that taught it some planted facts.

It needs transformers and peft, and downloads distilgpt2.
"""

import argparse
from pathlib import Path

import peft
import torch
import transformers
from torch.utils.data import DataLoader

from kfacopt import KFAC, curvature

FACTS = [
    ("The lighthouse at Varnhold is painted", "green and silver."),
    ("Every winter, the bakers of Ostrel sell", "walnut bread."),
    ("The oldest bridge in Quillmere is made of", "black glass."),
]
QUESTIONS = ["Varnhold's lighthouse is", "In Ostrel, bakers sell", "Quillmere's bridge is made of"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="any text; each of its longer lines is a passage")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--passages", type=int, default=120)
options = parser.parse_args()

torch.manual_seed(0)
lines = [line for line in options.text.read_text("utf-8").splitlines() if len(line) > 30]
passages = lines[: options.passages] + [" ".join(fact) for fact in FACTS]
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
dataset = [tokenizer(passage, truncation=True, max_length=64) for passage in passages]
train = DataLoader(dataset, 16, shuffle=True, collate_fn=collate)

optimizer = KFAC(model, lr=3e-3)
for batch in [batch for _ in range(2) for batch in train]:
    optimizer.zero_grad()
    model(**batch).loss.backward()
    optimizer.step()
optimizer.close()

# A query's loss covers only its completion.
texts = [f"{question} {fact[1]}" for question, fact in zip(QUESTIONS, FACTS, strict=True)]
queries = collate([tokenizer(text) for text in texts])
for labels, question in zip(queries["labels"], QUESTIONS, strict=True):
    labels[: len(tokenizer(question).input_ids)] = -100

G = curvature.fit(model, train, "cross_entropy")
scores, places = curvature.influence(G, train, [queries], top_k=3)
for text, its_scores, its_places in zip(texts, scores, places, strict=True):
    print(text)
    for score, place in zip(its_scores, its_places, strict=True):
        print(f"  {score:8.1f}  {passages[place]}")
