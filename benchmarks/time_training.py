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
SAMPLES, WARMUPS, STEPS = 2, 3, 10
WRAPPERS: dict[str, Callable[[torch.nn.Module], torch.nn.Module]] = {
    "none": lambda model: model,
    "ddp": DistributedDataParallel,
    "ddp-views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "unfused": lambda model: DataParallel(model, bucket_size=1),
    "fused": DataParallel,
}


def main() -> None:
    backend, wrapper = sys.argv[1:]
    join(backend)
    model = WRAPPERS[wrapper](Part(CONFIG))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(BYTES, (SAMPLES, CONFIG.context + 1))
    backwards, steps = [], []
    for _ in range(WARMUPS + STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = loss_of(model(tokens[:, :-1]), tokens[:, 1:])
        dist.barrier()
        backward_start = time.perf_counter()
        loss.backward()
        backwards.append(time.perf_counter() - backward_start)
        optimizer.step()
        steps.append(time.perf_counter() - start)

    # The heap is never trimmed here, so it is at its peak. Shared pages count in equal parts.
    kib = re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]
    slowest = torch.tensor([backwards[WARMUPS:], steps[WARMUPS:]])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    backward, step = map(statistics.median, slowest.tolist())
    if dist.get_rank() == 0:
        speed = dist.get_world_size() * SAMPLES * CONFIG.context / step
        print(json.dumps({"backward_ms": backward * 1e3, "tokens": speed, "mib": int(kib) / 1024}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
