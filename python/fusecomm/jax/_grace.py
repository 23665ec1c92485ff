"""Gives the other processes time to report the end of process 0.

JAX's coordinator lives in process 0, and JAX aborts a process as soon as its connection to the
coordinator closes, before a collective can raise. So a child of process 0 keeps those connections
open for a moment after its parent has ended.
"""

import contextlib
import os
import socket
import subprocess
import sys

# In Python, since a container may have no shell.
_CHILD = """import signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.stdin.readline()
time.sleep(2)
"""


def hold_connections(address: str) -> subprocess.Popen[bytes]:
    """`address` is the coordinator's, to which all processes have connected."""
    where = address.rpartition(":")[2]  # A port or a path.
    held = [each for each in map(int, os.listdir("/proc/self/fd")) if _is_accepted(each, where)]
    return subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CHILD],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=held,
    )


def _is_accepted(descriptor: int, where: str) -> bool:
    with contextlib.suppress(OSError):
        # With this type, Python leaves the descriptor's mode alone.
        found = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
        try:
            name = found.getsockname()
            is_listening = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            return not is_listening and where == (str(name[1]) if isinstance(name, tuple) else name)
        finally:
            found.detach()
    return False
