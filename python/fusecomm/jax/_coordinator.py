"""Where JAX's coordinator listens.

It admits anyone who can reach it, and by default listens on every interface. So on one host it gets
a Unix socket that only this user can open, and otherwise the one address that the others need.
"""

import ctypes
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import jax

from fusecomm import _C
from fusecomm.errors import Error
from fusecomm.jax import _exit

_TEXT_BYTES = 4096


def addresses(world: _C.Comm, given: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Collective. The arguments of jax.distributed.initialize() that place the coordinator."""
    is_placed_by_user = any(
        options.get(name)
        or os.environ.get(f"JAX_{name.upper()}")
        or jax.config.values.get(f"jax_{name}")
        for name in ("coordinator_bind_address", "mtls_cert_file")
    )
    if is_placed_by_user:
        return {"coordinator_address": given}
    address = _tcp_address(world, given) if given or world.hosts > 1 else _private_socket(world)
    return {"coordinator_address": address, "coordinator_bind_address": address}


def _broadcast(world: _C.Comm, text: str, root: int) -> str:
    data = ctypes.create_string_buffer(os.fsencode(text), _TEXT_BYTES)
    at = ctypes.addressof(data)
    world.broadcast(at, at, _TEXT_BYTES, _C.DType.UINT8, root)
    return os.fsdecode(data.value)


def _private_socket(world: _C.Comm) -> str:
    folder = ""
    if world.rank == 0:
        folder = tempfile.mkdtemp(prefix="fusecomm-jax-")
        _exit.handlers.callback(shutil.rmtree, folder, ignore_errors=True)
    # Through a descriptor, since a socket's path may have only 107 bytes.
    descriptor = os.open(_broadcast(world, folder, 0), os.O_PATH)
    return f"unix:/proc/self/fd/{descriptor}/coordinator"


def _tcp_address(world: _C.Comm, given: str | None) -> str:
    meeting_place = urlsplit(f"//{given or os.environ.get('FUSECOMM_RENDEZVOUS', '')}")
    host = meeting_place.hostname or os.environ.get("MASTER_ADDR") or "localhost"
    port = (meeting_place.port if given else None) or 0

    # A host often resolves its own name to an address that others cannot reach, so another does it.
    resolver = ctypes.c_int32(world.rank if world.host > 0 else 0)
    at = ctypes.addressof(resolver)
    world.all_reduce(at, at, 1, _C.DType.INT32, _C.Op.MAX)
    if world.rank == resolver.value:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        host = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    host = _broadcast(world, host, resolver.value)

    is_ipv6 = ":" in host
    if world.rank == 0:
        try:
            with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind((host, port))
                port = trial.getsockname()[1]
        except OSError as error:
            raise Error(
                f"JAX's coordinator cannot listen on {host}, port {port}: {error.strerror}. If "
                "that address is translated to this host's, give coordinator_address and "
                "coordinator_bind_address",
                "system error",
            ) from error
    return _broadcast(world, f"[{host}]:{port}" if is_ipv6 else f"{host}:{port}", 0)
