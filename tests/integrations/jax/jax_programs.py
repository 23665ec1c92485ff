"""jax_programs.py LIBRARY COORDINATOR FOLDER COUNT: runs seeded programs, and saves this process's
part of each result. LIBRARY is gloo or fusecomm."""

import functools
import os
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
COMPLEX = ["complex64", "complex128"]
ORDERED = ["bool", *INTEGERS, *FLOATS]
NUMBERS = [*INTEGERS, *FLOATS, *COMPLEX]
ALL = ["bool", *NUMBERS]


def values(random, shape, dtype):
    """Floats are small whole numbers, whose sums and products are the same in any order."""
    dtype = jnp.dtype(dtype)
    if dtype.name in INTEGERS:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)
    whole = random.integers(-2, 3, shape)
    if dtype.name in COMPLEX:
        return (whole + 1j * random.integers(-2, 3, shape)).astype(dtype)
    return (whole > 0 if dtype.name == "bool" else whole).astype(dtype)


def placed(array, mesh, spec):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, spec), array.__getitem__)


def random_mesh(random):
    """Of three axes, often with the devices out of order."""
    sizes, left = [], jax.device_count()
    for _ in range(2):
        sizes.append(random.choice([each for each in range(1, left + 1) if left % each == 0]))
        left //= sizes[-1]
    devices = np.array(jax.devices())
    if random.random() < 0.5:
        devices = random.permutation(devices)
    return Mesh(devices.reshape(*sizes, left), ("a", "b", "c"))


def collective(random, name, dtypes):
    mesh = random_mesh(random)
    size = 1
    while size == 1:
        axes = tuple(map(str, random.permutation(mesh.axis_names)[: random.integers(1, 4)]))
        size = int(np.prod([mesh.shape[axis] for axis in axes]))
    in_order = tuple(sorted(axes))
    pairs = zip(random.permutation(size).tolist(), random.permutation(size).tolist(), strict=True)
    pairs = list(pairs)[: random.integers(1, size + 1)]
    along, onto = random.integers(0, 2, 2).tolist()
    function = {
        "psum": lambda x: lax.psum(x, axes),
        "pmax": lambda x: lax.pmax(x, axes),
        "pmin": lambda x: lax.pmin(x, axes),
        "all_gather": lambda x: lax.all_gather(x, axes, axis=along, tiled=True),
        "psum_scatter": lambda x: lax.psum_scatter(x, axes, scatter_dimension=along, tiled=True),
        "all_to_all": lambda x: lax.all_to_all(x, axes, along, onto, tiled=True),
        "ppermute": lambda x: lax.ppermute(x, in_order, pairs),
    }[name]
    spec = P(mesh.axis_names)
    shape = (mesh.size * size * random.integers(1, 4), size * random.choice([1, 3, 250, 5001]))
    inputs = [placed(values(random, shape, dtype), mesh, spec) for dtype in dtypes]
    on_each = functools.partial(jax.tree.map, function)
    mapped = jax.shard_map(on_each, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped)(inputs)


def partitioned(random, function, dtypes):
    """XLA chooses the collectives."""
    mesh = random_mesh(random)
    spec, result_spec = (P(*map(str, random.permutation(mesh.axis_names)[:2])) for _ in range(2))
    inputs = [placed(values(random, (mesh.size,) * 2, dtype), mesh, spec) for dtype in dtypes]
    whole = lambda x: jnp.broadcast_to(function(x), x.shape)  # noqa: E731
    on_each = functools.partial(jax.tree.map, whole)
    return jax.jit(on_each, out_shardings=NamedSharding(mesh, result_spec))(inputs)


KINDS = [
    (collective, "psum", ALL),
    (collective, "pmax", ORDERED),
    (collective, "pmin", ORDERED),
    (collective, "psum_scatter", NUMBERS),
    (collective, "all_gather", ALL),
    (collective, "all_to_all", ALL),
    (collective, "ppermute", ALL),
    (partitioned, lambda x: lax.reduce(x, x.dtype.type(1), lax.mul, [0]), NUMBERS),
    (partitioned, lambda x: x.any(0) ^ x.all(1), ["bool"]),
    (partitioned, lambda x: jnp.roll(x.T, 1, 0), ALL),
    (partitioned, lambda x: jnp.sort(x @ x, 0), ["int32", "float32"]),
]


def in_groups_of_an_axis():
    """The second program has new groups on only some processes, and then all form one."""
    mesh = Mesh(np.array(jax.devices())[::-1], ("x",))
    data = placed(np.arange(mesh.size, dtype=np.float32) + 1, mesh, P("x"))
    rest = list(range(2, mesh.size))
    for groups in ([[0, 1], rest], [[0, 1], rest[::-1]], None):
        add = functools.partial(lax.psum, axis_name="x", axis_index_groups=groups)
        specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
        yield jax.jit(jax.shard_map(add, mesh=mesh, **specs))(data)


def long_then_short():
    """A short computation must not overtake a long one that nobody has waited for."""
    mesh = Mesh(np.array(jax.devices()), ("x",))
    data = placed(np.arange(mesh.size, dtype=np.float32), mesh, P("x"))

    def late(x):
        turns = x[0].astype(int) * 100_000
        return lax.psum(lax.fori_loop(0, turns, lambda _, y: (y * 3 + 1) % 7, x), "x")

    long, short = (
        jax.jit(jax.shard_map(body, mesh=mesh, in_specs=P("x"), out_specs=P(), check_vma=False))
        for body in (late, lambda x: lax.psum(x, "x"))
    )
    return [run(data) for _ in range(5) for run in (long, short)]


def training(random):
    """Sharded weights and a sharded batch, on two axes."""
    mesh = Mesh(np.array(jax.devices()).reshape(2 - jax.device_count() % 2, -1), ("data", "model"))
    specs = [P("data", "model"), P("model", "data"), P()]
    weights = [placed(random.normal(size=(24, 24)) / 5, mesh, spec) for spec in specs]
    batch = placed(random.normal(size=(12, 24)), mesh, P("data"))

    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return ((x - 0.5) ** 2).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(weights, x):
        return jax.tree.map(lambda w, g: w - 0.5 * g, weights, jax.grad(loss)(weights, x))

    for _ in range(10):
        weights = step(weights, batch)
    return weights


def between_hosts():
    own = {"rank": np.int32(jax.process_index()), "half": np.full(3, jax.process_index(), "f2")}
    multihost_utils.sync_global_devices("before")
    multihost_utils.assert_equal(np.arange(3))
    return multihost_utils.process_allgather(own), multihost_utils.broadcast_one_to_all(own)


def main(library, coordinator, folder, count):
    jax.config.update("jax_enable_x64", True)
    if library == "fusecomm":
        import fusecomm.jax

        fusecomm.jax.initialize()
    else:
        gloo = jaxlib._jax.make_gloo_tcp_collectives
        jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
        place = [int(os.environ[f"FUSECOMM_{name}"]) for name in ("WORLD_SIZE", "RANK")]
        options = {
            "cluster_detection_method": "deactivate",
            "coordinator_bind_address": coordinator,
        }
        jax.distributed.initialize(coordinator, *place, **options)

    results = {"groups": list(in_groups_of_an_axis()), "order": long_then_short()}
    for seed in range(int(count)):
        random = np.random.default_rng(seed)
        kind, what, dtypes = KINDS[seed % len(KINDS)]
        # Compiling takes the time, so a short run has all dtypes only in its first program.
        if seed > 0 and int(count) <= len(KINDS):
            dtypes = list(map(str, random.permutation(dtypes)[:4]))
        results[f"seed {seed}"] = kind(random, what, dtypes)
    results["training"] = training(np.random.default_rng(0))
    results["multihost_utils"] = between_hosts()

    def saved(array):
        own = np.asarray(array.addressable_data(0) if isinstance(array, jax.Array) else array)
        wide = own.astype(np.float64) if own.dtype.name in FLOATS else own
        return own.dtype.name, own.shape, wide.tobytes(), wide.dtype.str

    parts = {name: list(map(saved, jax.tree.leaves(tree))) for name, tree in results.items()}
    Path(folder, f"{library}-{jax.process_index()}").write_bytes(pickle.dumps(parts))


if __name__ == "__main__":
    main(*sys.argv[1:])
