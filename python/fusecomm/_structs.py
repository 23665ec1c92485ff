"""The base of the C ABI's structs that begin with their size."""

import ctypes
from ctypes import c_int32, c_int64, c_size_t
from typing import Any


class Sized(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        kinds = {field[0]: field[1] for field in self._fields_}
        super().__init__(ctypes.sizeof(self), **fields)
        for name, value in fields.items():
            # ctypes would wrap a number around without a word.
            if kinds[name] in (c_int32, c_int64, c_size_t) and getattr(self, name) != value:
                raise ValueError(f"{name} is {value}, which is out of range")
