"""Runs a test body in real processes, one for each rank, with a PyTorch process group."""

import multiprocessing
import os
import tempfile
import time
from datetime import timedelta

import torch
import torch._dynamo  # Optimizers import it, which would take every rank seconds.
import torch.distributed as dist

import fusecomm.torch  # noqa: F401

torch.set_num_threads(1)


def _run_rank(body, rank, size, file, backend, timeout, variables):
    os.environ.update({"UCX_TLS": "tcp", **variables})
    torch.manual_seed(0)
    store = dist.FileStore(file, size)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    body(rank, size)
    if dist.is_initialized():
        dist.destroy_process_group()


def on_ranks(size, *, backend="fusecomm", timeout=60, may_die=None, **variables):
    """A decorator that runs `body(rank, size)` at once."""

    def run(body):
        with tempfile.TemporaryDirectory() as folder:
            arguments = (size, f"{folder}/store", backend, timeout, variables)
            fork = multiprocessing.get_context("fork")
            ranks = [
                fork.Process(target=_run_rank, args=(body, rank, *arguments))
                for rank in range(size)
            ]
            for rank in ranks:
                rank.start()
            survivors = [process for rank, process in enumerate(ranks) if rank != may_die]
            deadline = time.monotonic() + 120
            for process in survivors:
                process.join(deadline - time.monotonic())
            statuses = [process.exitcode for process in survivors]
            for process in ranks:
                process.kill()
                process.join()
            assert statuses == [0] * len(survivors)

    return run
