"""A job whose ranks are killed and started again. They are forks, so a new one comes at once."""

import contextlib
import ctypes
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # Optimizers import it, which would take every rank seconds.
import torch.distributed as dist

from fusecomm.torch.recovery import newcomer

torch.set_num_threads(1)
FORK = multiprocessing.get_context("fork")
NEVER = 1 << 60


class Job:
    """Each process runs `script(job, **keywords)`. `hosts` names each rank's pretended host."""

    def __init__(
        self, size, script, *, places=None, hosts=None, timeout=30, variables=None, **keywords
    ):
        self.folder = Path(tempfile.mkdtemp())
        self.size, self.script, self.keywords = size, script, keywords
        self.timeout, self.places, self.hosts, self.variables = (
            timeout,
            places,
            hosts,
            variables or {},
        )
        self.stop, self.step, self.members = (FORK.RawValue("q", each) for each in (NEVER, 0, 0))
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        addresses = sorted({address for _, address, _ in places}) if places else ["127.0.0.1"]
        self._addresses = ",".join(f"{each}:{self._holder.getsockname()[1]}" for each in addresses)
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
        arguments = slot, joins, self.variables | (variables or {}), self.keywords | changes
        process = FORK.Process(target=self._run, args=arguments)
        process.start()
        self._all.append(process)
        return process

    def kill(self, slot):
        self.ranks[slot].kill()
        self.ranks[slot].join()

    def replace(self, slot):
        self.kill(slot)
        self.ranks[slot] = self.start(slot)

    def leave_out(self, fault, hosts):
        """Stops the last rank or cuts the second host off, until the others go on without."""
        left_out = self.ranks[3:] if fault == "stop" else self.ranks[2:]
        self.ranks = self.ranks[: -len(left_out)]
        if fault == "stop":
            os.kill(left_out[0].pid, signal.SIGSTOP)
        else:
            hosts.ip(-1, "link set port1 nomaster")
        self.await_steps(3, members=len(self.ranks))
        if fault == "stop":
            os.kill(left_out[0].pid, signal.SIGCONT)
        return left_out

    # ---- In a rank. ----

    def _run(self, slot, joins, variables, keywords):
        logging.getLogger("fusecomm").disabled = not os.environ.get("SHOW_LOG")
        torch.set_num_threads(1)
        if self.places:
            with open(f"/run/netns/{self.places[slot][0]}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            os.environ["FUSECOMM_WITNESS"] = self.places[slot][2]
        if self.hosts:
            os.environ["FUSECOMM_HOST"] = self.hosts[slot]
        where = "FUSECOMM_JOIN" if joins else "FUSECOMM_RENDEZVOUS"
        os.environ.update({where: self._addresses, "FUSECOMM_SECRET": "5" * 64})
        os.environ.update(RANK=str(slot), LOCAL_RANK=str(slot), WORLD_SIZE=str(self.size))
        os.environ.update(NCCL_HOSTID=str(os.getpid()), **variables)
        if joins:
            newcomer.prepare()  # As importing the package does.
        try:
            result = self.script(self, **keywords)
        except Exception:
            result = traceback.format_exc()
        torch.save(result, self.folder / f"{os.getpid()}.part")
        (self.folder / f"{os.getpid()}.part").rename(self.folder / str(os.getpid()))

    def init_process_group(self, backend="fusecomm"):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        timeout = timedelta(seconds=self.timeout)
        dist.init_process_group(backend, f"file://{self.folder}/store", timeout, size, rank)

    def goes_on(self, step, size):
        self.step.value, self.members.value = step, size
        return step < self.stop.value

    def once(self, name):
        """True the first time that any process asks."""
        with contextlib.suppress(FileExistsError):
            (self.folder / f"once {name}").touch(exist_ok=False)
            return True
        return False

    def die_once(self, name):
        if self.once(name):
            os.kill(os.getpid(), signal.SIGKILL)

    # ---- In the test. ----

    def await_steps(self, count=3, members=None):
        """Until that many more have begun, on `members` ranks."""
        deadline, first = time.monotonic() + 60, self.step.value
        while self.step.value < first + count or members not in (None, self.members.value):
            errors = [each for each in map(self.result_of, self.ranks) if isinstance(each, str)]
            assert not errors, errors[0]
            assert time.monotonic() < deadline, "it hangs"
            time.sleep(0.002)

    def result_of(self, process, seconds=0):
        process.join(seconds)
        with contextlib.suppress(FileNotFoundError):
            return torch.load(self.folder / str(process.pid), weights_only=False)

    def results(self, replaces=True):
        """Of the ranks that come to their end. Those that kill themselves are replaced."""
        deadline = time.monotonic() + 100
        while any(each.is_alive() for each in self.ranks):
            assert time.monotonic() < deadline, f"it hangs: {list(map(self.result_of, self.ranks))}"
            for slot, process in enumerate(self.ranks):
                if replaces and process.exitcode == -signal.SIGKILL:
                    self.ranks[slot] = self.start(slot)
            time.sleep(0.005)
        results = [self.result_of(each) for each in self.ranks if each.exitcode != -signal.SIGKILL]
        assert results and None not in results, [each.exitcode for each in self.ranks]
        return results

    def finish(self, replaces=True):
        results = self.results(replaces)
        errors = [each for each in results if isinstance(each, str)]
        assert not errors, "\n".join(errors)
        return results


def run(size, script, replaces=True, **options):
    with Job(size, script, **options) as job:
        results = job.finish(replaces)
        planned = options.get("deaths") or filter(None, [options.get("death")])
        assert len(list(job.folder.glob("once *"))) >= len(list(planned)), (
            "a death has not happened"
        )
        return results


@contextlib.contextmanager
def on_hosts(count, size=4):
    """The `places` for a job on so many network namespaces, and those."""
    if count == 1:
        yield None, None
        return
    from benchmarks.hosts import Hosts, why_not

    if reason := why_not():
        pytest.skip(reason)
    with Hosts(count) as hosts:
        # Each host's launcher vouches for its ranks' deaths, also when all of them die.
        launcher = ["fusecomm", "run", "-n", "1", "--", "sh", "-c"]
        launcher.append("echo $FUSECOMM_WITNESS; exec sleep 36000")
        witnesses = [
            hosts.start(host, launcher).stdout.readline().decode() for host in range(count)
        ]
        yield (
            [
                (hosts.namespace(host), hosts.address(host), witnesses[host].strip())
                for host in range(count)
                for _ in range(size // count)
            ],
            hosts,
        )
