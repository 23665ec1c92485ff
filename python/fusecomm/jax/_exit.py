"""How a process leaves the job. This runs before JAX's own exit handlers."""

import atexit
import contextlib
import ctypes
import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
from jax._src.distributed import global_state

from fusecomm import _closing
from fusecomm.jax import _grace, _native

# Registered on import, so that the program's own exit handlers can still use collectives.
handlers = contextlib.ExitStack()
atexit.register(handlers.close)
os.register_at_fork(after_in_child=handlers.pop_all)


def register(coordinator: str, seconds: float) -> None:
    """At its exit, this process will wait `seconds` for the others; 0 is FUSECOMM_TIMEOUT."""
    holder = _grace.hold_connections(coordinator) if jax.process_index("cpu") == 0 else None
    handlers.callback(_leave, seconds, holder)


def _leave(seconds: float, holder: subprocess.Popen[bytes] | None) -> None:
    have_all_left = False
    try:
        if _closing.patience() == math.inf:
            _finish_computations()
        else:
            _native.abort(f"has ended with {type(sys.last_value).__name__}")
        have_all_left = _native.stop(seconds)
    except KeyboardInterrupt:
        _native.abort("has been interrupted")
    finally:
        if not have_all_left:
            _abandon_coordinator()
        elif holder is not None:
            with holder:
                holder.kill()


def _finish_computations() -> None:
    """Other processes may need the collectives of a computation whose result this one has dropped.

    A device runs computations in order, except for tiny ones. So we wait for one more.
    """
    set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.set_mesh  # It has moved in JAX 0.7.
    set_mesh(jax.sharding.Mesh(jax.local_devices(backend="cpu"), ("own",)))
    with jax.disable_jit(False):
        jax.jit(lambda: jnp.cumsum(jnp.arange(1 << 16)))().block_until_ready()


def _abandon_coordinator() -> None:
    """JAX's shutdown would wait minutes for a process that is gone, and then abort this one."""
    for name in ("preemption_sync_manager", "client", "service"):
        # Their destructors shut down too.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(getattr(global_state, name)))
        setattr(global_state, name, None)
