"""Times a torch.distributed backend by the method of harness.h, with the backend's own barrier.

Start it with `fusecomm run`, as: time_torch.py BACKEND
"""

import importlib
import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

WARMUPS = 2
SECONDS_A_CASE = 0.03


def prepare(name: str, sizes: list[int], data: torch.Tensor) -> Callable[[], object]:
    buckets = data.split([size // 4 for size in sizes])
    if name == "all_reduce":
        return lambda: [dist.all_reduce(bucket) for bucket in buckets]
    if name == "float16_hook":
        # DDP's own hook, which takes a tuple for a bucket.
        given: list[Any] = [(each,) for each in buckets]
        group: Any = dist.group.WORLD
        return lambda: torch.futures.wait_all([fp16_compress_hook(group, each) for each in given])
    raise ValueError(f"unknown collective {name}")


def median_seconds(call: Callable[[], object], data: torch.Tensor, calls: int) -> float:
    seconds = []
    for _ in range(calls):
        data.fill_(1)
        dist.barrier()
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    slowest = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.median().item()


def in_turns(
    steps: dict[str, Callable[[], object]], seconds: float, warmups: int
) -> dict[str, list[float]]:
    """The slowest rank's milliseconds for each step, in turns for `seconds`, and at least 3."""
    names, spent, turn = list(steps), 0.0, -warmups
    times: dict[str, list[float]] = {name: [] for name in names}
    while turn < 3 or spent < seconds:
        # What a step finds in the caches depends on the one before, so the order changes.
        for name in random.Random(turn).sample(names, len(names)):
            dist.barrier()
            start = time.perf_counter()
            steps[name]()
            slowest = torch.tensor(time.perf_counter() - start)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            if turn >= 0:
                spent += slowest.item()
                times[name].append(round(slowest.item() * 1e3, 2))
        turn += 1
    return times


def finish(report: object) -> None:
    """Prints the report as JSON, and ends the process."""
    if dist.get_rank() == 0:
        print(json.dumps(report), flush=True)
    dist.destroy_process_group()
    os._exit(0)  # Gloo can abort while Python shuts down, if a device mesh is still alive.


def join(backend: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=f"file://{os.environ['BENCHMARK_SCRATCH']}/store",
        rank=int(os.environ["FUSECOMM_RANK"]),
        world_size=int(os.environ["FUSECOMM_WORLD_SIZE"]),
    )


def main() -> None:
    (backend,) = sys.argv[1:]
    if backend == "fusecomm":
        importlib.import_module("fusecomm.torch")
    join(backend)
    for case in open(f"{os.environ['BENCHMARK_SCRATCH']}/cases.{dist.get_rank()}"):  # noqa: SIM115
        name, _, _, listed, *_ = case.split(":")
        sizes = [int(size) for size in listed.split(",")]
        data = torch.empty(sum(sizes) // 4)
        call = prepare(name, sizes, data)
        calls = min(max(int(SECONDS_A_CASE / median_seconds(call, data, WARMUPS)), 5), 2000)
        seconds = median_seconds(call, data, calls)
        if dist.get_rank() == 0:
            print("timed", case.strip(), seconds * 1e6, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
