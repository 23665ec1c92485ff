"""The MPIs that the tests use: building programs for each, and launching them."""

import os
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass(frozen=True)
class Mpi:
    name: str
    environment: str
    launcher: str
    flags: str = "-lmpi"
    variables: str = ""
    wrapper: tuple = ()

    @property
    def prefix(self):
        variable = f"{self.environment}_PREFIX"
        if variable not in os.environ:
            pytest.skip(f"{self.name} is not installed for this processor")
        return Path(os.environ[variable])

    def build(self, source, folder, compiler="cc", libraries=""):
        program = Path(folder) / f"{Path(source).stem}-{self.name}"
        if not program.exists():
            command = [*compiler.split(), source, "-o", program, "-I.", f"-I{self.prefix}/include"]
            command += [f"-L{self.prefix}/lib", f"-Wl,-rpath,{self.prefix}/lib", "-pthread"]
            subprocess.run(command + libraries.split() + self.flags.split(), check=True)
        return program

    @contextmanager
    def start(self, ranks, *words, cwd, env=None):
        """Runs the launcher in the background, and leaves no process of it behind."""
        launcher, *options = self.launcher.split()
        variables = dict(pair.split("=") for pair in self.variables.split())
        variables["PATH"] = f"{os.environ['PATH']}:{self.prefix}/bin"
        with subprocess.Popen(
            [
                *self.wrapper,
                self.prefix / "bin" / launcher,
                *options,
                "-n",
                str(ranks),
                *map(str, words),
            ],
            cwd=cwd,
            env=os.environ | variables | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process
            finally:
                process.send_signal(signal.SIGTERM)

    def run(self, ranks, *words, cwd, env=None, seconds=90):
        with self.start(ranks, *words, cwd=cwd, env=env) as process:
            try:
                output = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                process.terminate()
                raise AssertionError(f"it hangs after {process.communicate()}") from None
        return subprocess.CompletedProcess(process.args, process.returncode, *output)


_MPIRUN = (
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl sm,self"
)
_YIELDING = "OMPI_MCA_mpi_yield_when_idle=1"
_HYDRA = "mpiexec.hydra -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.1"
_UCX = "UCX_TLS=sm,self"
_INTEL_HYDRA = "mpiexec.hydra -bootstrap fork -localhost 127.0.0.1 -hosts 127.0.0.1"
_INTEL = "I_MPI_FABRICS=shm I_MPI_PIN=0 I_MPI_THREAD_YIELD=2 I_MPI_SPIN_COUNT=1"

OPEN_MPI = Mpi("openmpi", "OPENMPI", _MPIRUN, variables=_YIELDING)
MPI4PY = Mpi("mpi4py", "MPI4PY", _MPIRUN, variables=_YIELDING)
MPICH = Mpi("mpich", "MPICH", _HYDRA, variables=_UCX)
STANDARD_ABI = Mpi("standard", "MPICH", _HYDRA, "-DMPI_ABI -lmpi_abi", _UCX)
INTEL = Mpi("intel", "INTEL_MPI", _INTEL_HYDRA, variables=_INTEL)
ALL = [OPEN_MPI, MPICH, STANDARD_ABI, INTEL]
