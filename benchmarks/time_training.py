"""Times a GPT's training steps, under `fusecomm run`: time_training.py BACKEND WRAPPER"""

import dataclasses
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import BYTES, HEAD_WIDTH, Config, Part, loss_of
from torch.nn.parallel import DistributedDataParallel

from fusecomm.torch import DataParallel
from time_torch import join

CONFIG = Config(layers=8, width=512, context=64)
SAMPLES, WARMUPS, STEPS = 2, 2, 7
WRAPPERS: dict[str, Callable[[torch.nn.Module], torch.nn.Module]] = {
    "ddp": DistributedDataParallel,
    "ddp-views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "unfused": lambda model: DataParallel(model, bucket_size=1),
    "fused": DataParallel,
}


def time_backward(model: torch.nn.Module, tokens: torch.Tensor) -> float:
    model.zero_grad()
    loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
    dist.barrier()
    start = time.perf_counter()
    loss.backward()
    dist.barrier()
    return time.perf_counter() - start


def time_step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor
) -> float:
    start = time.perf_counter()
    time_backward(model, tokens)
    optimizer.step()
    return time.perf_counter() - start


def time_bookkeeping(wrapper: str, tokens: torch.Tensor) -> float:
    """What the wrapper adds to a model with as many tensors, but next to no bytes."""
    narrow = dataclasses.replace(CONFIG, width=HEAD_WIDTH)
    models = WRAPPERS[wrapper](Part(narrow)), Part(narrow)
    wrapped, bare = ((each, torch.optim.AdamW(each.parameters(), fused=True)) for each in models)
    return statistics.median(
        time_step(*wrapped, tokens) - time_step(*bare, tokens) for _ in range(30)
    )


def main() -> None:
    backend, wrapper = sys.argv[1:]
    join(backend)
    model = WRAPPERS[wrapper](Part(CONFIG))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(BYTES, (SAMPLES, CONFIG.context + 1))
    steps = [time_step(model, optimizer, tokens) for _ in range(WARMUPS + STEPS)]
    speed = dist.get_world_size() * SAMPLES * CONFIG.context / statistics.median(steps[WARMUPS:])
    # The heap is never trimmed here, so it is at its peak. Shared pages count in equal parts.
    kib = re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]

    # In turns with a bare twin, since the machine's speed drifts by more than the difference.
    twin = Part(CONFIG)
    added = [time_backward(model, tokens) - time_backward(twin, tokens) for _ in range(STEPS)]
    bookkeeping = time_bookkeeping(wrapper, tokens) / statistics.median(steps[WARMUPS:])
    if dist.get_rank() == 0:
        print(
            json.dumps(
                {
                    "exposed_ms": statistics.median(added) * 1e3,
                    "tokens": speed,
                    "bookkeeping": bookkeeping,
                    "mib": int(kib) / 1024,
                }
            )
        )
    del model  # If DDP outlives a Gloo group, freeing it may hang.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
