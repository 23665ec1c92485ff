"""Times JAX's collectives on fusecomm and on JAX's own Gloo. Run it with a Python that has JAX:

time_jax.py [--processes N] [--rounds N] [--bytes N...] [--cases NAME...]
"""

import argparse
import functools
import importlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

COLLECTIVES = ["psum", "all_gather", "psum_scatter", "all_to_all", "ppermute"]
STEPS = ["data_parallel_step", "sharded_step"]
SECONDS_A_CASE = 0.2
# With each process bound to its share of the cores, and without. Gloo's better time counts.
JOBS = [(library, flags) for library in ("gloo", "fusecomm") for flags in ([], ["--no-bind"])]
jax: Any = importlib.import_module("jax")
Spec = jax.sharding.PartitionSpec


def placed(mesh: Any, spec: Any, array: Any) -> Any:
    sharding = jax.sharding.NamedSharding(mesh, spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def collective(name: str, size: int, mesh: Any) -> Callable[[], Any]:
    """Each process gives `size` bytes of float32."""
    ring = [(rank, (rank + 1) % mesh.size) for rank in range(mesh.size)]
    body = {
        "psum": lambda x: jax.lax.psum(x, "x"),
        "all_gather": lambda x: jax.lax.all_gather(x, "x", tiled=True),
        "psum_scatter": lambda x: jax.lax.psum_scatter(x, "x", tiled=True),
        "all_to_all": lambda x: jax.lax.all_to_all(x, "x", 0, 0, tiled=True),
        "ppermute": lambda x: jax.lax.ppermute(x, "x", ring),
    }[name]
    run = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=Spec("x"), out_specs=Spec("x")))
    data = placed(mesh, Spec("x"), np.ones(size // 4 // mesh.size * mesh.size**2, np.float32))
    return lambda: run(data)


def training_step(name: str, mesh: Any) -> Callable[[], Any]:
    """Four layers of 1024 x 1024 with 32 examples in each process."""
    spec = Spec("x") if name == "sharded_step" else Spec()
    width = 1024 // mesh.size * mesh.size
    weights = [placed(mesh, spec, np.eye(width, dtype=np.float32)) for _ in range(4)]
    batch = placed(mesh, Spec("x"), np.ones((32 * mesh.size, width), np.float32))

    def loss(weights: Any, x: Any) -> Any:
        for weight in weights:
            x = jax.numpy.tanh(x @ weight)
        return (x**2).mean()

    def step(weights: Any, x: Any) -> Any:
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, jax.grad(loss)(weights, x))

    run = jax.jit(step, out_shardings=weights[0].sharding)
    return lambda: run(weights, batch)


def median_seconds(call: Callable[[], Any], calls: int) -> float:
    """Of calls that each wait for their result, on the slowest process."""
    seconds = np.zeros(calls, np.float32)
    for index in range(calls):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds[index] = time.perf_counter() - start
    utilities = importlib.import_module("jax.experimental.multihost_utils")
    return float(utilities.process_allgather(np.median(seconds)).max())


def time_cases(library: str, coordinator: str, cases: list[tuple[str, int]]) -> None:
    if library == "fusecomm":
        importlib.import_module("fusecomm.jax").initialize()
    else:
        # Gloo would listen on the host's public address.
        jaxlib: Any = importlib.import_module("jaxlib._jax")
        jaxlib.make_gloo_tcp_collectives = functools.partial(
            jaxlib.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        jax.distributed.initialize(
            coordinator,
            int(os.environ["WORLD_SIZE"]),
            int(os.environ["RANK"]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator,
        )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    seconds = []
    for name, size in cases:
        call = training_step(name, mesh) if name in STEPS else collective(name, size, mesh)
        calls = min(max(int(SECONDS_A_CASE / median_seconds(call, 3)), 5), 5000)
        seconds.append(median_seconds(call, calls))
    if jax.process_index() == 0:
        os.write(1, f"\ntimed {json.dumps(seconds)}\n".encode())


def run_job(processes: int, library: str, flags: list[str], cases: list[tuple[str, int]]) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = ["fusecomm", "run", "-n", str(processes), *flags, "--", sys.executable, __file__]
    command += ["--job", json.dumps([library, coordinator, cases])]
    output = subprocess.check_output(command, text=True)
    return json.loads(output.split("timed ")[1].splitlines()[0])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bytes", type=int, nargs="+", default=[4 << 10, 1 << 20, 32 << 20])
    parser.add_argument("--cases", nargs="+", choices=COLLECTIVES + STEPS)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return time_cases(*json.loads(options.job))

    cases = [
        (name, size)
        for name in options.cases or COLLECTIVES + STEPS
        for size in ([4 << 20] if name in STEPS else options.bytes)
    ]
    # Small calls shrink Gloo's socket buffers, which would slow later large ones.
    cases.sort(key=lambda case: -case[1])
    rounds = [
        [run_job(options.processes, *job, cases) for job in JOBS] for _ in range(options.rounds)
    ]
    print("| Case | Bytes | Gloo, us | fusecomm, us | Ratio | Unbound, us | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for (name, size), times in zip(cases, np.median(rounds, axis=0).T * 1e6, strict=True):
        gloo = min(times[:2])
        cells = [f"{ours:.0f} | {gloo / ours:.1f}x" for ours in times[2:]]
        print(f"| {name} | {size} | {gloo:.0f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
