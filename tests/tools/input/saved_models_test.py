"""`plan` on checkpoints that transformers has saved, against the models' own parameters."""

import json
import struct

import pytest
import torch
import transformers
from safetensors.torch import save_file

from command import report, run

SMALL = {"num_hidden_layers": 12, "num_attention_heads": 2, "hidden_size": 8, "vocab_size": 50}
MODELS = {
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 12, 16])
    ),
    "gpt2": lambda: transformers.GPT2Model(transformers.GPT2Config(**SMALL)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, intermediate_size=8)
    ),
}


def names_in_forward_order(plan):
    return [bucket["tensors"][0] for bucket in reversed(plan["buckets"])]


def block_of(name):
    """Up to the first number. A file cannot tell the order within a block."""
    words = name.split(".")
    return next((words[: n + 1] for n, word in enumerate(words) if word.isdigit()), words[:-1])


@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_model_gives_its_parameters_block_by_block(kind, tmp_path):
    model, file = MODELS[kind](), tmp_path / "model.safetensors"
    buffers = dict(model.named_buffers())
    if kind == "gpt2":  # As the published checkpoints have it.
        buffers["h.0.attn.bias"] = torch.ones(1, 1, 9, 9).tril()
    save_file(model.state_dict() | buffers, file)
    plan = report("plan --bucket-size 1 --tensors", file)
    names, expected = names_in_forward_order(plan), list(dict(model.named_parameters()))
    assert sorted(names) == sorted(expected)
    assert list(map(block_of, names)) == list(map(block_of, expected))
    assert {each["name"] for each in plan["left_out"]} == buffers.keys()
    printed = run("plan --tensors", file).stdout
    assert "Left out: " in printed and "frozen or tied" in printed


def test_every_dtype_of_the_format_is_read(tmp_path):
    floats = ["F16", "BF16", "F32", "F64", "C64"]
    narrow = ["F4", "F6_E2M3", "F6_E3M2", "F8_E5M2", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2FNUZ"]
    others = ["BOOL", "F8_E8M0", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))]
    header = json.dumps({each: {"dtype": each, "shape": [8]} for each in floats + narrow + others})
    (file := tmp_path / "all.safetensors").write_bytes(
        struct.pack("<Q", len(header)) + header.encode()
    )
    for flags, kept in (("", floats), ("--dtype bf16", floats + narrow)):
        plan = report(f"plan --bucket-size 1 {flags} --tensors", file)
        assert sorted(names_in_forward_order(plan)) == sorted(kept)
        assert len(plan["left_out"]) == len(floats + narrow + others) - len(kept)
