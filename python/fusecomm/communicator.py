"""The collectives on NumPy arrays, and on anything with the buffer protocol or DLPack."""

import importlib.util
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np

from fusecomm import _abi, _binding, _log
from fusecomm._arrays import Buffer, abi_dtype, array_at, view_of
from fusecomm._inspection import Inspectable
from fusecomm.request import Request
from fusecomm.sync import Sync

_OPS = {
    name: getattr(_binding, name.upper())
    for name in ("sum", "avg", "min", "max", "prod", "band", "bor", "bxor")
}


def _load_direct() -> Any:
    spec = importlib.util.spec_from_file_location(
        "_direct", _abi.NATIVE / "lib/fusecomm/_direct.abi3.so"
    )
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_all_reduce = _load_direct().all_reduce


def _op(name: str) -> int:
    if name not in _OPS:
        raise ValueError(f"op is {name!r}; it must be one of {', '.join(_OPS)}")
    return int(_OPS[name])


def _number(name: str, value: int, bits: int = 32) -> int:
    """ctypes would wrap it around without a word."""
    if abs(operator.index(value)) >> bits - 1:
        raise ValueError(f"{name} is {value}, which is out of range")
    return operator.index(value)


class Communicator(Inspectable):
    """The ranks of a job, from its launcher's variables; without any, one rank. Collective.

    Calls are those of collectives.h, and wait without the GIL. With `async_op` they give a Request.
    """

    def __init__(self, *, timeout: float | None = None) -> None:
        options = _binding.CommOptions(timeout_seconds=timeout or 0, **_log.options())
        self._own(_abi.get("comm_create", byref(options)))

    def _own(self, pointer: c_void_p) -> None:
        self._as_parameter_, self._address = pointer, pointer.value
        self.rank: int = _abi.api.fusecomm_comm_rank(pointer)
        self.size: int = _abi.api.fusecomm_comm_size(pointer)
        # They keep their arrays alive, even if the caller drops them.
        self._pending: list[Request] = []
        self._next_sweep = 1
        self._close = weakref.finalize(self, _destroy, pointer, self._pending)

    def close(self) -> None:
        """Local. Arrays from empty() stay valid."""
        self._as_parameter_, self._address = c_void_p(), 0
        _abi.check(self._close() or 0)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def split(self, colour: int, key: int = 0) -> "Communicator | None":
        """Collective. Ranks of one colour, ordered by key; None for a negative colour."""
        pointer = _abi.get("comm_split", self, _number("colour", colour), _number("key", key), None)
        if not pointer:
            return None
        group = object.__new__(Communicator)
        group._own(pointer)
        return group

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """Local. An array in bucket memory: calls work in place when all ranks' arrays are."""
        lengths = [operator.index(length) for length in np.atleast_1d(shape)]
        dtype = np.dtype(dtype)
        abi_dtype(dtype)
        if min(lengths, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative length")
        size = _number("the size", math.prod(lengths) * dtype.itemsize, 64)
        pointer = _abi.get("alloc_local", self, size)
        return array_at(
            pointer.value, lengths, dtype, _abi.Handle("memory", pointer, destroy="free_local")
        )

    def _start(self, name: str, async_op: bool, *arguments: Any) -> Request | None:
        buffers = [each for each in arguments if isinstance(each, Buffer)]
        if len({each.dtype for each in buffers}) > 1:
            raise TypeError(f"{name}: the input and the output have different dtypes")
        if not async_op:
            _abi.call(name, self, *arguments, None, None)
            for buffer in buffers:
                buffer.write_back()
            return None
        request = Request(_abi.get(name, self, *arguments, None), buffers)
        self._pending.append(request)
        if len(self._pending) >= self._next_sweep:
            self._pending[:] = [each for each in self._pending if not each._has_ended()]
            self._next_sweep = 2 * len(self._pending) + 1
        return request

    def _pair(
        self, name: str, source: Any, out: Any, in_count: int | None, out_count: int | None
    ) -> tuple[Buffer, Buffer]:
        pair = Buffer(source, False), Buffer(out, True)
        for role, buffer, needed in zip(
            ("input", "output"), pair, (in_count, out_count), strict=True
        ):
            if needed is not None and buffer.count != needed:
                raise ValueError(
                    f"{name}: the {role} has {buffer.count} elements, but needs {needed}"
                )
        return pair

    def _counts(self, counts: Sequence[int]) -> Any:
        if len(counts) != self.size or min(counts) < 0:
            raise ValueError(
                f"the counts are {list(counts)}; each of the {self.size} ranks needs one"
            )
        return (c_size_t * self.size)(*(_number("a count", each, 64) for each in counts))

    def all_reduce(self, array: Any, op: str = "sum", async_op: bool = False) -> Request | None:
        """In place. `op` is sum, avg, min, max, prod, band, bor or bxor."""
        if not async_op and op in _OPS and type(array) is np.ndarray:
            status = _all_reduce(self._address, array, _OPS[op])
            if status is not None:
                if status or _abi.interruptions:
                    _abi.check(status)
                return None
        data = Buffer(array, True)
        return self._start("all_reduce", async_op, data, data, *data.as_numbers(op), _op(op))

    def reduce(
        self, array: Any, root: int = 0, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """In place on `root`."""
        data = Buffer(array, root == self.rank)
        out = data if root == self.rank else None
        return self._start(
            "reduce", async_op, data, out, *data.as_numbers(op), _op(op), _number("root", root)
        )

    def broadcast(self, array: Any, root: int = 0, async_op: bool = False) -> Request | None:
        """In place."""
        data = Buffer(array, root != self.rank)
        return self._start(
            "broadcast", async_op, data, data, data.count, data.dtype, _number("root", root)
        )

    def reduce_scatter(
        self, array: Any, out: Any, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """`array` has a part of the size of `out` for each rank."""
        whole, own = self._pair("reduce_scatter", array, out, self.size * view_of(out).size, None)
        return self._start("reduce_scatter", async_op, whole, own, *own.as_numbers(op), _op(op))

    def reduce_scatterv(
        self, array: Any, out: Any, counts: Sequence[int], op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """The parts have `counts` elements."""
        listed = self._counts(counts)
        whole, own = self._pair("reduce_scatterv", array, out, sum(listed), listed[self.rank])
        return self._start("reduce_scatterv", async_op, whole, own, listed, own.dtype, _op(op))

    def all_gather(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        own, whole = self._pair("all_gather", array, out, None, self.size * view_of(array).size)
        return self._start("all_gather", async_op, own, whole, own.count, own.dtype)

    def all_gatherv(
        self, array: Any, out: Any, counts: Sequence[int], async_op: bool = False
    ) -> Request | None:
        listed = self._counts(counts)
        own, whole = self._pair("all_gatherv", array, out, listed[self.rank], sum(listed))
        return self._start("all_gatherv", async_op, own, whole, listed, own.dtype)

    def gather(
        self, array: Any, out: Any = None, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Only `root` needs an `out`."""
        own, whole = Buffer(array, False), None
        if root == self.rank:
            own, whole = self._pair("gather", array, out, None, self.size * own.count)
        return self._start(
            "gather", async_op, own, whole, own.count, own.dtype, _number("root", root)
        )

    def scatter(
        self, array: Any, out: Any, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Only `root` needs an `array`."""
        whole, own = None, Buffer(out, True)
        if root == self.rank:
            whole, own = self._pair("scatter", array, out, self.size * own.count, None)
        return self._start(
            "scatter", async_op, whole, own, own.count, own.dtype, _number("root", root)
        )

    def alltoall(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        part = view_of(array).size // self.size
        sent, received = self._pair("alltoall", array, out, part * self.size, part * self.size)
        return self._start("alltoall", async_op, sent, received, part, sent.dtype)

    def alltoallv(
        self,
        array: Any,
        send_counts: Sequence[int],
        out: Any,
        recv_counts: Sequence[int],
        async_op: bool = False,
    ) -> Request | None:
        sends, recvs = self._counts(send_counts), self._counts(recv_counts)
        sent, received = self._pair("alltoallv", array, out, sum(sends), sum(recvs))
        return self._start("alltoallv", async_op, sent, sends, received, recvs, sent.dtype)

    def barrier(self, async_op: bool = False) -> Request | None:
        return self._start("barrier", async_op)

    def send(self, array: Any, peer: int, tag: int = 0, async_op: bool = False) -> Request | None:
        data = Buffer(array, False)
        return self._start(
            "send",
            async_op,
            data,
            data.count,
            data.dtype,
            _number("peer", peer),
            _number("tag", tag, 64),
        )

    def recv(self, array: Any, peer: int, tag: int = 0, async_op: bool = False) -> Request | None:
        """A shorter message fills the array's start. A `peer` of -1 is any rank."""
        data = Buffer(array, True)
        return self._start(
            "recv",
            async_op,
            data,
            data.count,
            data.dtype,
            _number("peer", peer),
            _number("tag", tag, 64),
            None,
        )

    def sync(self, tensors: Mapping[str, Any], **options: Any) -> Sync:
        """Collective. A fused sync for gradients of the shapes and dtypes of `tensors`."""
        return Sync(self, tensors, **options)


def _destroy(pointer: c_void_p, pending: list[Request]) -> int:
    status: int = _abi.api.fusecomm_comm_destroy(pointer)
    pending.clear()
    return status
