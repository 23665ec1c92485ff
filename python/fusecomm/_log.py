"""Passes the library's log to the logger "fusecomm".

Through a pipe, since the library logs under its locks, where waiting for the GIL could deadlock.
"""

import functools
import logging
import os
import threading

_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO)
_logger = logging.getLogger("fusecomm")


def _relay(pipe: int) -> None:
    unfinished = b""
    while received := os.read(pipe, 1 << 16):
        *records, unfinished = (unfinished + received).split(b"\0")
        for record in records:
            _logger.log(_LEVELS[int(record[:1])], "%s", record[1:].decode(errors="replace"))


@functools.cache
def descriptor() -> int:
    """Where a communicator is to write its log."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    threading.Thread(target=_relay, args=(reading,), name="fusecomm-log", daemon=True).start()
    return writing


os.register_at_fork(after_in_child=descriptor.cache_clear)
