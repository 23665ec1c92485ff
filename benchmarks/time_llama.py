"""Times greedy decoding of a Llama with random weights, and prints the results as JSON.

Under `fusecomm run`: time_llama.py BACKEND SECONDS. With several ranks, transformers splits the
model by its own tensor-parallel plan. Each model takes about SECONDS.
"""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import fusecomm.torch  # noqa: F401
from time_torch import finish, in_turns

PROMPT_TOKENS, NEW_TOKENS = 8, 16
WIDTHS = (256, 1024)


def load(width: int) -> Any:
    """From a folder, since only loading applies the plan."""
    folder = f"{os.environ['BENCHMARK_SCRATCH']}/llama{width}"
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        shape: dict[str, Any] = {
            "hidden_size": width,
            "intermediate_size": 11 * width // 4,
            "num_hidden_layers": 6,
            "num_attention_heads": width // 64,
            "vocab_size": 4096,
            "eos_token_id": None,
        }
        LlamaForCausalLM(LlamaConfig(**shape)).save_pretrained(folder)
    dist.barrier()
    ranks = dist.get_world_size()
    split = DistributedConfig(tp_size=ranks) if ranks > 1 else None
    return LlamaForCausalLM.from_pretrained(folder, distributed_config=split)


def decode(width: int, seconds: float) -> dict[str, Any]:
    model, prompt = load(width), torch.arange(PROMPT_TOKENS)[None]

    def generate() -> Any:
        return model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)

    tokens = generate()[0, PROMPT_TOKENS:].tolist()
    return {
        "parameters": model.num_parameters(),
        "tokens": tokens,
        "milliseconds": in_turns({"": generate}, seconds, warmups=0)[""],
    }


def main(backend: str, seconds: str) -> None:
    dist.init_process_group(backend)
    report = [decode(width, float(seconds)) for width in WIDTHS]
    finish(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
