"""A job with survive=True whose ranks are killed and started again, and its replay."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import shutil
import socket
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which would take every rank seconds.
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

from fusecomm.torch import DataParallel, ShardedOptimizer

torch.set_num_threads(1)
FORK = multiprocessing.get_context("fork")
NEVER = 1 << 60


class Model(nn.Sequential):
    def __init__(self, width=200):
        torch.manual_seed(0)
        super().__init__(
            nn.Linear(20, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 3)
        )
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("calls", torch.zeros(()))
        self.double()

    def forward(self, x):
        self.calls += 1
        return (self.scale * super().forward(x) - x[:, :3]).square().mean()


def batch_of(step, rank):
    return torch.randn(4, 20, generator=torch.Generator().manual_seed(step * 100 + rank)).double()


def scheduled(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step / 100))


class History(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.clear()
        self.update(state)


class Job:
    """`script` may have `sharding`, `device`, `width` and `keywords` for steps()."""

    def __init__(self, size, *, places=None, timeout=30, **script):
        self.folder = Path(tempfile.mkdtemp())
        self.size, self.script, self.timeout, self.places = size, script, timeout, places
        self.stop, self.step, self.members = (FORK.RawValue("q", each) for each in (NEVER, 0, 0))
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        hosts = sorted({address for _, address, _ in places}) if places else ["127.0.0.1"]
        self._addresses = ",".join(f"{host}:{self._holder.getsockname()[1]}" for host in hosts)
        self._all = []
        self.ranks = [self.start(slot, joins=False) for slot in range(size)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all:
            process.kill()
            process.join()
        self._holder.close()
        shutil.rmtree(self.folder)

    def start(self, slot, joins=True, variables=None, **changes):
        process = FORK.Process(
            target=self._run, args=(slot, joins, variables or {}, self.script | changes)
        )
        process.start()
        self._all.append(process)
        return process

    def _run(self, slot, joins, variables, script):
        logging.getLogger("fusecomm").disabled = True
        if self.places:
            with open(f"/run/netns/{self.places[slot][0]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            os.environ["FUSECOMM_WITNESS"] = self.places[slot][2]
        where = "FUSECOMM_JOIN" if joins else "FUSECOMM_RENDEZVOUS"
        os.environ.update({where: self._addresses, "FUSECOMM_SECRET": "5" * 64})
        os.environ.update(NCCL_HOSTID=str(os.getpid()), **variables)
        rank, size = (0, 1) if joins else (slot, self.size)
        store = dist.HashStore() if joins else dist.FileStore(str(self.folder / "store"), size)
        dist.init_process_group(
            "fusecomm",
            timeout=timedelta(seconds=self.timeout),
            store=store,
            rank=rank,
            world_size=size,
        )
        try:
            result = self._train(**script)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        torch.save(result, self.folder / str(os.getpid()))

    def _train(self, sharding=None, device="cpu", width=200, keywords=None):
        model = DataParallel(Model(width).to(device), bucket_size=100_000, survive=True)
        if sharding is None:
            optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
        else:
            optimizer = ShardedOptimizer(model, optim.Adam, sharding=sharding, lr=0.01, eps=1e-3)
        scheduler, history = scheduled(optimizer), History()
        for step, rank, size in model.steps(NEVER, optimizer, scheduler, history, **keywords or {}):
            if step >= self.stop.value:
                break
            self.step.value, self.members.value = step, size
            optimizer.zero_grad()
            model(batch_of(step, rank).to(device)).backward()
            if sharding is not None:
                optimizer.clip_grad_norm_(0.5)
            optimizer.step()
            scheduler.step()
            history[step] = None if model.is_step_dropped else size
        return dict(history), {name: each.cpu() for name, each in model.module.state_dict().items()}

    def await_steps(self, count=3, members=None):
        """Until that many more have begun, on `members` ranks."""
        deadline, first = time.monotonic() + 60, self.step.value
        while self.step.value < first + count or members not in (None, self.members.value):
            assert time.monotonic() < deadline, f"it hangs: {list(map(self.result_of, self.ranks))}"
            time.sleep(0.002)

    def result_of(self, process, seconds=0):
        process.join(seconds)
        with contextlib.suppress(FileNotFoundError):
            return torch.load(self.folder / str(process.pid))

    def finish(self):
        """The history, if all ranks have the same bits and one process has them nearly."""
        self.stop.value = self.step.value + 50
        results = [self.result_of(process, 60) for process in self.ranks]
        assert all(isinstance(each, tuple) for each in results), results
        history, weights = results[0]
        for theirs in results:
            assert theirs[0] == history
            assert_close(theirs[1], weights, rtol=0, atol=0)
        # Apart, since a process that has run backward beside a GPU can no longer fork ranks.
        replay = FORK.Process(target=self._compare_with_replay, args=(history, weights))
        replay.start()
        replay.join()
        assert replay.exitcode == 0
        return history

    def _compare_with_replay(self, history, weights):
        model = Model(self.script.get("width", 200))
        optimizer = optim.Adam(model.parameters(), lr=0.01, eps=1e-3)
        scheduler = scheduled(optimizer)
        assert list(history) == list(range(len(history)))
        for step, size in history.items():
            optimizer.zero_grad()
            for rank in range(size or 0):
                (model(batch_of(step, rank)) / size).backward()
            model.calls -= (size or 1) - 1
            if self.script.get("sharding"):
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
        assert_close(weights, model.state_dict(), rtol=1e-6, atol=1e-8)
