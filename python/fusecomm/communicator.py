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
    """The ranks of a job, with collectives on arrays. Creating it is collective.

    The ranks come from the launcher's variables. Without any, there is one rank. An array may be
    anything in host memory that has the buffer protocol or DLPack. A call waits without the GIL,
    and raises Error if it fails. Leaving a `with` block calls close().

    Args:
        timeout: The most seconds to wait in start-up and in each call. By default it is the
            variable FUSECOMM_TIMEOUT, or 1800.

    Attributes:
        rank: This process's number, from 0.
        size: The number of ranks.
    """

    def __init__(self, *, timeout: float | None = None) -> None:
        self._own(_C.Comm.create(timeout or 0, _log.descriptor()))

    def _own(self, native: _C.Comm) -> None:
        self.native, self.rank, self.size = native, native.rank, native.size
        self._pending: list[Request] = []  # It keeps arrays alive, even if the caller drops them.
        self._next_sweep = 1
        self._close = weakref.finalize(self, _close, native, self._pending)

    def close(self) -> None:
        """Waits for pending calls, and closes the communicator. empty()'s arrays stay valid.

        Raises:
            Error: A call has failed, and nobody has waited for it.
        """
        self._close()

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with contextlib.suppress(Error) if error else contextlib.nullcontext():
            self.close()

    def split(self, colour: int, key: int = 0) -> "Communicator | None":
        """Divides the ranks into groups. Collective.

        Args:
            colour: Ranks that give the same colour form a group.
            key: A group's ranks are ordered by this, and then by their present rank.

        Returns:
            This rank's group, or None for a negative colour.
        """
        if (native := self.native.split(colour, key)) is None:
            return None
        group = object.__new__(Communicator)
        Communicator._own(group, native)
        return group

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Any:
        """Returns an array in bucket memory, which all ranks of a host can reach. Local.

        When every rank passes such an array to a collective, it is reduced without a copy.

        Args:
            shape: The array's shape, which may differ between ranks.
            dtype: A NumPy dtype, or its name.
        """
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
        """Combines all ranks' arrays element by element, and gives every rank the result.

        Args:
            array: This rank's values, which the result overwrites.
            op: "sum", "avg", "min", "max" or "prod", or for integers "band", "bor" or "bxor".
            async_op: Return a Request at once, instead of waiting.
        """
        how = _op(op)
        if not async_op and type(array) is np.ndarray and self.native.try_all_reduce(array, how):
            return None
        data = Buffer(array, True)
        at, numbers = data.address, data.as_numbers(op)
        return self._follow(self.native.all_reduce(at, at, *numbers, how, async_op), data)

    def reduce(
        self, array: Any, root: int = 0, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """Like all_reduce(), but only one rank gets the result.

        Args:
            array: This rank's values. On the root, the result overwrites them.
            root: The rank that gets the result.
            op: As for all_reduce().
            async_op: Return a Request at once, instead of waiting.
        """
        data = Buffer(array, root == self.rank)
        out = data.address if root == self.rank else 0
        started = self.native.reduce(
            data.address, out, *data.as_numbers(op), _op(op), root, async_op
        )
        return self._follow(started, data)

    def broadcast(self, array: Any, root: int = 0, async_op: bool = False) -> Request | None:
        """Gives every rank the values of one rank.

        Args:
            array: On the root, the values. On the other ranks it receives them.
            root: The rank that has the values.
            async_op: Return a Request at once, instead of waiting.
        """
        data = Buffer(array, root != self.rank)
        at = data.address
        return self._follow(
            self.native.broadcast(at, at, data.count, data.dtype, root, async_op), data
        )

    def reduce_scatter(
        self, array: Any, out: Any, op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """Combines all ranks' arrays, and gives each rank one part of the result.

        Args:
            array: A part of the size of `out` for each rank, in rank order.
            out: Receives this rank's part of the result.
            op: As for all_reduce().
            async_op: Return a Request at once, instead of waiting.
        """
        whole, own = _pair("reduce_scatter", array, out, self.size * view_of(out).size, None)
        started = self.native.reduce_scatter(
            whole.address, own.address, *own.as_numbers(op), _op(op), async_op
        )
        return self._follow(started, whole, own)

    def reduce_scatterv(
        self, array: Any, out: Any, counts: Sequence[int], op: str = "sum", async_op: bool = False
    ) -> Request | None:
        """Like reduce_scatter(), with parts of different lengths.

        Args:
            array: A part for each rank, end to end.
            out: Receives this rank's part of the result.
            counts: The number of elements in each rank's part. All ranks give the same list.
            op: As for all_reduce().
            async_op: Return a Request at once, instead of waiting.
        """
        listed = self._counts(counts)
        whole, own = _pair("reduce_scatterv", array, out, sum(listed), listed[self.rank])
        started = self.native.reduce_scatterv(
            whole.address, own.address, listed, own.dtype, _op(op), async_op
        )
        return self._follow(started, whole, own)

    def all_gather(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        """Gives every rank the values of all ranks.

        Args:
            array: This rank's part.
            out: Receives every rank's part, in rank order.
            async_op: Return a Request at once, instead of waiting.
        """
        own, whole = _pair("all_gather", array, out, None, self.size * view_of(array).size)
        started = self.native.all_gather(own.address, whole.address, own.count, own.dtype, async_op)
        return self._follow(started, own, whole)

    def all_gatherv(
        self, array: Any, out: Any, counts: Sequence[int], async_op: bool = False
    ) -> Request | None:
        """Like all_gather(), with parts of different lengths.

        Args:
            array: This rank's part.
            out: Receives every rank's part, end to end.
            counts: The number of elements in each rank's part. All ranks give the same list.
            async_op: Return a Request at once, instead of waiting.
        """
        listed = self._counts(counts)
        own, whole = _pair("all_gatherv", array, out, listed[self.rank], sum(listed))
        started = self.native.all_gatherv(own.address, whole.address, listed, own.dtype, async_op)
        return self._follow(started, own, whole)

    def gather(
        self, array: Any, out: Any = None, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Like all_gather(), but only one rank gets the result.

        Args:
            array: This rank's part.
            out: On the root, receives every rank's part. The other ranks need none.
            root: The rank that gets the parts.
            async_op: Return a Request at once, instead of waiting.
        """
        own = whole = Buffer(array, False)
        if root == self.rank:
            own, whole = _pair("gather", array, out, None, self.size * own.count)
        at = whole.address if root == self.rank else 0
        started = self.native.gather(own.address, at, own.count, own.dtype, root, async_op)
        return self._follow(started, own, whole)

    def scatter(
        self, array: Any, out: Any, root: int = 0, async_op: bool = False
    ) -> Request | None:
        """Gives each rank one part of the root's array.

        Args:
            array: On the root, a part for each rank. The other ranks may pass None.
            out: Receives this rank's part.
            root: The rank that has the parts.
            async_op: Return a Request at once, instead of waiting.
        """
        own = whole = Buffer(out, True)
        if root == self.rank:
            whole, own = _pair("scatter", array, out, self.size * own.count, None)
        at = whole.address if root == self.rank else 0
        started = self.native.scatter(at, own.address, own.count, own.dtype, root, async_op)
        return self._follow(started, whole, own)

    def alltoall(self, array: Any, out: Any, async_op: bool = False) -> Request | None:
        """Sends a different part from each rank to each rank.

        Args:
            array: An equal part for each rank, in rank order.
            out: Receives a part from each rank, in rank order.
            async_op: Return a Request at once, instead of waiting.
        """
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
        """Like alltoall(), with parts of different lengths.

        Args:
            array: A part for each rank, end to end.
            send_counts: The number of elements for each rank.
            out: Receives a part from each rank, end to end.
            recv_counts: The number of elements from each rank, which must be what that one sends.
            async_op: Return a Request at once, instead of waiting.
        """
        sends, recvs = self._counts(send_counts), self._counts(recv_counts)
        sent, got = _pair("alltoallv", array, out, sum(sends), sum(recvs))
        started = self.native.alltoallv(
            sent.address, sends, got.address, recvs, sent.dtype, async_op
        )
        return self._follow(started, sent, got)

    def barrier(self, async_op: bool = False) -> Request | None:
        """Waits until every rank has called it.

        Args:
            async_op: Return a Request at once, instead of waiting.
        """
        return self._follow(self.native.barrier(async_op))

    def send(self, array: Any, peer: int, tag: int = 0, async_op: bool = False) -> Request | None:
        """Sends an array to one rank. This may wait until that rank calls recv().

        Args:
            array: The values.
            peer: The rank to send to.
            tag: A number, not negative. Messages with the same peer and tag arrive in order.
            async_op: Return a Request at once, instead of waiting.
        """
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
        """Receives an array from send().

        Args:
            array: Receives the values. It must have the message's dtype and length.
            peer: The rank to receive from, or -1 for any.
            tag: The tag that the sender gave.
            async_op: Return a Request at once, instead of waiting.
            allow_shorter: Accepts a shorter message too, which fills the array's start.

        Returns:
            The sender and the message's length. With `async_op`, the Request's wait() gives them.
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
        """Creates a Sync, which averages gradients in fused buckets. Collective.

        Args:
            tensors: An array of the right shape and dtype for each gradient, by name, in the order
                of the forward pass.
            **options: The keyword arguments of Sync.
        """
        return Sync(self, tensors, **options)
