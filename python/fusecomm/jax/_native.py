"""The library of integrations/jax, to which XLA's collectives go."""

import ctypes
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jaxlib.version

from fusecomm import _C, _log
from fusecomm._library import NATIVE
from fusecomm.errors import Error

_library = ctypes.CDLL(str(NATIVE / "lib/fusecomm/libfusecomm-jax.so"))
_library.fusecomm_jax_attach.restype = ctypes.c_char_p
_library.fusecomm_jax_start.restype = ctypes.c_char_p
_library.fusecomm_jax_stop.restype = ctypes.c_bool
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def attach() -> None:
    """Makes JAX's "mpi" collectives ours."""
    path = Path(jaxlib.version.__file__).with_name("libjax_common.so")
    if reason := _library.fusecomm_jax_attach(os.fsencode(path)):
        raise Error(
            f"fusecomm.jax supports jaxlib 0.6.2 to 0.12, and cannot use this jaxlib "
            f"{jaxlib.version.__version__}: {os.fsdecode(reason)}",
            "unsupported",
        )


def start(world: _C.Comm, devices: Sequence[int]) -> None:
    """Hands over `world`. `devices` has the id of each process's device."""
    pointer = ctypes.c_void_p(_pointer_in(world.release(), b"fusecomm_comm"))
    ids = (ctypes.c_int64 * len(devices))(*devices)
    if failure := _library.fusecomm_jax_start(pointer, ids, _log.descriptor()):
        raise Error(failure.decode(errors="replace"))


def abort(reason: str) -> None:
    """Fails the job on all ranks. `reason` completes "rank N ..."."""
    _library.fusecomm_jax_abort(reason.encode())


def stop(seconds: float) -> bool:
    """Leaves the job. Returns whether all ranks did so without a failure, within `seconds`."""
    return bool(_library.fusecomm_jax_stop(ctypes.c_double(seconds)))
