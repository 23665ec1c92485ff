"""The C++ suites and an installed fusecomm over RDMA. Start it with ./dev python -m pytest."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import emulated_machine as machine

reason = machine.why_not()
pytestmark = pytest.mark.skipif(bool(reason), reason=str(reason))

ROOT = Path(__file__).resolve().parents[2]
SUITES = {
    "comm/backend:conformance_test": ["~past eight*", "~eight ranks*"],
    "comm/monitor:faults_test": ["a death is*,a rank killed*,an abort*"],
    "comm/groups:shrink_test": ["~[ucx]"],
    "comm/groups:recovery_test": ["a group*,a joiner of*"],
    "rdma:over_rdma_test": [],
}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([ROOT / "dev", "install", folder], check=True)
    targets = [f"//tests/{suite}" for suite in SUITES]
    subprocess.run([ROOT / "dev", "bazel", "build", *targets], check=True)
    return folder


@pytest.mark.parametrize("transport", ["rc", "ud"])
@pytest.mark.parametrize("suite", SUITES)
def test_a_suite_passes(installed, suite, transport):
    program = (ROOT / "bazel-bin/tests" / suite.replace(":", "/")).resolve()
    library = installed / "lib/fusecomm/fc_ucp.so.0"
    variables = f"TEST_RDMA=1 UCX_TLS={transport} FUSECOMM_UCX_LIBRARY={library}"
    passed, printed = machine.run(f"{variables} {program} -d yes {shlex.join(SUITES[suite])}", 1800)
    print(printed)
    assert passed


def test_an_installed_fusecomm_uses_the_device_with_nothing_set(installed):
    bench = "FUSECOMM_HOST=$RANK fusecomm bench all_reduce -b 8 -e 2M -f 64 -n 2 --json"
    script = f"""PATH={installed}/bin:$PATH
        fusecomm doctor --json
        UCX_TLS=tcp fusecomm doctor --json
        (ulimit -l 64; setpriv --bounding-set -ipc_lock fusecomm doctor --json)
        fusecomm run -n 2 -- sh -c '{bench}' 2>/dev/null"""
    passed, printed = machine.run(script, 300)
    assert passed, printed
    doctor, without_transport, without_memory, result = map(
        json.loads, re.findall(r'\{".*\}', printed)
    )
    assert (
        doctor["rdma"]["used"] and doctor["rdma"]["devices"] == ["rxe0"] and not doctor["warnings"]
    )
    assert "UCX_TLS" in without_transport["warnings"][0]
    assert "ulimit -l" in without_memory["warnings"][0]
    assert result["backend"] == "ucx" and [row["wrong"] for row in result["rows"]] == [0] * 4
