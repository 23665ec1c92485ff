"""Looking into a communicator."""

import ctypes
from typing import Any

from fusecomm import _abi, _binding
from fusecomm._structs import Sized

_EVIDENCE = {_binding.NO: False, _binding.YES: True, _binding.UNKNOWN: None}


def _fields_of(struct: Sized) -> dict[str, Any]:
    names = (field[0] for field in struct._fields_)
    return {
        name: getattr(struct, name) for name in names if name not in ("struct_size", "reserved")
    }


class Inspectable:
    """These are local, and work from any thread and after a failure. inspect.h has the details."""

    _as_parameter_: ctypes.c_void_p

    def last_calls(self) -> list[str]:
        """This rank's last 64, oldest first."""
        text = ctypes.string_at(_abi.get("comm_last_calls", self))
        return text.decode(errors="replace").splitlines()

    def counters(self) -> dict[str, Any]:
        """Calls and bytes so far, and the rank that was waited for most."""
        return _fields_of(_abi.fill(_binding.Counters(), "comm_get_counters", self))

    def sharp_status(self) -> dict[str, Any]:
        """`active` is True, False, or None where there is no evidence."""
        status = _fields_of(_abi.fill(_binding.SharpStatus(), "comm_get_sharp", self))
        for name in ("active", "nvls", "reduce_scatter", "all_gather"):
            status[name] = _EVIDENCE[status[name]]
        requested = _abi.SHARP_MODES[status["requested"] - _binding.SHARP_OFF]
        return status | {
            "requested": requested,
            "reason": status["reason"].decode(errors="replace"),
        }
