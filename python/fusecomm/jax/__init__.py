"""Runs the collectives of JAX's CPU backend on fusecomm."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

try:
    import jax
except ModuleNotFoundError as missing:
    raise ImportError("fusecomm.jax needs JAX: pip install jax") from missing

from fusecomm import _C, _log
from fusecomm.errors import Error
from fusecomm.jax import _coordinator, _exit, _native

__all__ = ["initialize"]


def initialize(
    coordinator_address: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: int | Sequence[int] | None = None,
    cluster_detection_method: str | None = None,
    initialization_timeout: int | None = None,
    **options: Any,
) -> None:
    """Takes the place of jax.distributed.initialize(). Every process of the job calls it.

    It also starts JAX's backends, so set JAX's platforms and devices before it.

    Args:
        coordinator_address: host:port on process 0's host. By default it is chosen for you.
        num_processes: The number of processes. By default it comes from the launcher's variables,
            and without any there is one process.
        process_id: This process's number, by default from the launcher's variables too.
        local_device_ids: The GPUs that this process may use, as in JAX.
        cluster_detection_method: Ignored, since fusecomm reads the launcher's variables itself.
        initialization_timeout: Seconds to wait for the others. By default, FUSECOMM_TIMEOUT.
        **options: The other arguments of jax.distributed.initialize().

    Raises:
        RuntimeError: JAX's distributed system is already initialized.
        fusecomm.Error: The processes could not meet, one of several has more than one CPU device,
            or this jaxlib is not supported.
    """
    if jax.distributed.is_initialized():
        raise RuntimeError(
            "JAX's distributed system is already initialized; call fusecomm.jax.initialize() "
            "once, and in place of jax.distributed.initialize()"
        )
    address = coordinator_address or os.environ.get("JAX_COORDINATOR_ADDRESS")
    if initialization_timeout is not None:
        # A communicator has one timeout for start-up and for calls, so this wait gets its own.
        _meet(address, num_processes, process_id, initialization_timeout).close(0)
        options["initialization_timeout"] = initialization_timeout
    world = _meet(address, num_processes, process_id)

    with contextlib.ExitStack() as on_failure:
        on_failure.callback(world.close, 0)
        # The devices of a single process need nothing from us.
        if world.size > 1:
            _native.attach()
        jax.config.update("jax_cpu_collectives_implementation", "mpi" if world.size > 1 else None)
        options |= _coordinator.addresses(world, address, options)
        jax.distributed.initialize(
            num_processes=world.size,
            process_id=world.rank,
            local_device_ids=local_device_ids,
            cluster_detection_method="deactivate",
            **options,
        )
        if world.size > 1:
            _native.start(world, _device_of_each_process(world.size))
            _exit.register(
                options["coordinator_address"], options.get("shutdown_timeout_seconds", 0)
            )


def _meet(address: str | None, size: int | None, rank: int | None, timeout: float = 0) -> _C.Comm:
    """Makes the world. It may borrow the coordinator's address, which is not in use yet."""
    rendezvous = os.environ.get("FUSECOMM_RENDEZVOUS") or address or ""
    place = (rank, size) if size is not None and rank is not None else (0, 0)
    world = _C.Comm.create(timeout, _log.descriptor(), None, *place, rendezvous=rendezvous)
    for name, given, found in ("num_processes", size, world.size), ("process_id", rank, world.rank):
        if given not in (None, found):
            raise ValueError(
                f"{name} is {given}, but the launcher's variables make it {found}; "
                "give both num_processes and process_id, or neither"
            )
    return world


def _device_of_each_process(processes: int) -> list[int]:
    devices = sorted(jax.devices("cpu"), key=lambda device: device.process_index)
    if len(devices) != processes:
        raise Error(
            f"fusecomm.jax needs one CPU device in each process, but {processes} processes have "
            f"{len(devices)} devices; start a process for each device instead of setting "
            "jax_num_cpu_devices or --xla_force_host_platform_device_count",
            "unsupported",
        )
    return [device.id for device in devices]
