"""A step with 100 MiB of gradients, in a script that changes only the backend's name.

Under `fusecomm run`: time_unchanged.py BACKEND WRAPPER. It prints milliseconds.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fusecomm.torch import DataParallel

LAYERS, WIDTH, WARMUPS, STEPS = 25, 1024, 3, 7


def fsdp2(model: nn.Module) -> nn.Module:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


WRAPPERS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "none": lambda model: model,
    "ddp": DistributedDataParallel,
    "ddp-views": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp2": fsdp2,
    "fused": DataParallel,
}


def seconds_of_step(model: nn.Module) -> float:
    dist.barrier()
    start = time.perf_counter()
    model.zero_grad()
    model(torch.ones(1, WIDTH)).sum().backward()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    backend, wrapper = sys.argv[1:]
    dist.init_process_group(backend)
    model = WRAPPERS[wrapper](nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))))
    steps = [seconds_of_step(model) for _ in range(WARMUPS + STEPS)]
    if dist.get_rank() == 0:
        print(statistics.median(steps[WARMUPS:]) * 1e3)
    del model  # If DDP outlives a Gloo group, freeing it may hang.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
