"""Deaths, stalls, refusals, Ctrl-C and the exit."""

import re
import signal
from pathlib import Path

import pytest
from jax_jobs import INITIALIZE, assert_clean, program, run_job


def assert_raised(process, pattern):
    assert process.returncode == 1, process.stderr
    assert re.search(rf"^[\w.]*Error: .*{pattern}", process.stderr, re.M), process.stderr


def test_a_dead_process_is_named_also_to_those_that_wait_for_another():
    """Only rank 1 is in a group with rank 2, which is the first member there."""
    body = """
    if rank > 0:
        psum([2, 1]).block_until_ready()
    if rank < 2:
        psum([0, 1]).block_until_ready()
    psum().block_until_ready()
    if rank == 2:
        os.kill(os.getpid(), 9)
    if rank == 1:
        psum([2, 1]).block_until_ready()
    psum([0, 1]).block_until_ready()
    """
    for survivor in run_job(3, program(body))[:2]:
        assert_raised(survivor, "rank 2 is gone")
        assert not re.search("rank [01] is gone", survivor.stderr)


@pytest.mark.parametrize(
    ("victim", "ending", "status", "message"),
    [
        (0, "os.kill(os.getpid(), 9)", -9, "rank 0 is gone"),  # With JAX's coordinator.
        (1, "1 / 0", 1, "rank 1 has ended with ZeroDivisionError"),
        (1, "sys.exit(0)", 0, "rank 1 has destroyed the communicator"),
    ],
)
def test_a_process_that_ends_is_named(victim, ending, status, message):
    body = f"""
    psum().block_until_ready()
    if rank == {victim}:
        {ending}
    psum().block_until_ready()
    """
    processes = run_job(2, program(body))
    assert processes[victim].returncode == status
    assert_raised(processes[1 - victim], message)


def test_a_group_that_only_some_processes_reach_gives_that_cause():
    body = """
    if rank == 0:
        psum().block_until_ready()
    time.sleep(5.5)
    """
    waiter, _ = run_job(2, program(body), FUSECOMM_TIMEOUT="4")
    cause = "only some processes have reached the first collective of"
    assert re.search(f"^{cause} a group: .*rank 1.* has waited", waiter.stderr, re.M)
    assert_raised(waiter, rf"{cause} the group \[0, 1\]: .*rank 1.*timed out")


def test_processes_that_disagree_are_told_how():
    for process in run_job(2, program("psum(count=4 + rank).block_until_ready()")):
        assert_raised(process, "disagree on the count.*rank 0 has 4; rank 1 has 5")


def test_several_devices_in_a_process_are_refused():
    for process in run_job(2, program(""), JAX_NUM_CPU_DEVICES="2"):
        assert_raised(process, "one CPU device in each process.*jax_num_cpu_devices")


@pytest.mark.parametrize(
    ("count", "status", "text"),
    [
        (1 << 18, -signal.SIGINT, "KeyboardInterrupt"),
        (4, 1, "rank 0 was interrupted"),  # XLA runs this one on the main thread.
    ],
)
def test_ctrl_c_ends_a_process_that_waits_in_a_collective(count, status, text):
    body = f"""
    import signal, threading
    signal.signal(signal.SIGINT, signal.default_int_handler)
    psum().block_until_ready()
    if rank == 0:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        psum(count={count}).block_until_ready()
    time.sleep(60)  # JAX ends this process soon after process 0.
    """
    waiter, _ = run_job(2, program(body))
    assert waiter.returncode in (status, -signal.SIGINT), waiter.stderr
    assert text in waiter.stderr


def test_the_exit_waits_for_computations_that_others_need_and_leaves_nothing(tmp_path):
    body = """
    children = open(f"/proc/self/task/{os.getpid()}/children").read()
    print(children)
    slowly = lambda x: jax.lax.fori_loop(0, 300, lambda _, y: abs(jax.numpy.sin(y)) * 0 + x, x)
    psum().block_until_ready()
    if rank == 1:
        psum(count=1 << 18, before=slowly)
    else:
        assert first(psum(count=1 << 18, before=slowly)) == 3
    (getattr(jax, "set_mesh", None) or jax.sharding.set_mesh)(Mesh(jax.devices()[:1], ("y",)))
    """
    processes = run_job(2, program(body), TMPDIR=str(tmp_path))
    assert_clean(processes)
    assert list(tmp_path.iterdir()) == []
    (child,) = processes[0].stdout.split()
    assert not Path("/proc", child).exists()


def test_exit_handlers_may_use_collectives_and_a_forked_child_leaves_the_job_alone():
    start = "import atexit\natexit.register(lambda: print(first(psum())))\n" + INITIALIZE
    body = """
    psum().block_until_ready()
    if (child := os.fork()) == 0:
        fusecomm.jax._exit.handlers.close()  # JAX's own handlers would hang in a child.
        os._exit(0)
    os.waitpid(child, 0)
    """
    for process in run_job(2, program(body, start)):
        assert (process.returncode, process.stdout) == (0, "3.0\n"), process.stderr
