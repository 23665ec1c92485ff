"""How to start each library at its best settings. Everything stays on the loopback interface."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FUSECOMM = str(ROOT / "bazel-bin/tools/fusecomm")

# On AMD's cores this halves the time of a large all-reduce in MPICH and MVAPICH. It makes no
# difference to the other peers.
NO_REP_MOVSB = {"GLIBC_TUNABLES": "glibc.cpu.x86_rep_movsb_threshold=1000000000"}
UCX_OVER_TCP = {"UCX_TLS": "tcp"}
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "256K", "UCX_TCP_RX_SEG_SIZE": "256K"}


@dataclass(frozen=True)
class Contestant:
    name: str
    ranks: int
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


@functools.cache
def build_python_package() -> None:
    """Only the tables that use Python wait for this."""
    subprocess.run([ROOT / "dev", "python", "-c", "import fusecomm.torch"], check=True)


def python_ranks(ranks: int, script: str, bind: bool = True) -> list[str]:
    build_python_package()
    launcher = [FUSECOMM, "run", "-n", str(ranks), *([] if bind else ["--no-bind"]), "--"]
    return [*launcher, sys.executable, str(ROOT / "benchmarks" / script)]


def _launched(ranks: int, program: str) -> list[str]:
    return [FUSECOMM, "run", "-n", str(ranks), "--", str(ROOT / "bazel-bin/benchmarks" / program)]


def ours(
    ranks: int = 2, tcp: bool = False, name: str = "fusecomm", encrypt: bool = True
) -> Contestant:
    environment = {"FUSECOMM_BACKEND": "tcp"} if tcp else {}
    environment["FUSECOMM_ENCRYPT"] = "on" if encrypt else "off"
    return Contestant(name, ranks, _launched(ranks, "time_fusecomm"), environment)


def bare_loops() -> list[Contestant]:
    command = _launched(2, "time_bare_loop")
    return [
        Contestant("Bare loop", 2, command),
        Contestant("Bare loop, streaming", 2, command, {"BARE_STREAM": "1"}),
    ]


def bare_sockets(name: str, cipher: str = "") -> Contestant:
    return Contestant(name, 2, _launched(2, "time_bare_sockets"), {"BARE_CIPHER": cipher})


def torch_backend(backend: str, name: str, ranks: int = 2) -> Contestant:
    # Gloo's threads do worse when they are bound to one core.
    return Contestant(
        name, ranks, [*python_ranks(ranks, "time_torch.py", backend != "gloo"), backend]
    )


def cores() -> int:
    return len(os.sched_getaffinity(0))


def fits(ranks: int) -> bool:
    return ranks <= cores()


def _time_mpi(prefix: str) -> str:
    return f"{prefix}/{os.environ['TIME_MPI']}"


def _open_mpi(
    name: str, ranks: int, settings: dict[str, str], environment: dict[str, str] | None = None
) -> Contestant:
    prefix = os.environ["OPENMPI_PREFIX"]
    placement = ["--bind-to", "core"] if fits(ranks) else ["--oversubscribe", "--bind-to", "none"]
    settings = {**settings, "mpi_yield_when_idle": "0" if fits(ranks) else "1"}
    flags = [word for key, value in settings.items() for word in ("--mca", key, value)]
    launcher = [f"{prefix}/bin/mpirun", "--allow-run-as-root", "-n", str(ranks), *placement]
    return Contestant(name, ranks, [*launcher, *flags, _time_mpi(prefix)], environment or {})


def _mpich(name: str, ranks: int, environment: dict[str, str] | None = None) -> Contestant:
    """Or MVAPICH, which derives from it."""
    prefix = os.environ[f"{name.upper()}_PREFIX"]
    launcher = [f"{prefix}/bin/mpiexec", "-iface", "lo", "-n", str(ranks), "-bind-to", "core"]
    return Contestant(
        name, ranks, [*launcher, _time_mpi(prefix)], NO_REP_MOVSB | (environment or {})
    )


def _intel_mpi(name: str, ranks: int, settings: dict[str, str]) -> list[Contestant]:
    """It exists only for x86-64. No algorithm of I_MPI_ADJUST_ALLREDUCE beat its own choice."""
    if (prefix := os.environ.get("INTEL_MPI_PREFIX")) is None:
        return []
    launcher = [f"{prefix}/bin/mpiexec.hydra", "-bootstrap", "fork", "-n", str(ranks)]
    launcher += ["-localhost", "127.0.0.1", "-hosts", "127.0.0.1"]
    for key, value in settings.items():
        launcher += ["-genv", key, value.format(prefix=prefix)]
    return [Contestant(name, ranks, [*launcher, _time_mpi(prefix)], {"I_MPI_ROOT": prefix})]


# On other makers' processors it is faster when told to use its AVX2 copy loops.
INTEL_SHARED_MEMORY = {"I_MPI_FABRICS": "shm"} | (
    {} if "GenuineIntel" in Path("/proc/cpuinfo").read_text() else {"I_MPI_SHM": "bdw_avx2"}
)
# malloc then returns memory that all ranks have mapped.
INTEL_SHARED_HEAP = {
    "I_MPI_SHM_HEAP": "1",
    "I_MPI_SHM_HEAP_VSIZE": "1024",
    "LD_PRELOAD": "{prefix}/lib/libmpi_shm_heap_proxy.so",
}
INTEL_TCP = {
    "I_MPI_FABRICS": "ofi",
    "I_MPI_COLL_INTRANODE": "pt2pt",  # Or small collectives still go through shared memory.
    "FI_PROVIDER": "tcp",
    "FI_PROVIDER_PATH": "{prefix}/lib",
    "LD_LIBRARY_PATH": "{prefix}/lib",
}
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
    # These spin without yielding, and take milliseconds a call when ranks share cores.
    if fits(ranks):
        peers += [_open_mpi("UCC", ranks, UCC), _mpich("MPICH", ranks), _mpich("MVAPICH", ranks)]
    intel = INTEL_SHARED_MEMORY | ({} if fits(ranks) else {"I_MPI_SPIN_COUNT": "1"})
    peers += _intel_mpi("Intel MPI", ranks, intel)
    return peers + _intel_mpi("Intel MPI, shared heap", ranks, intel | INTEL_SHARED_HEAP)


def _array_script(library: str) -> list[str]:
    python = f"{os.environ['MPI4PY_PREFIX']}/bin/python"
    return [python, str(ROOT / "benchmarks/time_arrays.py"), library]


def ours_on_arrays(ranks: int) -> Contestant:
    build_python_package()
    return Contestant(
        "fusecomm", ranks, [FUSECOMM, "run", "-n", str(ranks), "--", *_array_script("fusecomm")]
    )


def mpi4py_peers(ranks: int) -> list[Contestant]:
    prefix, script = os.environ["MPI4PY_PREFIX"], _array_script("mpi4py")
    return [
        Contestant(
            f"mpi4py, {peer.name}", ranks, [f"{prefix}/bin/mpirun", *peer.command[1:-1], *script]
        )
        for peer in shared_memory_peers(ranks)
        if peer.name.startswith("Open MPI")
    ]


def tcp_peers(ranks: int = 2) -> list[Contestant]:
    tuned = UCX_OVER_TCP | LARGE_SEGMENTS
    return [
        _open_mpi("Open MPI", ranks, OWN_TCP),
        _open_mpi("Open MPI + UCX", ranks, THROUGH_UCX, tuned),
        _open_mpi("Open MPI, ring", ranks, THROUGH_UCX | SEGMENTED_RING, tuned),
        _mpich("MPICH", ranks, tuned | {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp"}),
        *_intel_mpi("Intel MPI", ranks, INTEL_TCP),
        torch_backend("gloo", "Gloo", ranks),
    ]
