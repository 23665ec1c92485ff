"""Ranks and their shared memory on an emulated machine with two NUMA nodes. Linux is the oracle."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import emulated_machine as machine

reason = machine.why_not()
pytestmark = pytest.mark.skipif(bool(reason), reason=str(reason))

HERE = Path(__file__).resolve().parent
# The nodes' cores interleave, as on many two-socket servers.
CORES_OF_NODE = [{0, 2}, {1, 3}]


def two_nodes():
    hardware = ["-smp", "4,sockets=4", "-m", "2G"]
    for node, cores in enumerate(CORES_OF_NODE):
        listed = ",".join(f"cpus={core}" for core in sorted(cores))
        hardware += ["-object", f"memory-backend-ram,id=memory{node},size=1G"]
        hardware += ["-numa", f"node,nodeid={node},memdev=memory{node},{listed}"]
    return hardware


def test_each_rank_and_its_shared_memory_are_on_one_node(tmp_path):
    subprocess.run([HERE.parents[1] / "dev", "install", tmp_path], check=True)
    program, lib = tmp_path / "report_nodes", tmp_path / "lib"
    flags = [f"-I{tmp_path}/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lfusecomm"]
    subprocess.run(["cc", HERE / "report_nodes.c", "-o", program, *flags], check=True)
    script = f"for n in 2 4; do {tmp_path}/bin/fusecomm run -n $n -- {program} | sort; done"
    passed, printed = machine.run(script, 300, two_nodes())
    assert passed, printed

    reports = [json.loads(line) for line in re.findall(r'\{".*\}', printed)]
    assert [report["rank"] for report in reports] == [0, 1, 0, 1, 2, 3], printed
    for report, node in zip(reports, [0, 1, 0, 0, 1, 1], strict=True):
        assert set(report["cores"]) <= CORES_OF_NODE[node], report
        assert [report[memory] for memory in ("stages", "bucket", "local")] == [1 << node] * 3
