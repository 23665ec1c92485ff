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
from rank_reports import assert_all_passed, reporting

torch.set_num_threads(1)


def _run_rank(body, rank, size, folder, options, variables):
    # NCCL takes several ranks on one GPU only if it thinks that they are on different hosts.
    os.environ.update({"NCCL_HOSTID": str(rank), **variables})
    # After a fork PyTorch makes its thread pool anew, and autograd's threads would race to do it.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with reporting(folder, rank):
        store = dist.FileStore(f"{folder}/store", size)
        dist.init_process_group(store=store, rank=rank, world_size=size, **options)
        body(rank, size)
        if dist.is_initialized():
            dist.destroy_process_group()


class Job:
    """Starts `body(rank, size)` on each rank."""

    def __init__(self, size, body, *, backend="fusecomm", timeout=60, device_id=None, **variables):
        self.folder = tempfile.TemporaryDirectory()
        options = {
            "backend": backend,
            "timeout": timedelta(seconds=timeout),
            "device_id": device_id,
        }
        arguments = (size, self.folder.name, options, variables)
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=_run_rank, args=(body, rank, *arguments)) for rank in range(size)
        ]
        for rank in self.ranks:
            rank.start()

    def kill(self):
        for process in self.ranks:
            process.kill()
            process.join()


def on_ranks(size, *, may_die=None, **options):
    """A decorator that runs `body(rank, size)` at once."""

    def run(body):
        job = Job(size, body, **options)
        survivors = [process for rank, process in enumerate(job.ranks) if rank != may_die]
        deadline = time.monotonic() + 120
        for process in survivors:
            process.join(deadline - time.monotonic())
            if process.exitcode:
                deadline = min(deadline, time.monotonic() + 2)
        statuses = {rank: each.exitcode for rank, each in enumerate(job.ranks) if rank != may_die}
        job.kill()
        assert_all_passed(job.folder.name, statuses)

    return run
