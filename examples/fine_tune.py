"""Fine-tunes Hugging Face's distilgpt2 for a few steps. It needs `pip install transformers`.

torchrun --nproc-per-node 2 examples/fine_tune.py --backend fusecomm --wrapper fusecomm
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusecomm.torch import DataParallel

MODEL = "distilbert/distilgpt2"
CONTEXT = 128
WRAPPERS = {"ddp": torch.nn.parallel.DistributedDataParallel, "fusecomm": DataParallel}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["fusecomm", "gloo"], default="fusecomm")
    parser.add_argument("--wrapper", choices=WRAPPERS, default="fusecomm")
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    torch.manual_seed(dist.get_rank())
    text = " ".join("".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    model = WRAPPERS[options.wrapper](AutoModelForCausalLM.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for step in range(options.steps):
        start = time.perf_counter()
        sample = tokens.roll(-CONTEXT * (step * dist.get_world_size() + dist.get_rank()))[
            None, :CONTEXT
        ]
        optimizer.zero_grad()
        loss = model(input_ids=sample, labels=sample).loss
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step + 1}  loss {loss.item():.7f}  {time.perf_counter() - start:.2f} s")
    del model  # If DDP outlives a Gloo group, freeing it may hang.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
