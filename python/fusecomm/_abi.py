"""The C ABI through ctypes: the library, its errors and its handles."""

import atexit
import ctypes
import sys
from collections.abc import Callable, Generator
from ctypes import c_void_p
from pathlib import Path
from typing import Any, TypeVar

from fusecomm._binding import FUNCTIONS, SHARP_OFF
from fusecomm._structs import Sized

NATIVE = Path(__file__).parent / "native"
LIBRARY = NATIVE / "lib/libfusecomm.so.0"
SHARP_MODES = ("off", "auto", "require")
AXES = ("tp", "dp", "pp", "sharding", "replica")

if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} is missing; use ./dev python, or install the package with pip")
# A process has one C++ runtime. conda's packages need their own, which is newer than the system's.
if (_runtime := Path(sys.base_prefix, "lib/libstdc++.so.6")).exists():
    ctypes.CDLL(str(_runtime))
# `library` takes arguments as they come, for programs that declare their own. `api` checks them.
library, api = ctypes.CDLL(str(LIBRARY)), ctypes.CDLL(str(LIBRARY))
for _name, (_result, *_parameters) in FUNCTIONS.items():
    getattr(library, "fusecomm_" + _name).restype = _result
    getattr(api, "fusecomm_" + _name).restype = _result
    getattr(api, "fusecomm_" + _name).argtypes = _parameters


class Error(RuntimeError):
    """A failure of the library. `status` is its kind, such as "mismatch" or "peer lost"."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


error_type = Error  # fusecomm.torch makes it one that is also PyTorch's.
interruptions: list[BaseException] = []


def _run_signal_handlers() -> Generator[int, object, None]:
    """A generator resumes inside its `try`; a function would meet the signal before its own."""
    interrupted = 0
    while True:
        try:
            while True:
                yield interrupted
                ctypes.pythonapi.PyErr_CheckSignals()
                interrupted = 0
        except GeneratorExit:
            return
        except BaseException as interruption:
            interruptions.append(interruption)
            interrupted = 1


_signal_handlers = _run_signal_handlers()
next(_signal_handlers)
_interrupt_check = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p)(_signal_handlers.send)
library.fusecomm_set_interrupt_check(_interrupt_check, None)
atexit.register(library.fusecomm_set_interrupt_check, None, None)


def check(status: int) -> None:
    if interruptions:
        raise interruptions.pop()
    if status != 0:
        message = api.fusecomm_last_error().decode(errors="replace")
        raise error_type(message, api.fusecomm_status_name(status).decode())


def call(name: str, *arguments: Any) -> None:
    """Calls fusecomm_NAME without the GIL."""
    check(getattr(api, "fusecomm_" + name)(*arguments))


def get(name: str, *arguments: Any) -> c_void_p:
    """Calls a function whose last parameter is for a pointer, and returns that."""
    result = c_void_p()
    call(name, *arguments, ctypes.byref(result))
    return result


def sharp_mode(name: str) -> int:
    if name not in SHARP_MODES:
        raise ValueError(f"sharp is {name!r}; it must be one of {', '.join(SHARP_MODES)}")
    return SHARP_OFF + SHARP_MODES.index(name)


class Handle:
    """Owns what fusecomm_KIND_destroy ends, and keeps what that needs. Passes as a pointer."""

    def __init__(self, kind: str, pointer: c_void_p, *needs: object, destroy: str = "") -> None:
        self._as_parameter_ = pointer
        self._needs = needs
        self._destroy: Callable[[c_void_p], int] = getattr(
            api, "fusecomm_" + (destroy or f"{kind}_destroy")
        )

    def __del__(self) -> None:
        self._destroy(self._as_parameter_)


SizedT = TypeVar("SizedT", bound=Sized)


def fill(result: SizedT, name: str, *arguments: Any) -> SizedT:
    """Calls a function whose last parameter is a struct to fill in."""
    call(name, *arguments, ctypes.byref(result))
    return result
