"""How to start each library at its best settings. Everything stays on the loopback interface."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FUSECOMM = str(ROOT / "bazel-bin/tools/fusecomm")

COMMON_ENVIRONMENT = {
    # Without these, the MPIs map and unmap their temporary buffers in every large call.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
}
UCX_OVER_TCP = {"UCX_TLS": "tcp"}
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}


@dataclass(frozen=True)
class Sample:
    microseconds: float
    barriers: list[float]  # How far apart the cores were, where that is known.


@dataclass(frozen=True)
class Contestant:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def time(self, cases: list[str]) -> list[Sample]:
        """Runs it once."""
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            extra = {**COMMON_ENVIRONMENT, **self.environment, "BENCHMARK_SCRATCH": scratch}
            run = subprocess.run(
                [*self.command, *cases],
                env={**os.environ, **extra},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=600,
                check=False,
            )
        lines = [line.split() for line in run.stdout.splitlines() if line.startswith("timed ")]
        if run.returncode != 0 or len(lines) != len(cases):
            raise SystemExit(f"{self.name} failed:\n{run.stdout}{run.stderr}")
        return [
            Sample(float(line[2]), [each for each in map(float, line[3:]) if each])
            for line in lines
        ]


def _launched(ranks: int, program: str) -> list[str]:
    return [FUSECOMM, "run", "-n", str(ranks), "--", str(ROOT / "bazel-bin/benchmarks" / program)]


def ours(
    ranks: int = 2, tcp: bool = False, name: str = "fusecomm", encrypt: bool = True
) -> Contestant:
    environment = {"FUSECOMM_BACKEND": "tcp"} if tcp else {}
    environment["FUSECOMM_ENCRYPT"] = "on" if encrypt else "off"
    return Contestant(name, _launched(ranks, "time_fusecomm"), environment)


def bare_loop() -> Contestant:
    return Contestant("Limit", _launched(2, "time_bare_loop"))


def bare_sockets(name: str, cipher: str = "") -> Contestant:
    return Contestant(name, _launched(2, "time_bare_sockets"), {"BARE_CIPHER": cipher})


def torch_backend(backend: str, name: str, ranks: int = 2) -> Contestant:
    script = [sys.executable, str(ROOT / "benchmarks/time_torch.py"), backend]
    # Gloo's threads do worse when they are bound to one core.
    binding = ["--no-bind"] if backend == "gloo" else []
    return Contestant(name, [FUSECOMM, "run", "-n", str(ranks), *binding, "--", *script])


def fits(ranks: int) -> bool:
    return ranks <= len(os.sched_getaffinity(0))


def _open_mpi(
    name: str, ranks: int, settings: dict[str, str], environment: dict[str, str] | None = None
) -> Contestant:
    prefix = os.environ["OPENMPI_PREFIX"]
    placement = ["--bind-to", "core"] if fits(ranks) else ["--oversubscribe", "--bind-to", "none"]
    settings = {**settings, "mpi_yield_when_idle": "0" if fits(ranks) else "1"}
    flags = [word for key, value in settings.items() for word in ("--mca", key, value)]
    launcher = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "-n", str(ranks), *placement]
    return Contestant(name, [*launcher, *flags, f"{prefix}/time_mpi"], environment or {})


def _mpich(ranks: int, environment: dict[str, str] | None = None) -> Contestant:
    prefix = os.environ["MPICH_PREFIX"]
    launcher = [f"{prefix}/bin/mpiexec", "-iface", "lo", "-n", str(ranks), "-bind-to", "core"]
    return Contestant("MPICH", [*launcher, f"{prefix}/time_mpi"], environment or {})


OWN_SHARED_MEMORY = {"pml": "ob1", "btl": "sm,self"}
OWN_TCP = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "lo"}
THROUGH_UCX = {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"}
UCC = {**THROUGH_UCX, "coll_ucc_enable": "1", "coll_ucc_priority": "100"}
SEGMENTED_RING = {
    "coll_tuned_use_dynamic_rules": "1",
    "coll_tuned_allreduce_algorithm": "5",
    "coll_tuned_allreduce_algorithm_segmentsize": "262144",
}


def shared_memory_peers(ranks: int = 2, ring: bool = True) -> list[Contestant]:
    peers = [
        _open_mpi("Open MPI", ranks, OWN_SHARED_MEMORY),
        _open_mpi("Open MPI + UCX", ranks, THROUGH_UCX),
    ]
    if ring:
        peers.append(_open_mpi("Open MPI, ring", ranks, OWN_SHARED_MEMORY | SEGMENTED_RING))
    # These two spin without yielding, and take milliseconds a call when ranks share cores.
    if fits(ranks):
        peers += [_open_mpi("UCC", ranks, UCC), _mpich(ranks)]
    return [*peers, torch_backend("gloo", "Gloo", ranks)]


def _array_script(library: str) -> list[str]:
    python = f"{os.environ['MPI4PY_PREFIX']}/bin/python"
    return [python, str(ROOT / "benchmarks/time_arrays.py"), library]


def ours_on_arrays(ranks: int) -> Contestant:
    return Contestant(
        "fusecomm", [FUSECOMM, "run", "-n", str(ranks), "--", *_array_script("fusecomm")]
    )


def mpi4py_peers(ranks: int) -> list[Contestant]:
    prefix, script = os.environ["MPI4PY_PREFIX"], _array_script("mpi4py")
    return [
        Contestant(f"mpi4py, {peer.name}", [f"{prefix}/bin/mpirun", *peer.command[1:-1], *script])
        for peer in shared_memory_peers(ranks)
        if peer.name.startswith("Open MPI")
    ]


def tcp_peers(ranks: int = 2) -> list[Contestant]:
    tuned = UCX_OVER_TCP | LARGE_SEGMENTS
    return [
        _open_mpi("Open MPI", ranks, OWN_TCP),
        _open_mpi("Open MPI + UCX", ranks, THROUGH_UCX, tuned),
        _open_mpi("Open MPI, ring", ranks, THROUGH_UCX | SEGMENTED_RING, tuned),
        _mpich(ranks, tuned | {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp"}),
        torch_backend("gloo", "Gloo", ranks),
    ]
