"""Starts processes in the environment that has JAX, which has no MPI and no PyTorch."""

import os
import socket
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

PYTHON = f"{os.environ['JAX_PREFIX']}/bin/python"

# JAX comes first, as in most programs.
IMPORTS = """
import os, sys, time
import jax, numpy as np
import fusecomm.jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def psum(processes=None, count=4, before=lambda x: x):
    '''Adds up index + 1 of the listed processes.'''
    devices = [jax.devices()[each] for each in processes or range(jax.process_count())]
    mesh = Mesh(np.array(devices), ("x",))
    own = jax.device_put(np.full(count, rank + 1, np.float32), jax.local_devices()[0])
    shape, sharding = (count * mesh.size,), NamedSharding(mesh, P("x"))
    body = lambda x: jax.lax.psum(before(x), "x")
    add = jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P())
    return jax.jit(add)(jax.make_array_from_single_device_arrays(shape, sharding, [own]))

def first(array):
    return float(np.asarray(array.addressable_data(0))[0])
"""
INITIALIZE = "fusecomm.jax.initialize()\nrank = jax.process_index()\n"


def program(body, start=INITIALIZE):
    return [PYTHON, "-c", IMPORTS + start + textwrap.dedent(body)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_each(command, variables_of_each):
    """With no launcher, which would end the processes that fail to end by themselves."""

    def run(variables):
        options = {"capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(command, env=os.environ | variables, **options)

    with ThreadPoolExecutor(len(variables_of_each)) as pool:
        return list(pool.map(run, variables_of_each))


def run_job(size, command, **variables):
    variables |= {"FUSECOMM_WORLD_SIZE": str(size), "FUSECOMM_LOCAL_SIZE": str(size)}
    variables["FUSECOMM_RENDEZVOUS"] = f"127.0.0.1:{free_port()}"
    return run_each(command, [variables | {"FUSECOMM_RANK": str(rank)} for rank in range(size)])


def assert_clean(processes):
    assert [(each.returncode, each.stderr) for each in processes] == [(0, "")] * len(processes)
