"""Launchers, arguments, and where JAX's coordinator listens."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from benchmarks.hosts import Hosts, why_not
from jax_jobs import PYTHON, assert_clean, free_port, program, run_each

PAGE = Path("docs/jax.md").read_text()

# Prints the TCP addresses on which process 0 listens.
SUM_AND_LISTENERS = """
import socket
assert first(psum()) == 3
assert not {"torch", "mpi4py"} & set(sys.modules)
for descriptor in map(int, os.listdir("/proc/self/fd")):
    try:
        found = socket.socket(fileno=os.dup(descriptor))
    except OSError:
        continue
    is_listening = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    if jax.process_index() == 0 and is_listening and found.family != socket.AF_UNIX:
        host, port = found.getsockname()[:2]
        print(host.removeprefix("::ffff:"), port)
"""


def test_the_example_of_the_page(tmp_path):
    (script,) = re.findall(r"^```python sum.py\n(.*?)^```", PAGE, re.S | re.M)
    (tmp_path / "sum.py").write_text(script)
    command = re.search(r"^fusecomm run .*", PAGE, re.M)[0].replace("python", PYTHON)
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert_clean([done])
    assert done.stdout == "[1. 1. 1. 1.]\n"


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_a_launcher_starts_a_job_with_no_open_port(launcher):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    mpirun = [f"{os.environ['OPENMPI_PREFIX']}/bin/mpirun", "-n", "2", "--allow-run-as-root"]
    command = {
        "torchrun": [*torchrun, "--standalone", "--local-addr=127.0.0.1"],
        "mpirun": [*mpirun, "--oversubscribe"],
    }[launcher]
    (done,) = run_each(command + program(SUM_AND_LISTENERS), [{}])
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_variables_of_srun_start_a_job():
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_STEP_ID": "0"}
    step["SLURM_JOB_ID"] = str(os.getpid())
    tasks = [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    assert_clean(run_each(program(SUM_AND_LISTENERS), tasks))


def test_the_arguments_of_jax_need_no_launcher():
    port = free_port()
    start = f"""
rank = int(os.environ["INDEX"])
fusecomm.jax.initialize("127.0.0.1:{port}", 2, rank, initialization_timeout=60)
"""
    body = SUM_AND_LISTENERS + "jax.distributed.shutdown()"
    processes = run_each(program(body, start), [{"INDEX": "0"}, {"INDEX": "1"}])
    assert_clean(processes)
    assert processes[0].stdout == f"127.0.0.1 {port}\n"


def test_one_process_may_have_several_devices_and_misuse_is_refused():
    body = f"""
    def refusal(*arguments, **options):
        try:
            fusecomm.jax.initialize(*arguments, **options)
        except Exception as error:
            return str(error)

    assert "num_processes is 2, but the launcher's variables make it 1" in refusal(num_processes=2)
    assert "rank 1" in refusal("127.0.0.1:{free_port()}", 2, 0, initialization_timeout=1)
    fusecomm.jax.initialize()
    assert "already initialized" in refusal()
    jax.config.update("jax_num_cpu_devices", 3)
    assert jax.pmap(lambda x: jax.lax.psum(x, "x"), "x")(np.ones(3)).tolist() == [3, 3, 3]
    """
    (done,) = run_each(program(body, start=""), [{}])
    assert done.returncode == 0, done.stderr


def test_a_jaxlib_that_is_not_as_expected_is_refused():
    body = """
    import _ctypes
    from fusecomm.jax._native import _library
    for other in (_ctypes.__file__, _library._name):
        print(_library.fusecomm_jax_attach(os.fsencode(other)).decode())
    """
    (done,) = run_each(program(body, start=""), [{}])
    assert re.search("has no symbol like xla::.*\n.* stripped of its symbol table", done.stdout)


def test_across_hosts_the_coordinator_listens_on_one_address():
    if reason := why_not():
        pytest.skip(reason)
    with Hosts(2) as hosts:
        processes = hosts.launch([1, 1], program(SUM_AND_LISTENERS))
        outputs = [process.communicate(timeout=90) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    # The other is fusecomm's own, which admits only the job's ranks.
    listening = sorted(line.split()[0] for line in outputs[0][0].decode().splitlines())
    assert listening[0] == Hosts.address(0) and len(listening) == 2
