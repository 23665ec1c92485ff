"""Compiles the backend for the PyTorch that is installed, since no two releases share an ABI."""

import fcntl
import functools
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from fusecomm._library import LIBRARY, NATIVE
from fusecomm.torch import _compat

SOURCES = Path(__file__).parent / "csrc"
INSTALLED = Path(__file__).parent / "compiled"
TORCH = Path(torch.__file__).parent


def include_flags() -> list[str]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise ImportError(
            f"fusecomm.torch needs Python.h, which is not in {python}; "
            "install Python's headers (on Debian and Ubuntu: apt install python3-dev)"
        )
    # conda keeps PyTorch's headers beside its libraries, among all the environment's others.
    environment = (TORCH / "lib/libc10.so").resolve().parent.parent
    return [f"-isystem{TORCH}/include", f"-isystem{python}", f"-idirafter{environment}/include"]


# torch.utils.cpp_extension.load needs ninja, which PyTorch's wheel does not bring; and a rank that
# is killed while it compiles leaves a lock file, on which every later import waits for ever.
def _compile(sources: Path, target: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise ImportError(
            f"fusecomm.torch compiles its backend for your PyTorch once, but there is no "
            f"'{compiler[0]}'; install g++ 12 or later (on Debian and Ubuntu: apt install g++), "
            "or set CXX"
        )
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", *include_flags()]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    flags += [f'-D{name}="{value}"' for name, value in _compat.pybind_definitions().items()]
    flags += [f"-I{NATIVE}/include", f"-I{sources}", "-x", "c++", "-", "-x", "none"]
    # The libraries are all loaded by then, so it needs no path to them.
    flags += [str(LIBRARY), f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", "-ltorch_python"]

    print(f"fusecomm: compiling the backend for PyTorch {torch.__version__}, once", file=sys.stderr)
    # As one unit, since nearly all the time goes into PyTorch's headers.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(sources.glob("*.cc")))
    command = [*compiler, *flags, "-o", str(target)]
    run = subprocess.run(command, input=unit, capture_output=True, text=True)
    if run.returncode != 0:
        raise ImportError(
            f"fusecomm.torch cannot compile its backend for PyTorch {torch.__version__}; it is "
            f"known to work with PyTorch 2.11 to 2.16 and g++ 12 (set CXX).\n{run.stderr[:4000]}"
        )


def _file_name(name: str, sources: Path) -> str:
    """It holds no path, so that an installation can be moved."""
    library_bytes = (TORCH / "lib/libtorch_cpu.so").stat().st_size  # conda's build is not pip's.
    digest = hashlib.sha256(
        f"{torch.__version__} {torch.version.git_version} {library_bytes}".encode()
    )
    for source in sorted(sources.iterdir()):
        digest.update(source.read_bytes())
    return f"{name}-{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def _provide(folder: Path, name: str, sources: Path, remedy: str) -> Path:
    target = folder / _file_name(name, sources)
    if target.exists():
        return target
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # All ranks of a host come here at once.
            if not target.exists():
                with tempfile.TemporaryDirectory(dir=folder) as own:
                    _compile(sources, unfinished := Path(own, target.name))
                    unfinished.rename(target)
    except OSError as error:
        raise ImportError(f"fusecomm.torch cannot write its backend ({error}); {remedy}") from error
    return target


def install() -> Path:
    """Into the package, for all its users."""
    target = _provide(INSTALLED, "backend", SOURCES, "run this as the owner of the installation")
    for path in (INSTALLED, target):
        path.chmod(0o755)
    return target


@functools.cache
def load(name: str = "backend", sources: Path = SOURCES) -> ModuleType:
    # That command imports this package before it can say where the result belongs.
    target = (
        install()
        if "fusecomm.torch.build" in sys.orig_argv
        else INSTALLED / _file_name(name, sources)
    )
    if not target.exists():
        # Hosts of several distributions may share a home.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fusecomm")
        remedy = "set XDG_CACHE_HOME, or have the owner run python -m fusecomm.torch.build"
        target = _provide(cache / "-".join(platform.libc_ver()), name, sources, remedy)
    spec = importlib.util.spec_from_file_location(f"fusecomm_{name}", target)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
