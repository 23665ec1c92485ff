"""The handle of a call on arrays."""

from collections.abc import Sequence

from fusecomm import _C
from fusecomm._arrays import Buffer


class Request:
    """A call in flight. Leave its arrays alone until wait() has returned, or done() is true."""

    def __init__(self, native: _C.Request, buffers: Sequence[Buffer]) -> None:
        self._native, self._buffers = native, buffers

    def wait(self) -> None:
        """Raises fusecomm.Error if the call has failed. After Ctrl-C, the call goes on."""
        while not self._native.wait_for(0.1):
            pass
        buffers, self._buffers = self._buffers, ()
        for buffer in buffers:
            buffer.write_back()

    def done(self) -> bool:
        """Never blocks. Raises like wait()."""
        if has_ended := self._native.has_ended():
            self.wait()
        return has_ended
