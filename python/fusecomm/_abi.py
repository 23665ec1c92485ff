"""The C ABI through ctypes: the library, its errors, and the structs that the package uses."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, TypeVar

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "lib/libfusecomm.so.0"
PENDING = 9
SHARP_DATA_PARALLEL = 4
AXES = ("tp", "dp", "pp", "sharding", "replica")

if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} is missing; use ./dev python, or install the package with pip")
# A process has one C++ runtime. conda's packages need their own, which is newer than the system's.
if (_runtime := Path(sys.base_prefix, "lib/libstdc++.so.6")).exists():
    ctypes.CDLL(str(_runtime))
library = ctypes.CDLL(str(LIBRARY))
for _name in ("version", "last_error", "status_name"):
    getattr(library, f"fusecomm_{_name}").restype = c_char_p
library.fusecomm_grid_comm.restype = c_void_p
library.fusecomm_sync_plan.restype = c_void_p
library.fusecomm_sync_collectives.restype = ctypes.c_uint64
library.fusecomm_plan_bucket_count.restype = c_size_t


class Error(RuntimeError):
    """A failure of the library. `status` is its kind, such as "mismatch" or "peer lost"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


def check(status: int) -> None:
    if status != 0:
        message = library.fusecomm_last_error().decode(errors="replace")
        raise Error(message, library.fusecomm_status_name(status).decode())


def call(name: str, *arguments: Any) -> None:
    """Calls fusecomm_NAME without the GIL. Arguments that are not C ints need ctypes' types."""
    check(getattr(library, "fusecomm_" + name)(*arguments))


def get(name: str, *arguments: Any) -> c_void_p:
    """Calls a function whose last parameter is for a pointer, and returns that."""
    result = c_void_p()
    call(name, *arguments, ctypes.byref(result))
    return result


def wait(request: c_void_p) -> None:
    """Waits for a request and releases it, with pauses in which Ctrl-C works."""
    try:
        while (status := library.fusecomm_wait_for(request, c_double(0.1))) == PENDING:
            pass
    finally:
        library.fusecomm_request_release(request)
    check(status)


def sharp_mode(name: str) -> int:
    modes = ("off", "auto", "require")
    if name not in modes:
        raise ValueError(f"sharp is {name!r}; it must be one of {', '.join(modes)}")
    return 1 + modes.index(name)


class Handle:
    """Owns what fusecomm_KIND_destroy ends, and keeps what that needs. Passes as a pointer."""

    def __init__(self, kind: str, pointer: c_void_p, *needs: object) -> None:
        self._as_parameter_ = pointer
        self._needs = needs
        self._destroy: Callable[[c_void_p], int] = getattr(library, f"fusecomm_{kind}_destroy")

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


class Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        kinds = {field[0]: field[1] for field in self._fields_}
        super().__init__(ctypes.sizeof(self), **fields)
        for name, value in fields.items():
            # ctypes would wrap a number around without a word.
            if kinds[name] in (c_int32, c_int64, c_size_t) and getattr(self, name) != value:
                raise ValueError(f"{name} is {value}, which is out of range")


SizedT = TypeVar("SizedT", bound=Sized)


def fill(result: SizedT, name: str, *arguments: Any) -> SizedT:
    """Calls a function whose last parameter is a struct to fill in."""
    call(name, *arguments, ctypes.byref(result))
    return result


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [("struct_size", c_size_t)] + [
        (name, kind) for kind, names in runs for name in names.split()
    ]


StoreSet = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_char_p, c_void_p, c_size_t)
StoreGet = ctypes.CFUNCTYPE(c_int64, c_void_p, c_char_p, c_void_p, c_size_t)


class Store(Sized):
    _fields_ = _fields((c_void_p, "context"), (StoreSet, "set"), (StoreGet, "get"))


class CommOptions(Sized):
    _fields_ = _fields(
        (c_int32, "rank world_size"),
        (c_char_p, "rendezvous"),
        (ctypes.POINTER(Store), "store"),
        (c_double, "timeout_seconds"),
        (c_int32, "backend no_progress_thread"),
        (c_void_p, "host_name secret log log_context"),
        (c_int32, "gpu sharp reproducible compare_gpu_calls"),
    )


class GridOptions(Sized):
    _fields_ = _fields(
        (c_int32, "tp dp pp sharding"), (c_char_p, "order"), (c_int32, "sharp reserved")
    )


class BatchQuestion(Sized):
    _fields_ = _fields(
        (c_int64, "dp world_size tp pp global_batch global_batch_tokens micro_batch accumulation"),
        (c_int64, "sequence_length dataset_samples dataset_tokens epochs token_budget"),
    )


class BatchAnswer(Sized):
    _fields_ = _fields(
        (c_int64, "dp global_batch micro_batch accumulation global_batch_tokens steps_per_epoch"),
        (c_int64, "iterations_per_epoch samples_left_per_epoch steps iterations tokens_left"),
        (c_char_p, "working"),
    )


class Tensor(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("count", c_size_t), ("dtype", c_int32)]


class SyncOptions(Sized):
    _fields_ = _fields(
        (c_size_t, "bucket_bytes first_bucket_bytes"),
        (c_int32, "sum bound"),
        (c_double, "scale"),
        (c_int32, "manual_start memory"),
        (c_void_p, "stream"),
        (c_int32, "micro_batches accumulate_in_float32 wire_dtype sharding whole_tensors reserved"),
        (c_void_p, "sharding_comm replica_comm"),
    )


class Shard(Sized):
    _fields_ = _fields((c_size_t, "start count"), (c_void_p, "gradient parameter"))


class PipelineOptions(Sized):
    _fields_ = _fields(
        (
            c_int32,
            "schedule stages micro_batches chunks contiguous tied no_overlap batch memory reserved",
        ),
        (c_void_p, "stream"),
    )


class Turn(Sized):
    _fields_ = _fields(
        (c_int32, "micro_batch chunk part reserved"),
        (c_void_p, "input"),
        (c_size_t, "input_bytes"),
        (c_void_p, "output"),
        (c_size_t, "output_bytes"),
        (c_void_p, "forward_input"),
        (c_double, "loss"),
    )


OutputBytes = ctypes.CFUNCTYPE(c_size_t, c_void_p, ctypes.c_int, ctypes.c_int)
Compute = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, ctypes.POINTER(Turn))


class PipelineWork(Sized):
    _fields_ = _fields(
        (c_void_p, "context"),
        (OutputBytes, "output_bytes"),
        (Compute, "forward backward"),
        (ctypes.POINTER(c_void_p), "syncs"),
        (c_void_p, "tied_gradient"),
        (c_size_t, "tied_count"),
        (c_int32, "tied_dtype reserved"),
    )
