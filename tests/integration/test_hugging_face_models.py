"""Tiny, unmodified models from transformers and PEFT."""

import copy
import re
import subprocess
import sys

import peft
import pytest
import torch
import transformers as hf

from benchmarks.features import families
from kfacopt import KFAC, DiagGGN, stats
from tests import oracles
from tests.helpers import assert_same_weights, factors, natural_step, token_loss

SIZES = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "hidden_size": 16,
}


def gpt2():
    dropout = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = hf.GPT2Config(vocab_size=20, n_positions=8, n_embd=16, n_layer=2, n_head=2, **dropout)
    return hf.GPT2LMHeadModel(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, num_key_value_heads=1, **SIZES))


def lora():
    return peft.get_peft_model(
        gpt2(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    )


def vit():
    sizes = SIZES | {"hidden_size": 32, "intermediate_size": 128}
    return hf.ViTForImageClassification(
        hf.ViTConfig(image_size=8, patch_size=4, num_labels=3, **sizes)
    )


def resnet():
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    return hf.ResNetForImageClassification(config)


def batch_for(build):
    if build in (vit, resnet):
        return {"pixel_values": torch.randn(8, 3, 8, 8), "labels": torch.randint(3, (8,))}
    ids = torch.randint(20, (8, 6))
    return {"input_ids": ids, "labels": ids}


@pytest.mark.float32
@pytest.mark.parametrize("curvature", ["empirical", "sampled"])
@pytest.mark.parametrize("build", [gpt2, llama, lora, vit, resnet])
def test_it_trains_under_curvature(kind, build, curvature):
    model, batch, losses = build(), batch_for(build), []
    optimizer = kind(model, lr=0.02, loss="cross_entropy", curvature=curvature)
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert optimizer.summary().coverage >= 0.99
    assert losses[-1] < (0.99 if build is lora else 0.85) * losses[0]


@pytest.mark.parametrize("build", [gpt2, llama, lora])
def test_every_samples_gradient_is_autograds(build):
    model, ids = build(), torch.randint(20, (3, 3))
    parameters = [torch.nn.init.normal_(p, std=0.3) for p in model.parameters() if p.requires_grad]
    options = {"curvature": "empirical", "loss": torch.nn.L1Loss(reduction="sum"), "damping": 0.5}
    _, steps = natural_step(DiagGGN, model, ids, lambda out: out.logits.sin().sum(), **options)
    rows = oracles.jacobian(model(ids).logits.sin().sum((1, 2)), parameters)
    actual = torch.cat([steps[p].flatten() for p in parameters])
    # Llama's norm rounds to float32.
    torch.testing.assert_close(
        actual, rows.sum(0) / (rows.square().sum(0) + 0.5), rtol=0, atol=1e-5
    )


def test_accumulation_and_checkpointing_on_gpt2(kind):
    model, batches = gpt2(), [torch.randint(20, (8, 6)) for _ in range(4)]
    plain = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    for net, sizes in (plain, [8]), (model, [3, 5]):
        optimizer = kind(net, curvature="empirical")
        for ids in batches:
            for part in ids.split(sizes):
                token_loss(net(part).logits, part.roll(1, 1), reduction="sum").backward()
            optimizer.step()
            net.zero_grad()
    assert_same_weights(model, plain)


@pytest.mark.float32
def test_state_at_distilgpt2s_shapes_is_at_most_four_times_the_parameters(kind):
    with torch.device("meta"):
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))
    optimizer = kind(model, loss="cross_entropy")
    held = sum(v.nbytes for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v))
    assert held <= 4 * sum(p.nbytes for p in model.parameters())


def gemma():
    sizes = SIZES | {"head_dim": 8, "num_key_value_heads": 1}
    return hf.Gemma2ForCausalLM(hf.Gemma2Config(vocab_size=20, **sizes))


def bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    options = {"scale_embedding": True, "max_position_embeddings": 8, "dropout": 0}
    return hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=20, d_model=16, **options, **sizes)
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("build", [gemma, bart])
def test_a_scaled_embedding_is_an_embedding(build):
    model = build()
    batch, table = batch_for(build), model.get_input_embeddings().weight
    with stats.collect(model, own := stats.SampleGradients(), only=table):
        model(**batch).loss.backward()
    torch.testing.assert_close(*(x.sum(0) for x in own.result().values()), table.grad)
    optimizer = KFAC(model, loss="cross_entropy")
    model(**batch).loss.backward()
    optimizer.step()
    assert re.search("lm_head .* shared with .*embed_tokens", repr(optimizer.summary()))


def test_the_package_imports_nothing_but_torch():
    code = "import sys, kfacopt; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not set(loaded.stdout.split()) & {"transformers", "lightning", "peft", "scipy"}


@pytest.mark.float32
@pytest.mark.parametrize(
    "name",
    ["falcon", "bart", "mixtral", "gpt_oss", "llama4_text", "bit", "wavlm", "whisper", "jamba"],
)
def test_a_family_trains_on_the_defaults_without_a_warning(name):
    optimizer, losses = families.train(name, steps=6)
    assert optimizer.summary().coverage >= 0.95
    assert losses[-1] < losses[0]
    optimizer.close()


@pytest.mark.float32
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
def test_experts_have_the_same_factors_however_they_are_run(implementation):
    if implementation == "grouped_mm" and torch.__version__ < "2.9":
        pytest.skip("transformers then runs an operator of its own, which hides the weights")
    model, batch, found = families.build("mixtral"), families.FAMILIES["mixtral"].batch(), []
    for name in "eager", implementation:
        model.set_experts_implementation(name)
        optimizer = KFAC(model, lr=0)
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.close()
        stacks = (p for p in model.parameters() if p.dim() == 3)
        found.append([x for p in stacks for x in factors(optimizer.state[p])])
    assert all(x.any() for x in found[0])
    torch.testing.assert_close(*found)
