"""Times a torch.distributed backend by the method of harness.h, with the backend's own barrier.

Start it with `fusecomm run`, as: time_torch.py BACKEND CASE...
"""

import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

WARMUPS = 3
SECONDS_A_CASE = 0.06


def prepare(name: str, sizes: list[int], data: torch.Tensor) -> Callable[[], object]:
    rank, world = dist.get_rank(), dist.get_world_size()
    if name == "all_reduce":
        buckets = data.split([size // 4 for size in sizes])
        return lambda: [dist.all_reduce(bucket) for bucket in buckets]
    if name == "float16_hook":
        # DDP's own hook, which takes a tuple for a bucket.
        given: list[Any] = [(each,) for each in data.split([size // 4 for size in sizes])]
        group: Any = dist.group.WORLD
        return lambda: torch.futures.wait_all([fp16_compress_hook(group, each) for each in given])
    out = torch.empty_like(data)
    part = data.numel() // world
    in_parts, out_parts = list(data.chunk(world)), list(out.chunk(world))

    def sendrecv() -> None:
        works = [dist.isend(data, (rank + 1) % world), dist.irecv(out, (rank - 1) % world)]
        for work in filter(None, works):
            work.wait()

    bind = functools.partial
    calls: dict[str, Callable[[], object]] = {
        "reduce": bind(dist.reduce, data, 0),
        "broadcast": bind(dist.broadcast, data, 0),
        "reduce_scatter": bind(dist.reduce_scatter_tensor, out[:part], data),
        "reduce_scatterv": bind(dist.reduce_scatter, out[:part], in_parts),
        "all_gather": bind(dist.all_gather_into_tensor, out, data[:part]),
        "all_gatherv": bind(dist.all_gather, out_parts, data[:part]),
        "gather": bind(dist.gather, data[:part], out_parts if rank == 0 else None, 0),
        "scatter": bind(dist.scatter, out[:part], in_parts if rank == 0 else None, 0),
        "alltoall": bind(dist.all_to_all_single, out, data),
        "alltoallv": bind(dist.all_to_all_single, out, data, [part] * world, [part] * world),
        "sendrecv": sendrecv,
        "barrier": dist.barrier,
    }
    return calls[name]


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


def join(backend: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        backend,
        init_method=f"file://{os.environ['BENCHMARK_SCRATCH']}/store",
        rank=int(os.environ["FUSECOMM_RANK"]),
        world_size=int(os.environ["FUSECOMM_WORLD_SIZE"]),
    )


def main() -> None:
    backend, *cases = sys.argv[1:]
    if backend == "fusecomm":
        importlib.import_module("fusecomm.torch")
    join(backend)
    for case in cases:
        name, _, _, listed = case.split(":")
        sizes = [int(size) for size in listed.split(",")]
        data = torch.empty(sum(sizes) // 4)
        call = prepare(name, sizes, data)
        calls = min(max(int(SECONDS_A_CASE / median_seconds(call, data, WARMUPS)), 5), 2000)
        seconds = median_seconds(call, data, calls)
        if dist.get_rank() == 0:
            print("timed", case, seconds * 1e6, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
