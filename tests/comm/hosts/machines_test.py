"""Start-up and fault handling on networks and in containers as clusters have them."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from benchmarks.hosts import Hosts

from network import STEPS, needs_namespaces, next_report, python, sizes_of, until

pytestmark = needs_namespaces

SECRET = {"FUSECOMM_SECRET": "a typed one"}

PROXY = """
import asyncio, sys
async def copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
async def serve(reader, writer):
    try:
        far_reader, far_writer = await asyncio.open_connection(sys.argv[1], 29400)
    except OSError:
        print(flush=True)
        return writer.close()
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
async def main():
    await (await asyncio.start_server(serve, sys.argv[2], 29400)).serve_forever()
asyncio.run(main())
"""


def place(rank, rendezvous, size=2):
    return {
        "FUSECOMM_RANK": str(rank),
        "FUSECOMM_WORLD_SIZE": str(size),
        "FUSECOMM_RENDEZVOUS": f"{rendezvous}:29400",
    }


def with_names(file, text):
    """A command that resolves names by that file alone."""
    file.write_text(text)
    switch = file.with_suffix(".switch")
    switch.write_text("hosts: files\n")
    script = f"mount --bind {file} /etc/hosts; mount --bind {switch} /etc/nsswitch.conf"
    return ["unshare", "--mount", "sh", "-ec", f'{script}; exec "$@"', "sh", *STEPS]


def add_dead_ends(hosts):
    """A container bridge with the same address everywhere, and a subnet that is not joined up."""
    for host in range(2):
        hosts.ip(host, "link add bridge0 up type veth peer name end")
        hosts.ip(host, "link set end up")
        hosts.ip(host, "address add 172.17.0.1/16 dev bridge0")
        hosts.ip(host, f"address add 10.78.0.{host + 1}/24 dev bridge0")


@pytest.mark.parametrize("interfaces", ["", "bridge0,eth0"])
def test_interfaces_that_lead_nowhere_hide_neither_a_rank_nor_its_death(interfaces):
    with Hosts(2) as hosts:
        add_dead_ends(hosts)
        ranks = hosts.launch(
            [2, 2], ["env", f"FUSECOMM_INTERFACE={interfaces}", *STEPS[:-1], "1000"]
        )
        assert sizes_of(ranks) == [4] * 4
        ranks.pop().kill()
        assert sizes_of(ranks) == [3] * 3


BY_UNIQUE_ID = """
import ctypes, sys
from c_abi import library
class Options(ctypes.Structure):
    _fields_ = [
        ("struct_size", ctypes.c_size_t), ("rank", ctypes.c_int32), ("world_size", ctypes.c_int32),
        ("defaults", ctypes.c_uint64 * 11), ("unique_id", ctypes.c_void_p),
    ]
rank, comm, unique_id = int(sys.argv[1]), ctypes.c_void_p(), ctypes.create_string_buffer(512)
if rank == 1:
    assert library.fusecomm_get_unique_id(unique_id) == 0
    print('"' + unique_id.raw.hex() + '"', flush=True)
else:
    unique_id.raw = bytes.fromhex(sys.argv[2])
options = Options(ctypes.sizeof(Options), rank, 2, unique_id=ctypes.addressof(unique_id))
status = library.fusecomm_comm_create(ctypes.byref(options), ctypes.byref(comm))
assert (status or library.fusecomm_barrier(comm, None, None)) == 0, library.fusecomm_last_error()
print(library.fusecomm_comm_size(comm), flush=True)
library.fusecomm_comm_destroy(comm)
"""


def test_a_unique_id_is_all_that_two_hosts_need():
    with Hosts(2) as hosts:
        add_dead_ends(hosts)
        homeless = {"HOME": "/nonexistent"}
        maker = hosts.start(1, [*python(BY_UNIQUE_ID), "1"], homeless)
        other = hosts.start(0, [*python(BY_UNIQUE_ID), "0", next_report(maker)], homeless)
        assert [next_report(other), next_report(maker)] == [2, 2]


def test_a_name_may_resolve_late(tmp_path):
    with Hosts(2) as hosts:
        command = with_names(tmp_path / "hosts", "")
        ranks = [hosts.start(rank, command, place(rank, "node0")) for rank in range(2)]
        time.sleep(1.5)
        (tmp_path / "hosts").write_text(f"{hosts.address(0)} node0\n")
        assert sizes_of(ranks) == [2, 2]


def test_ipv6_alone_serves_for_starting_shrinking_and_joining(tmp_path):
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.ip(host, "-4 address flush dev eth0")
            hosts.ip(host, f"address add fd00:77::{host + 1}/64 dev eth0 nodad")
        # Debian gives a host's own name a loopback address of IPv4.
        own = with_names(tmp_path / "own", "127.0.1.1 node0\nfd00:77::1 node0\n")
        other = with_names(tmp_path / "other", "fd00:77::1 node0\n")
        ranks = [
            hosts.start(rank, command, place(rank, "node0") | SECRET)
            for rank, command in enumerate([own, other])
        ]
        assert sizes_of(ranks) == [2, 2]
        ranks[1].kill()
        assert sizes_of(ranks[:1]) == [1]
        ranks[1] = hosts.start(1, other, {"FUSECOMM_JOIN": "unknown:29400,node0:29400"} | SECRET)
        assert sizes_of(ranks) == [2, 2]


def test_a_rank_may_come_through_a_proxy_before_rank_0_is_there():
    with Hosts(3) as hosts:
        proxy = hosts.start(2, [*python(PROXY), hosts.address(0), hosts.address(2)])
        early = hosts.start(1, STEPS, place(1, hosts.address(2)))
        assert proxy.stdout.readline() == b"\n"
        assert sizes_of([early, hosts.start(0, STEPS, place(0, hosts.address(2)))]) == [2, 2]


@pytest.mark.parametrize("backend", ["auto", "ucx"])
def test_containers_may_share_ipc_but_not_pids(backend):
    container = ["unshare", "--pid", "--fork", "--mount-proc", "env", f"FUSECOMM_BACKEND={backend}"]
    container.append("UCX_NET_DEVICES=eth0")
    with Hosts(2) as hosts:
        assert sizes_of(hosts.launch([1, 1], [*container, *STEPS])) == [2, 2]


def test_status_tells_apart_ranks_that_all_know_themselves_as_process_1():
    with Hosts(1) as hosts:
        ranks = hosts.launch([3], ["unshare", "--pid", "--fork", "--mount-proc", *STEPS])
        assert [next_report(rank)["pid"] for rank in ranks] == [1] * 3
        pids = [int(Path(f"/proc/{r.pid}/task/{r.pid}/children").read_text()) for r in ranks]
        os.kill(pids[1], signal.SIGSTOP)

        def states():
            printed = subprocess.check_output(["fusecomm", "status", "--json", str(pids[0])])
            return [(rank["pid"], rank["state"]) for rank in json.loads(printed)["ranks"]]

        expected = list(zip(pids, ["waiting", "stopped", "waiting"], strict=True))
        assert until(lambda: states() == expected), states()


def test_the_bundled_ucx_leaves_signal_handlers_alone():
    script = """
import ctypes, signal
def handlers():
    actions = [ctypes.create_string_buffer(256) for _ in range(31)]
    for number, action in enumerate(actions, 1):
        ctypes.CDLL(None).sigaction(number, None, action)
    return [action.raw[:8] for action in actions]
signal.signal(signal.SIGHUP, print)
before = handlers()
import fusecomm
fusecomm.Communicator().barrier()
assert "libucs" in open("/proc/self/maps").read().replace("/fc_", "/lib")
assert handlers() == before
"""
    command = ["env", "-uFUSECOMM_UCX_LIBRARY", "FUSECOMM_BACKEND=ucx", shutil.which("fusecomm")]
    subprocess.run([*command, "run", "-n", "2", "--", *python(script)], check=True, timeout=100)
