"""What other users, other jobs and the network itself can do to a job with default settings."""

import os
import struct
import sys

from benchmarks.hosts import Hosts

from network import STEPS, needs_namespaces, next_report, python, sizes_of, until
from stepping_rank import VALUE

pytestmark = needs_namespaces

CAPTURE = f"""
import socket
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
link.bind(("port1", 0))
link.settimeout(30)
seen = b""
while len(seen) < 2_000_000:
    seen += link.recv(1 << 17)
print({struct.pack("<f", VALUE) * 8!r} in seen)
"""

KNOCK = """
import os, random, socket, sys
address, choose, held = (sys.argv[1], int(sys.argv[2])), random.Random(0), []
for number in range(600):
    link = socket.create_connection(address, 10)
    words = [b"", b"\\x16\\x03\\x01\\x02", choose.randbytes(300), b"GET / HTTP/1.1\\r\\n\\r\\n"]
    link.send(words[number % 4])
    if number % 3:
        held.append(link)
print(flush=True)
input()
"""


def test_a_capture_shows_the_values_only_if_encryption_is_off():
    for variables, is_shown in [([], False), (["FUSECOMM_ENCRYPT=off"], True)]:
        with Hosts(2) as hosts:
            assert sizes_of(hosts.launch([1, 1], ["env", *variables, *STEPS])) == [2, 2]
            assert hosts.start(-1, python(CAPTURE)).communicate()[0].split() == [b"%r" % is_shown]


def test_a_rank_with_another_home_folder_is_refused_and_the_job_starts_without_it(tmp_path):
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": Hosts.address(0), "MASTER_PORT": "29500"}
    place |= {"LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    with Hosts(2) as hosts:
        first = hosts.start(0, STEPS, place | {"RANK": "0"})
        stranger = hosts.start(1, STEPS, place | {"RANK": "1", "HOME": str(tmp_path)})
        assert "its key differs" in next_report(stranger)["error"]
        assert sizes_of([first, hosts.start(1, STEPS, place | {"RANK": "1"})]) == [2, 2]


def test_another_job_on_a_dead_rank_s_port_gets_none_of_its_data():
    script = """
import fusecomm, numpy, sys
comm, value = fusecomm.Communicator(), numpy.array([float(sys.argv[1])])
print(flush=True)
input()
comm.all_reduce(value)
print(value[0])
"""
    command = ["env", "FUSECOMM_PORT_RANGE=40000", *python(script)]
    with Hosts(3) as hosts:
        old = hosts.launch([1, 1], [*command, "1000"])
        assert [rank.stdout.readline() for rank in old] == [b"\n"] * 2
        old[1].kill()
        old[1].wait()
        place = {"FUSECOMM_WORLD_SIZE": "2", "FUSECOMM_RENDEZVOUS": f"{hosts.address(2)}:29400"}
        new = [
            hosts.start(host, [*command, "1"], place | {"FUSECOMM_RANK": str(rank)})
            for rank, host in enumerate([2, 1])
        ]
        assert [rank.stdout.readline() for rank in new] == [b"\n"] * 2
        assert b"rank 1 is gone" in old[0].communicate(b"\n", 60)[1]
        os.write(new[0].stdin.fileno(), b"\n")
        assert [rank.communicate(b"\n", 60)[0] for rank in new[::-1]] == [b"2.0\n"] * 2


def test_idle_and_garbage_connections_cost_few_descriptors_and_keep_no_rank_out():
    with Hosts(3) as hosts:
        ranks = hosts.launch([2, 1], ["env", "FUSECOMM_PORT_RANGE=40000-40001", *STEPS])
        assert sizes_of(ranks) == [3] * 3
        folder = f"/proc/{ranks[2].pid}/fd"
        before = len(os.listdir(folder))
        knocker = hosts.start(2, [sys.executable, "-c", KNOCK, hosts.address(1), "40000"])
        assert knocker.stdout.readline() == b"\n"
        assert len(os.listdir(folder)) <= before + 130
        ranks.pop(1).kill()  # The others then need new connections.
        assert sizes_of(ranks) == [2, 2]
        knocker.communicate(b"\n")
        assert until(lambda: len(os.listdir(folder)) <= before + 2)
