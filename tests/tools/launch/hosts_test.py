"""Jobs on several hosts, which are network namespaces."""

import json
import os
import shutil
import sys
import time

import pytest
from benchmarks.hosts import Hosts, why_not

reason = why_not()
pytestmark = pytest.mark.skipif(bool(reason), reason=str(reason))


@pytest.fixture
def hosts():
    with Hosts(2) as started:
        yield started


def report_of(processes):
    printed = [process.communicate(timeout=200) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), printed
    return json.loads(printed[0][0])


@pytest.mark.parametrize("ranks", [[2, 2], [3, 1]])
def test_sync_and_bench_verify(hosts, ranks):
    sync = report_of(
        hosts.launch(ranks, ["fusecomm", "sync", "--model", "resnet50", "--steps", "1", "--json"])
    )
    assert (sync["verified"], sync["backend"], sync["hosts"]) == (True, "shm+tcp", 2)
    bench = report_of(
        hosts.launch(
            ranks,
            [
                "fusecomm",
                "bench",
                "all_reduce",
                "-b",
                "8",
                "-e",
                "8M",
                "-f",
                "32",
                "-n",
                "2",
                "--json",
            ],
        )
    )
    assert [row["wrong"] for row in bench["rows"]] == [0] * 5


def test_torchrun_spans_hosts(hosts):
    torchrun = f"{os.environ['TORCH_PREFIX']}/bin/torchrun --nnodes 2 --nproc-per-node 2"
    torchrun += f" --master-addr {hosts.address(0)} --no-python"
    bench = "fusecomm bench all_gather -b 1M -e 1M --json"
    result = report_of(
        [hosts.start(host, f"{torchrun} --node-rank {host} {bench}".split()) for host in range(2)]
    )
    assert (result["ranks"], result["hosts"], result["rows"][0]["wrong"]) == (4, 2, 0)


def test_a_partition_names_the_other_side(hosts):
    ranks = hosts.launch(
        [2, 1],
        [
            "fusecomm",
            "bench",
            "all_reduce",
            "-b",
            "8",
            "-e",
            "8",
            "-n",
            "100",
            "-N",
            "10000000",
            "--timeout",
            "3",
        ],
    )
    while ranks[0].stdout.readline().startswith(b"#"):
        pass
    hosts.ip(-1, "link set port1 nomaster")
    start = time.monotonic()
    errors = [rank.communicate(timeout=60)[1].decode() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 1, 1] and time.monotonic() - start > 2
    assert all("rank 2 has not" in error for error in errors[:2]) and "rank 0" in errors[2], errors


def test_a_tiny_dev_shm_does_not_matter(hosts):
    script = "mount -t tmpfs -o size=1M none /dev/shm"
    script += " && fusecomm sync --model resnet50 --ranks 2 --steps 1 --json"
    assert report_of([hosts.start(0, ["unshare", "--mount", "sh", "-c", script])])["verified"]


def test_mpirun_spans_hosts(hosts, tmp_path):
    # In place of ssh: it drops the host's address, and runs the rest on the second host.
    agent = tmp_path / "agent"
    enter = f"ip netns exec {hosts.namespace(1)} unshare --uts"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "hostname second; $*"\n')
    agent.chmod(0o755)
    prefix = os.environ["OPENMPI_PREFIX"]
    command = f"{prefix}/bin/mpirun --allow-run-as-root --prefix {prefix} --bind-to none"
    command += f" --prtemca plm_ssh_agent {agent} --host {hosts.address(0)}:2,{hosts.address(1)}:2"
    command += f" -x FUSECOMM_RENDEZVOUS={hosts.address(0)}:29400"
    command += f" {shutil.which('fusecomm')} bench all_reduce -b 1M -e 1M --json --timeout 60"
    result = report_of([hosts.start(0, command.split())])
    assert (result["ranks"], result["hosts"], result["rows"][0]["wrong"]) == (4, 2, 0)


@pytest.mark.parametrize(
    ("quota", "memory"),
    [
        ({"cpu.max": "50000 100000"}, {"memory.max": 100 << 20, "memory.current": 0}),
        (
            {"cpu/cpu.cfs_quota_us": 50000, "cpu/cpu.cfs_period_us": 100000},
            {"memory/memory.limit_in_bytes": 100 << 20, "memory/memory.usage_in_bytes": 0},
        ),
    ],
    ids=["v2", "v1"],
)
def test_a_pretended_cgroup_s_quota_works_and_its_memory_limit_is_an_error(hosts, quota, memory):
    def sync_under(files):
        script = "set -e; mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu memory; "
        script += "".join(f"echo {value} >{name}; " for name, value in files.items())
        script += "fusecomm sync --model resnet50 --ranks 2 --steps 1 --json"
        return hosts.start(0, ["unshare", "--mount", "sh", "-c", script])

    assert report_of([sync_under(quota)])["verified"]
    refused = sync_under(memory)
    assert b"100 MiB are available" in refused.communicate(timeout=60)[1]


SHRINK = """
import ctypes, sys
from c_abi import library
comm, shrunk = ctypes.c_void_p(), ctypes.c_void_p()
assert library.fusecomm_comm_create(None, ctypes.byref(comm)) == 0
assert library.fusecomm_barrier(comm, None, None) == 0
print(flush=True)
input()
assert library.fusecomm_barrier(comm, None, None) != 0
assert b"rank" in library.fusecomm_last_error().split(b":", 1)[1].replace(b"all ranks", b"")
library.fusecomm_comm_shrink(comm, ctypes.c_double(2), None, ctypes.byref(shrunk))
print(library.fusecomm_comm_size(shrunk), flush=True)
input()
"""


@pytest.mark.parametrize(
    ("layout", "fault", "sizes"),
    [
        ([1, 1], "link", [1, -1]),
        ([1, 3], "link", [-1, 3, 3, 3]),
        ([2, 1], "death of 0 and 1", [-1]),
        ([3, 1], "death of 0 and 1", [2, 2]),
    ],
)
def test_only_the_dead_and_a_minority_are_left_out(hosts, layout, fault, sizes, monkeypatch):
    monkeypatch.setenv("FUSECOMM_TIMEOUT", "4")
    ranks = hosts.launch(layout, [sys.executable, "-c", SHRINK])
    assert [rank.stdout.readline() for rank in ranks] == [b"\n"] * len(ranks)
    if fault == "link":
        hosts.ip(1, "link set eth0 down")
    while len(ranks) > len(sizes):
        ranks.pop(0).kill()
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()
    assert [int(rank.stdout.readline()) for rank in ranks] == sizes
