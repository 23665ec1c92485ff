"""The ways of getting fusecomm that build it again. They call Bazel, so they run outside it."""

import ctypes.util
import json
import os
import subprocess
import sys

import pytest
from benchmarks.hosts import Hosts, why_not

from environments import ROOT, environment

MAIN_JOB = "sync --model gpt2-124m --ranks 2 --steps 1 --json"
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "FUSECOMM_UCX_LIBRARY")
}


def shell(command, folder):
    done = subprocess.run(
        command, shell=True, cwd=folder, env=CLEAN, stdout=subprocess.PIPE, text=True
    )
    assert done.returncode == 0, done.stdout[-20_000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_installs_the_command_and_the_package(source, tmp_path):
    shell(f"{sys.executable} -m venv clean", tmp_path)
    if source == "wheel":
        shell(f"clean/bin/pip wheel {ROOT} && clean/bin/pip install fusecomm-*.whl", tmp_path)
    else:
        shell(f"clean/bin/pip install git+file://{ROOT}", tmp_path)
    assert json.loads(shell(f"clean/bin/fusecomm {MAIN_JOB}", tmp_path))["verified"]
    assert "pip install torch" in shell(
        "! clean/bin/python -c 'import fusecomm.torch' 2>&1", tmp_path
    )
    (site,) = tmp_path.glob("clean/lib/python3.1[0-9]*/site-packages")
    script = "import fusecomm.torch, torch.distributed as d; "
    script += "d.init_process_group('fusecomm', store=d.HashStore(), rank=0, world_size=1)"
    shell(f'PYTHONPATH={site} {sys.executable} -c "{script}"', tmp_path)

    if reason := why_not():
        pytest.skip(reason)
    script = "import fusecomm, numpy; x = numpy.ones(99999); "
    script += "fusecomm.Communicator().all_reduce(x); "
    script += "print(x.min(), 'fc_ucp' in open('/proc/self/maps').read())"
    unset = ["PYTHONPATH", "FUSECOMM_UCX_LIBRARY", "UCX_NET_DEVICES", "UCX_TLS"]
    command = ["env", *(f"-u{name}" for name in unset), f"HOME={tmp_path}"]
    for backend, is_bundled in [("auto", False), ("ucx", not ctypes.util.find_library("ucp"))]:
        python = [f"FUSECOMM_BACKEND={backend}", tmp_path / "clean/bin/python"]
        with Hosts(2) as hosts:
            for rank in hosts.launch([1, 1], [*command, *python, "-c", script]):
                printed, errors = rank.communicate(timeout=60)
                assert printed.decode() == f"2.0 {is_bundled}\n", errors


@pytest.mark.parametrize("release", ["oldest_torch", "newest_torch"])
def test_the_pytorch_tests_pass_on_each_end_of_the_supported_releases(release, tmp_path):
    python, site = f"{environment(release)}/bin/python", tmp_path / "site"
    shell(f"{python} -m pip install --no-deps --target {site} {ROOT}", tmp_path)
    tests = "tests/python --ignore tests/python/device --ignore tests/python/train_gpt_test.py"
    tests += " --ignore tests/python/resume_in_frameworks_test.py"
    tests += " --ignore tests/python/restart_in_frameworks_test.py"
    variables = f"PYTHONPATH=.:{site}:tests/support PATH={site}/fusecomm/native/bin:$PATH"
    variables += " UCX_NET_DEVICES=lo GLOO_SOCKET_IFNAME=lo"
    variables += " PYTHONUNBUFFERED="  # Unbuffered, the lines of ranks run into each other.
    assert " passed" in shell(f"{variables} {python} -m pytest -p no:cacheprovider {tests}", ROOT)
    assert " passed" in shell(f"{variables} {python} tests/pytorch_suite/run.py", ROOT)


@pytest.mark.parametrize("release", ["oldest_jax", "jax"])
def test_the_jax_tests_pass_on_each_end_of_the_supported_releases(release, tmp_path):
    prefix, site = environment(release), tmp_path / "site"
    shell(f"{prefix}/bin/python -m pip install --no-deps --target {site} {ROOT}", tmp_path)
    variables = f"PYTHONPATH=.:{site}:tests/support PATH={site}/fusecomm/native/bin:$PATH"
    variables += f" JAX_PREFIX={prefix} OPENMPI_PREFIX={environment('openmpi')} PROGRAMS=22"
    tests = f"{sys.executable} -m pytest -p no:cacheprovider tests/integrations/jax"
    assert " passed" in shell(f"{variables} {tests}", ROOT)


def test_the_tests_across_hosts_pass_on_the_oldest_ucx():
    library = f"{environment('oldest_ucx')}/lib/libucp.so.0"
    tests = "//tests/comm/monitor //tests/comm/queue //tests/comm/groups //tests/comm/hosts"
    tests += " //tests/comm/backend:conformance_test //tests/comm:resources_test"
    assert "tests pass" in shell(f"FUSECOMM_UCX_LIBRARY={library} ./dev test {tests}", ROOT)
