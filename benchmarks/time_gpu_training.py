"""A step of GPT-2's size on a GPU, under each wrapper in turns.

Under `fusecomm run`: time_gpu_training.py [LAYERS WIDTH TOKENS]
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from gpt import BYTES, Config, Part, loss_of
from torch.nn.parallel import DistributedDataParallel

from fusecomm.torch import DataParallel

WARMUPS, STEPS = 3, 5


def main() -> None:
    config = Config(*map(int, sys.argv[1:] or (17, 768, 1024)))
    device = torch.device(str(torch.accelerator.current_accelerator()), 0)
    dist.init_process_group("fusecomm")
    wrappers: dict[str, Callable[[torch.nn.Module], torch.nn.Module]] = {
        "no communication": lambda model: model,
        "DDP on fusecomm": DistributedDataParallel,
        "DataParallel, unfused": lambda model: DataParallel(model, bucket_size=1),
        "DataParallel, fused": DataParallel,
    }
    if dist.is_nccl_available():
        nccl = dist.new_group(backend="nccl")
        wrappers["DDP on NCCL"] = lambda model: DistributedDataParallel(model, process_group=nccl)
    models = {title: wrap(Part(config).to(device)) for title, wrap in wrappers.items()}
    optimizers = {
        title: torch.optim.AdamW(models[title].parameters(), fused=True) for title in models
    }
    tokens = torch.randint(BYTES, (2, config.context + 1)).to(device)
    seconds: dict[str, list[float]] = {title: [] for title in models}
    for title in list(models) * (WARMUPS + STEPS):
        dist.barrier()
        start = time.perf_counter()
        optimizers[title].zero_grad()
        loss_of(models[title](tokens[:, :-1]), tokens[:, 1:]).backward()
        optimizers[title].step()
        torch.accelerator.synchronize()
        seconds[title].append(time.perf_counter() - start)
    for title, times in seconds.items() if dist.get_rank() == 0 else ():
        median = statistics.median(times[WARMUPS:]) * 1e3
        print(f"{dist.get_world_size()} ranks, {title}: {median:.1f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
