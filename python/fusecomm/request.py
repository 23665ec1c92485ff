"""The handle of a call on arrays."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecomm import _C
from fusecomm._arrays import Buffer
from fusecomm.errors import Error


class Receipt(NamedTuple):
    """What a recv has received.

    Attributes:
        source: The rank that sent the message.
        count: The number of elements in it.
    """

    source: int
    count: int  # type: ignore[assignment]


class Request:
    """A call in flight, as `async_op=True` returns it.

    Leave the call's arrays alone until wait() has returned, or done() is true.
    """

    def __init__(
        self, native: _C.Request, buffers: Sequence[Buffer], receipt: _C.Receipt | None
    ) -> None:
        self._native, self._buffers, self._receipt = native, buffers, receipt
        self.has_raised = False

    def wait(self) -> Receipt | None:
        """Waits for the call. Ctrl-C interrupts the wait, but the call goes on.

        Returns:
            The receipt if the call is a recv, and otherwise None.

        Raises:
            Error: The call has failed.
        """
        try:
            while not self._native.wait_for(0.1):
                pass
        except Error:
            self.has_raised = True
            raise
        buffers, self._buffers = self._buffers, ()
        for buffer in buffers:
            buffer.write_back()
        receipt = self._receipt
        return None if receipt is None else Receipt(receipt.source, receipt.count)

    def has_ended(self) -> bool:
        """Returns whether the call has ended, with success or not. It never blocks or raises."""
        return self._native.has_ended()

    def done(self) -> bool:
        """Returns whether the call is complete, without blocking.

        Raises:
            Error: The call has failed.
        """
        if has_ended := self.has_ended():
            self.wait()
        return has_ended
