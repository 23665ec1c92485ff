"""The handle of a call on arrays."""

from collections.abc import Sequence
from ctypes import byref, c_int, c_void_p

from fusecomm import _abi, _binding
from fusecomm._arrays import Buffer


class Request:
    """A call in flight. Leave its arrays alone until wait() has returned, or done() is true."""

    def __init__(self, pointer: c_void_p, buffers: Sequence[Buffer]) -> None:
        self._handle = _abi.Handle("request", pointer, destroy="request_release")
        self._buffers = buffers

    def _end(self, status: int) -> None:
        buffers, self._buffers = self._buffers, ()
        _abi.check(status)
        for buffer in buffers:
            buffer.write_back()

    def _has_ended(self) -> bool:
        done = c_int()
        if self._buffers:
            _abi.api.fusecomm_test(self._handle, byref(done))
        return bool(done) or not self._buffers

    def wait(self) -> None:
        """Raises fusecomm.Error if the call has failed. After Ctrl-C, the call goes on."""
        while (status := _abi.api.fusecomm_wait_for(self._handle, 0.1)) == _binding.PENDING:
            pass
        self._end(status)

    def done(self) -> bool:
        """Never blocks. Raises like wait()."""
        done = c_int()
        status = _abi.api.fusecomm_test(self._handle, byref(done))
        if done:
            self._end(status)
        return bool(done)
