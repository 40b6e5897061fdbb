"""Computes the optimizer's state for LoRA at Llama 2 7B's shapes. Nothing is allocated."""

import torch

from benchmarks.memory import state_bytes
from benchmarks.race.pretrained import with_lora
from kfacopt import KFAC


def main() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = with_lora(LlamaForCausalLM(LlamaConfig()))
    adapters = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    ours = state_bytes([KFAC(model, loss="cross_entropy")])
    print(f"KFAC: {ours / 2**20:.0f} MiB. AdamW's two moments: {2 * adapters / 2**20:.0f} MiB.")


if __name__ == "__main__":
    main()
