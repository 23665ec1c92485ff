"""Times a GPT's training steps, under `fusecomm run`: time_training.py BACKEND WRAPPER"""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import BYTES, Config, Part, loss_of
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


def main() -> None:
    backend, wrapper = sys.argv[1:]
    join(backend)
    model = WRAPPERS[wrapper](Part(CONFIG))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(BYTES, (SAMPLES, CONFIG.context + 1))
    steps = []
    for _ in range(WARMUPS + STEPS):
        start = time.perf_counter()
        time_backward(model, tokens)
        optimizer.step()
        steps.append(time.perf_counter() - start)
    speed = dist.get_world_size() * SAMPLES * CONFIG.context / statistics.median(steps[WARMUPS:])
    # The heap is never trimmed here, so it is at its peak. Shared pages count in equal parts.
    kib = re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]

    # In turns with a bare twin, since the machine's speed drifts by more than the difference.
    twin = Part(CONFIG)
    added = [time_backward(model, tokens) - time_backward(twin, tokens) for _ in range(STEPS)]
    if dist.get_rank() == 0:
        print(
            json.dumps(
                {
                    "exposed_ms": statistics.median(added) * 1e3,
                    "tokens": speed,
                    "mib": int(kib) / 1024,
                }
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
