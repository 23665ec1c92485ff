"""Runs the programs that are measured."""

import contextlib
import os
import select
import subprocess
import tempfile
from pathlib import Path
from typing import IO

from measure.contestants import Contestant
from results import Sample

# Without these, the MPIs map and unmap their temporary buffers in every large call.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}
LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo", "GLOO_SOCKET_IFNAME": "lo"}
PATIENCE_SECONDS = 120


class Failed(Exception):
    """A program did not give its times."""


class Skipped(Exception):
    """This machine lacks something that a table needs."""


class _Job(contextlib.ExitStack):
    """A launcher and its ranks, with a folder in shared memory."""

    def __init__(self) -> None:
        super().__init__()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))

    def start(self, command: list[str], variables: dict[str, str]) -> None:
        self.process = subprocess.Popen(
            command,
            env=os.environ | LOOPBACK | variables | {"BENCHMARK_SCRATCH": str(self.scratch)},
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.enter_context((self.scratch / "errors").open("w")),
        )
        self.enter_context(self.process)
        self.callback(self._end)

    def _end(self) -> None:
        try:
            self.process.wait(5)
        except subprocess.TimeoutExpired:
            self.process.terminate()  # Unlike a kill, this lets a launcher end its ranks.

    def failure(self, what: str) -> Failed:
        return Failed(f"{self.process.args!r} {what}:\n{(self.scratch / 'errors').read_text()}")


def output_of(command: list[str], variables: dict[str, str]) -> str:
    with _Job() as job:
        job.start(command, variables)
        try:
            printed, _ = job.process.communicate(timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise job.failure("took too long") from None
        if job.process.returncode != 0:
            raise job.failure("failed")
        return printed.decode()


class Running(_Job):
    """A program that times one case after another, as harness.h describes."""

    def __init__(self, contestant: Contestant) -> None:
        super().__init__()
        self._pipes: list[IO[bytes]] = []
        for rank in range(contestant.ranks):
            os.mkfifo(self.scratch / f"cases.{rank}")
            # Opening it for reading too does not wait for the rank.
            self._pipes.append((self.scratch / f"cases.{rank}").open("r+b", buffering=0))
        self.start(contestant.command, KEEP_HEAP | contestant.environment)
        for pipe in self._pipes:
            self.enter_context(pipe)  # Closing them ends the program.

    def time(self, case: str) -> Sample:
        for pipe in self._pipes:
            pipe.write(f"{case}\n".encode())
        output = self.process.stdout
        assert output is not None
        while select.select([output], [], [], PATIENCE_SECONDS)[0] and (line := output.readline()):
            if line.startswith(b"timed "):
                return [float(f"{each:.4g}") for each in map(float, line.split()[2:]) if each]
        raise self.failure(f"gave no time for {case[:100]}")
