"""Buffers of any kind, as the C ABI takes them."""

import contextlib
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from fusecomm import _C
from fusecomm._C import DType

_DTYPES = {each.name.lower(): each for each in DType}


def abi_dtype(dtype: Any) -> DType:
    if not dtype.isnative:
        raise TypeError(f"the dtype {dtype} has another machine's byte order; convert it")
    if dtype.name not in _DTYPES:
        raise TypeError(f"the dtype {dtype} is not one of {', '.join(_DTYPES)}")
    return _DTYPES[dtype.name]


def view_of(given: Any) -> Any:
    """A NumPy array on the same memory, never a copy."""
    if isinstance(given, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored; pass its .filled() or .data")
    if isinstance(given, np.ndarray):
        return np.asarray(given)
    with contextlib.suppress(TypeError):
        return np.asarray(memoryview(given))
    if not hasattr(given, "__dlpack__"):
        raise TypeError(f"a {type(given).__name__} has neither the buffer protocol nor DLPack")
    try:
        array = np.from_dlpack(given)
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"DLPack gives no array in host memory of a NumPy dtype: {error}") from None
    if array.flags.writeable or not _C.exports_writable(given):
        return array
    # Before 2.2.5, NumPy takes all such arrays for read-only.
    described = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=described, owner=array))


def array_at(address: int, shape: Sequence[int], dtype: Any, owner: object) -> Any:
    """It keeps `owner` alive."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    described = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    data = np.asarray(SimpleNamespace(__array_interface__=described, owner=owner))
    return data.view(dtype).reshape(shape)


class Buffer:
    """The elements of an array, in row-major order. A strided one goes through a copy."""

    def __init__(self, given: Any, is_written: bool) -> None:
        self._array = array = view_of(given)
        self.dtype, self.count = abi_dtype(array.dtype), int(array.size)
        if is_written and not array.flags.writeable:
            raise ValueError("the array is read-only, but this call writes to it")
        self._dense = array if array.flags.c_contiguous else array.copy()
        self._writes_back = is_written and self._dense is not array
        self.address: int = self._dense.ctypes.data

    def as_numbers(self, op: str) -> tuple[int, DType]:
        """The count and dtype to reduce. A complex number is summed as two real ones."""
        parts = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
        if self.dtype in parts and op in ("sum", "avg"):
            return 2 * self.count, parts[self.dtype]
        return self.count, self.dtype

    def write_back(self) -> None:
        if self._writes_back:
            self._array[...] = self._dense
