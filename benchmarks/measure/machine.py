"""Describes the machine and the software of a run, with no host name and no path."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from measure.contestants import ROOT, cores

# By the variable that names an environment.
PACKAGES = {
    "OPENMPI_PREFIX": {"Open MPI": "openmpi", "UCX": "ucx", "UCC": "ucc"},
    "MPICH_PREFIX": {"MPICH": "mpich"},
    "MVAPICH_PREFIX": {"MVAPICH": "mvapich"},
    "INTEL_MPI_PREFIX": {"Intel MPI": "impi_rt"},
    "MPI4PY_PREFIX": {"mpi4py": "mpi4py"},
}


def machine() -> dict[str, Any]:
    listed = subprocess.check_output(["lscpu"], text=True, env=os.environ | {"LC_ALL": "C"})
    cpu = dict(re.findall(r"^\s*([^:\n]+): +(.*)$", listed, re.MULTILINE))
    return {
        "processor": cpu.get("Model name"),
        "family": cpu.get("CPU family"),
        "model": cpu.get("Model"),
        "cores": cores(),
        "is_virtual": "Hypervisor vendor" in cpu,
        "numa_nodes": int(cpu.get("NUMA node(s)", 1)),
        "caches": {
            level: cpu.get(f"{level} cache", cpu.get(level)) for level in ("L1d", "L2", "L3")
        },
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "linux": ".".join(platform.release().split(".")[:2]),
        "libc": " ".join(platform.libc_ver()),
    }


def software() -> dict[str, str]:
    versions = {}
    for variable, packages in PACKAGES.items():
        for name, package in packages.items() if variable in os.environ else ():
            prefix = Path(os.environ[variable])
            record, *_ = (
                *prefix.glob(f"conda-meta/{package}-[0-9]*"),
                *prefix.glob(f"lib/python*/site-packages/{package}-*.dist-info"),
            )
            versions[name] = record.stem.split("-")[1]
    installed = {"PyTorch": "torch", "transformers": "transformers", "torchft": "torchft"}
    return versions | {name: metadata.version(package) for name, package in installed.items()}


def commit() -> str:
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
