"""A store for the groups of other backends after a restart, when the first may have died."""

import functools
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fusecomm.torch.recovery.job import Job


def _forward(name: str) -> Any:
    return lambda self, *arguments: getattr(self.connection, name)(*arguments)


class LazyStore(dist.Store):
    """Rank 0 serves it. Our groups need none, so no rank waits for that unless another one does."""

    def __init__(self, job: Job) -> None:
        """Collective."""
        super().__init__()
        comm, self._timeout, address = job.comm, timedelta(seconds=job.timeout), None
        if comm.rank == 0:
            is_local = comm.native.hosts == 1
            listener = socket.create_server(("127.0.0.1" if is_local else "", 0))
            is_on_first_host = comm.native.original_ranks()[0] == 0 and "MASTER_ADDR" in os.environ
            host = os.environ["MASTER_ADDR"] if is_on_first_host else socket.gethostname()
            address = "127.0.0.1" if is_local else host, listener.getsockname()[1]
            vars(self)["connection"] = dist.TCPStore(
                "127.0.0.1",
                address[1],
                None,
                True,
                self._timeout,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        self._host, self._port = comm.all_gather(address)[0]

    @functools.cached_property
    def connection(self) -> dist.Store:
        return dist.TCPStore(self._host, self._port, timeout=self._timeout)

    def clone(self) -> dist.Store:
        return self

    set, get, add, check, wait = map(_forward, ("set", "get", "add", "check", "wait"))
    compare_set, delete_key, num_keys = map(_forward, ("compare_set", "delete_key", "num_keys"))
