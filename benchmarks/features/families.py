"""Trains a tiny random model of each of many Hugging Face families, and reports its coverage."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn

from benchmarks.tables import Table
from kfacopt import KFAC

_SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "projection_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "moe_intermediate_size"], 128),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp"], 128),
    **dict.fromkeys(["shared_expert_intermediate_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_decoder_layers"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["head_dim", "d_kv", "max_position_embeddings", "max_target_positions"], 32),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **{"num_experts_per_tok": 2, "vocab_size": 100, "pad_token_id": 0},
}
_IMAGES = {"image_size": 16, "patch_size": 4}


def _text() -> dict[str, Tensor]:
    ids = torch.randint(2, 100, (8, 12))
    return {"input_ids": ids, "labels": ids}


def _images() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(8, 3, 16, 16), "labels": torch.arange(8) % 2}


def _pairs() -> dict[str, Any]:
    ids, pixels = _text()["input_ids"], _images()["pixel_values"]
    return {"input_ids": ids, "pixel_values": pixels, "return_loss": True}


def _sounds() -> dict[str, Tensor]:
    return {"input_values": torch.randn(8, 400), "labels": torch.arange(8) % 2}


def _speech() -> dict[str, Tensor]:
    return {"input_features": torch.randn(8, 80, 32), "labels": _text()["labels"]}


class Family(NamedTuple):
    group: str
    auto_class: str = "AutoModelForCausalLM"
    batch: Callable[[], dict[str, Any]] = _text
    options: dict[str, Any] | None = None
    loss: str | None = "cross_entropy"


def _causal(group: str, **options: Any) -> Family:
    return Family(group, options=options)


def _vision(**options: Any) -> Family:
    return Family("vision", "AutoModelForImageClassification", _images, options)


_WAVES = {"conv_dim": (32, 32), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
_LATENT |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
_TOWERS = {"text_config": _SMALL, "vision_config": _SMALL | _IMAGES}
FAMILIES = {
    **dict.fromkeys(["gpt2", "llama", "qwen3", "gemma2", "phi3", "opt"], Family("text")),
    **dict.fromkeys(["falcon", "gpt_neox", "bloom", "olmo2", "cohere"], Family("text")),
    **dict.fromkeys(["bert", "roberta", "modernbert"], Family("text", "AutoModelForMaskedLM")),
    "deberta-v2": Family("text", "AutoModelForMaskedLM", options=_RELATIVE),
    **dict.fromkeys(["t5", "bart"], Family("text", "AutoModelForSeq2SeqLM")),
    **dict.fromkeys(["mixtral", "qwen2_moe", "qwen3_moe", "olmoe"], Family("experts")),
    **dict.fromkeys(["granitemoe", "gpt_oss", "llama4_text", "phimoe"], Family("experts")),
    "deepseek_v3": _causal("experts", **_LATENT),
    "vit": _vision(**_IMAGES),
    "dinov2": _vision(**_IMAGES),
    "swin": _vision(**_IMAGES, embed_dim=32, depths=[1, 1], num_heads=[2, 2], window_size=2),
    "convnext": _vision(num_stages=2, hidden_sizes=[32, 64], depths=[1, 1]),
    "resnet": _vision(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1]),
    "bit": _vision(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_groups=2),
    "clip": Family("vision", "AutoModel", _pairs, _TOWERS, loss=None),
    "whisper": Family("speech", "AutoModelForSpeechSeq2Seq", _speech, {"max_source_positions": 16}),
    **dict.fromkeys(
        ["wav2vec2", "hubert", "wavlm"],
        Family("speech", "AutoModelForAudioClassification", _sounds, _WAVES),
    ),
    "mamba": Family("state space"),
    "mamba2": _causal("state space", num_heads=4, n_groups=1, state_size=16, chunk_size=4),
    "jamba": _causal("state space", attn_layer_period=2, attn_layer_offset=1),
    "rwkv": _causal("state space", attention_hidden_size=64),
}


def build(name: str) -> nn.Module:
    family, usual = FAMILIES[name], hf.AutoConfig.for_model(name)
    known = usual.to_dict().keys() | usual.attribute_map.keys() | {"decoder_start_token_id"}
    known -= {key for key, alias in usual.attribute_map.items() if alias in (family.options or {})}
    sizes = {key: value for key, value in _SMALL.items() if key in known}
    config = hf.AutoConfig.for_model(name, **sizes | (family.options or {}))
    return getattr(hf, family.auto_class).from_config(config).train()


def train(name: str, steps: int = 10) -> tuple[KFAC, list[float]]:
    """The optimizer, and the losses on one batch. A warning of kfacopt's is an error."""
    torch.manual_seed(0)
    model, batch, losses = build(name), FAMILIES[name].batch(), []
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        optimizer = KFAC(model, loss=FAMILIES[name].loss)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return optimizer, losses


def main() -> None:
    hf.logging.set_verbosity_error()
    table = Table(["group", "family", "coverage", "loss", "unseen"])
    for name, family in FAMILIES.items():
        optimizer, losses = train(name)
        summary = optimizer.summary()
        unseen = [line.split("  ")[0] for line in str(summary).splitlines() if "unseen:" in line]
        cells = f"{summary.coverage:.1%}", f"{losses[0]:.2f} to {losses[-1]:.2f}", ", ".join(unseen)
        table.add(family.group, name, *cells)
        optimizer.close()


if __name__ == "__main__":
    main()
