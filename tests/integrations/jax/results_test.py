"""Results against those of JAX's Gloo. PROGRAMS=N runs more random programs."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from jax_jobs import PYTHON, assert_clean, free_port, program, run_job

PROGRAMS = int(os.environ.get("PROGRAMS", 0))


def results_of(library, size, count, folder):
    script = Path(__file__).with_name("jax_programs.py")
    command = [PYTHON, script, library, f"127.0.0.1:{free_port()}", folder, str(count)]
    for process in run_job(size, command):
        assert process.returncode == 0, process.stderr
    return [pickle.loads((folder / f"{library}-{rank}").read_bytes()) for rank in range(size)]


@pytest.mark.parametrize(("size", "count"), [(4, 11), *[(3, 0), (6, 0)] * bool(PROGRAMS)])
def test_programs_give_the_results_of_gloo(size, count, tmp_path):
    count = PROGRAMS or count
    theirs, ours = (results_of(each, size, count, tmp_path) for each in ("gloo", "fusecomm"))
    for rank in range(size):
        assert len(theirs[rank]) == count + 4
        for name, arrays in theirs[rank].items():
            for expected, got in zip(arrays, ours[rank][name], strict=True):
                where = f"{name}, {expected[0]}, rank {rank}"
                assert got[:2] == expected[:2], where
                got, expected = np.frombuffer(*got[2:]), np.frombuffer(*expected[2:])
                if name == "training":
                    np.testing.assert_allclose(got, expected, 1e-12, 1e-14, err_msg=where)
                else:
                    np.testing.assert_array_equal(got, expected, where)


def test_a_mesh_may_have_only_some_processes():
    """To MPI, the first group of ranks 0 and 1 and that of ranks 2 and 3 look like one."""
    body = """
    if rank < 2:
        assert first(psum([0, 1])) == 3
    assert first(psum([0, 1, 2, 3])) == 10
    if rank > 0:
        time.sleep(1)  # Until rank 0 is at its exit.
        assert first(psum([3, 1, 2])) == 9
    """
    assert_clean(run_job(4, program(body)))


@pytest.mark.skipif(not PROGRAMS, reason="it needs 9 GiB of memory; set PROGRAMS")
def test_a_count_may_exceed_32_bits():
    body = """
    import mmap
    mesh, count = Mesh(np.array(jax.devices()), ("x",)), (1 << 32) + 8
    own = np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), np.uint8)  # JAX will not copy it.
    own[-1] = rank + 1
    parts = [jax.device_put(own, jax.local_devices()[0])]
    data = jax.make_array_from_single_device_arrays([2 * count], NamedSharding(mesh, P("x")), parts)
    swap = lambda x: jax.lax.ppermute(x, "x", [(0, 1), (1, 0)])
    for function, last in (swap, 2 - rank), (lambda x: jax.lax.psum(x, "x"), 3):
        run = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
        assert np.asarray(run(data).addressable_data(0))[-1] == last
    """
    assert_clean(run_job(2, program(body)))
