"""The collectives on NumPy arrays, and on anything with the buffer protocol or DLPack."""

import contextlib
import math
import operator
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusecomm import _C, _closing, _log
from fusecomm._arrays import Buffer, abi_dtype, array_at, view_of
from fusecomm.errors import Error
from fusecomm.inspection import Inspectable
from fusecomm.request import Receipt, Request
from fusecomm.sync import Sync

_OPS = {each.name.lower(): each for each in _C.Op}


def _op(name: str) -> _C.Op:
    if name not in _OPS:
        raise ValueError(f"op is {name!r}; it must be one of {', '.join(_OPS)}")
    return _OPS[name]


def _pair(
    name: str, source: Any, out: Any, in_count: int | None, out_count: int | None
) -> tuple[Buffer, Buffer]:
    pair = Buffer(source, False), Buffer(out, True)
    for role, buffer, needed in zip(("input", "output"), pair, (in_count, out_count), strict=True):
        if needed is not None and buffer.count != needed:
            raise ValueError(f"{name}: the {role} has {buffer.count} elements, but needs {needed}")
    if pair[0].dtype != pair[1].dtype:
        raise TypeError(f"{name}: the input and the output have different dtypes")
    return pair


def _close(native: _C.Comm, pending: list[Request]) -> None:
    try:
        native.close(patience := _closing.patience())
        # A call may have failed just before, with nobody waiting for it.
        if patience == math.inf and not any(each.has_raised for each in pending):
            for each in pending:
                each.wait()
    finally:
        pending.clear()


class Communicator(Inspectable):
    """The ranks of a job, from its launcher's variables; without any, one rank. Collective.

    Calls are those of collectives.h, and wait without the GIL. With `async_op` they give a Request.
    """

    def __init__(self, *, timeout: float | None = None) -> None:
        self._own(_C.Comm.create(timeout or 0, _log.descriptor()))

    def _own(self, native: _C.Comm) -> None:
        self.native, self.rank, self.size = native, native.rank, native.size
        self._pending: list[Request] = []  # It keeps arrays alive, even if the caller drops them.
        self._next_sweep = 1
        self._close = weakref.finalize(self, _close, native, self._pending)

    def close(self) -> None:
        """Local. Awaits pending calls, and raises if one fails. empty()'s arrays stay valid."""
        self._close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with contextlib.suppress(Error) if error else contextlib.nullcontext():
            self.close()

    def split(self, colour: int, key: int = 0) -> "Communicator | None":
        """Collective. Ranks of one colour, ordered by key; None for a negative colour."""
        if (native := self.native.split(colour, key)) is None:
            return None
        group = object.__new__(Communicator)
        Communicator._own(group, native)
        return group

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """Local. An array in bucket memory: calls work in place when all ranks' arrays are."""
        lengths = [operator.index(length) for length in np.atleast_1d(shape)]
        dtype = np.dtype(dtype)
        abi_dtype(dtype)
        if min(lengths, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative length")
        memory = _C.LocalMemory(self.native, math.prod(lengths) * dtype.itemsize)
        return array_at(memory.address, lengths, dtype, memory)

    def _follow(
        self, started: _C.Request | None, *buffers: Buffer, receipt: _C.Receipt | None = None
    ) -> Request | None:
        if started is None:
            for buffer in buffers:
                buffer.write_back()
            return None
        if len(self._pending) >= self._next_sweep:
            self._pending[:] = [each for each in self._pending if not each.has_ended()]
            self._next_sweep = 2 * len(self._pending) + 1
        self._pending.append(request := Request(started, buffers, receipt))
        return request

    def _counts(self, counts: Sequence[int]) -> list[int]:
        if len(counts) != self.size or min(counts) < 0:
            raise ValueError(
                f"the counts are {list(counts)}; each of the {self.size} ranks needs one"
            )
        return list(map(operator.index, counts))

    def all_reduce(self, array: Any, op: str = "sum", async_op: bool = False) -> Request | None:
        """In place. `op` is sum, avg, min, max, prod, band, bor or bxor."""
        how = _op(op)
        if not async_op and type(array) is np.ndarray and self.native.try_all_reduce(array, how):
            return None
        data = Buffer(array, True)
        at, numbers = data.address, data.as_numbers(op)
        return self._follow(self.native.all_reduce(at, at, *numbers, how, async_op), data)

    def reduce(
        self, array: Any, root: int = 0, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """In place on `root`."""
        data = Buffer(array, root == self.rank)
        out = data.address if root == self.rank else 0
        started = self.native.reduce(
            data.address, out, *data.as_numbers(op), _op(op), root, async_op
        )
        return self._follow(started, data)

    def broadcast(self, array: Any, root: int = 0, async_op: bool = False) -> Request | None:
        """In place."""
        data = Buffer(array, root != self.rank)
        at = data.address
        return self._follow(
            self.native.broadcast(at, at, data.count, data.dtype, root, async_op), data
        )

    def reduce_scatter(
        self, array: Any, out: Any, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """`array` has a part of the size of `out` for each rank."""
        whole, own = _pair("reduce_scatter", array, out, self.size * view_of(out).size, None)
        started = self.native.reduce_scatter(
            whole.address, own.address, *own.as_numbers(op), _op(op), async_op
        )
        return self._follow(started, whole, own)

    def reduce_scatterv(
        self, array: Any, out: Any, counts: Sequence[int], op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """The parts have `counts` elements."""
        listed = self._counts(counts)
        whole, own = _pair("reduce_scatterv", array, out, sum(listed), listed[self.rank])
        started = self.native.reduce_scatterv(
            whole.address, own.address, listed, own.dtype, _op(op), async_op
        )
        return self._follow(started, whole, own)

    def all_gather(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        own, whole = _pair("all_gather", array, out, None, self.size * view_of(array).size)
        started = self.native.all_gather(own.address, whole.address, own.count, own.dtype, async_op)
        return self._follow(started, own, whole)

    def all_gatherv(
        self, array: Any, out: Any, counts: Sequence[int], async_op: bool = False
    ) -> Request | None:
        listed = self._counts(counts)
        own, whole = _pair("all_gatherv", array, out, listed[self.rank], sum(listed))
        started = self.native.all_gatherv(own.address, whole.address, listed, own.dtype, async_op)
        return self._follow(started, own, whole)

    def gather(
        self, array: Any, out: Any = None, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Only `root` needs an `out`."""
        own = whole = Buffer(array, False)
        if root == self.rank:
            own, whole = _pair("gather", array, out, None, self.size * own.count)
        at = whole.address if root == self.rank else 0
        started = self.native.gather(own.address, at, own.count, own.dtype, root, async_op)
        return self._follow(started, own, whole)

    def scatter(
        self, array: Any, out: Any, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Only `root` needs an `array`."""
        own = whole = Buffer(out, True)
        if root == self.rank:
            whole, own = _pair("scatter", array, out, self.size * own.count, None)
        at = whole.address if root == self.rank else 0
        started = self.native.scatter(at, own.address, own.count, own.dtype, root, async_op)
        return self._follow(started, whole, own)

    def alltoall(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        part = view_of(array).size // self.size
        sent, got = _pair("alltoall", array, out, part * self.size, part * self.size)
        started = self.native.alltoall(sent.address, got.address, part, sent.dtype, async_op)
        return self._follow(started, sent, got)

    def alltoallv(
        self,
        array: Any,
        send_counts: Sequence[int],
        out: Any,
        recv_counts: Sequence[int],
        async_op: bool = False,
    ) -> Request | None:
        sends, recvs = self._counts(send_counts), self._counts(recv_counts)
        sent, got = _pair("alltoallv", array, out, sum(sends), sum(recvs))
        started = self.native.alltoallv(
            sent.address, sends, got.address, recvs, sent.dtype, async_op
        )
        return self._follow(started, sent, got)

    def barrier(self, async_op: bool = False) -> Request | None:
        return self._follow(self.native.barrier(async_op))

    def send(self, array: Any, peer: int, tag: int = 0, async_op: bool = False) -> Request | None:
        data = Buffer(array, False)
        started = self.native.send(data.address, data.count, data.dtype, peer, tag, async_op)
        return self._follow(started, data)

    def recv(
        self,
        array: Any,
        peer: int,
        tag: int = 0,
        async_op: bool = False,
        *,
        allow_shorter: bool = False,
    ) -> Request | Receipt:
        """The message must have the array's dtype and length. A `peer` of -1 is any rank.

        With `allow_shorter`, a shorter one fills the array's start. The receipt has its length.
        """
        data = Buffer(array, True)
        receipt = _C.Receipt(data.dtype)
        started = self.native.recv(
            data.address, data.count, receipt, peer, tag, allow_shorter, async_op
        )
        return self._follow(started, data, receipt=receipt) or Receipt(
            receipt.source, receipt.count
        )

    def sync(self, tensors: Mapping[str, Any], **options: Any) -> Sync:
        """Collective. A fused sync for gradients of the shapes and dtypes of `tensors`."""
        return Sync(self, tensors, **options)
