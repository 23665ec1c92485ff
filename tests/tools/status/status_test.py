"""`fusecomm status`, from outside jobs that hang."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from benchmarks.hosts import Hosts, why_not

from command import refusal, report, run

needs_namespaces = pytest.mark.skipif(bool(why_not()), reason="needs root and iproute2")

HEAD = """
import fusecomm, numpy, time
comm, data = fusecomm.Communicator(), numpy.ones(4)
rank = comm.rank
comm.all_reduce(data)
"""
LAST_RANK_HANGS = "rank == comm.size - 1 and time.sleep(600); comm.barrier(); time.sleep(600)"


@contextlib.contextmanager
def job(ranks, script, head=HEAD):
    command = ["fusecomm", "run", "-n", str(ranks), "--", sys.executable, "-c", head + script]
    launcher = subprocess.Popen(command)
    try:
        yield launcher.pid
    finally:
        launcher.terminate()
        launcher.wait()


def once(states, pid, prefix=()):
    """The first report that shows `states`, after start-up."""
    for _ in range(300):
        command = [*prefix, "fusecomm", "status", *([str(pid)] if pid else []), "--json"]
        done = subprocess.run(command, capture_output=True, text=True)
        seen = json.loads(done.stdout or '{"ranks": []}')
        if [rank["state"] for rank in seen["ranks"]] == states.split() and all(
            rank["last_calls"] or rank["waited_seconds"] > 1 or rank["state"] == "silent"
            for rank in seen["ranks"]
        ):
            return seen
        time.sleep(0.1)
    pytest.fail(done.stdout + done.stderr)


def test_a_rank_that_is_busy_or_stopped_is_named_with_its_last_call():
    with job(3, LAST_RANK_HANGS) as launcher:
        seen = once("waiting waiting busy", launcher)
        late = seen["ranks"][2]
        assert seen["waiting_for"] == [2] and late["pending_calls"] == []
        assert late["last_calls"] == ["all_reduce (call 1) of 4 x float64, sum"]
        assert seen["ranks"][0]["pending_calls"] == ["barrier (call 2)"]
        os.kill(late["pid"], signal.SIGSTOP)
        assert once("waiting waiting stopped", late["pid"])["waiting_for"] == [2]
        lines = run("status", launcher).stdout.splitlines()
        os.kill(late["pid"], signal.SIGCONT)
        assert lines[0] == "Ranks 0-1 wait for rank 2 (stopped)."
        assert lines[2] == f"rank 2: stopped (pid {late['pid']} on host 0)"
        assert lines[4].startswith("ranks 0-1: waiting")


def test_waiting_is_followed_through_groups_and_messages():
    script = """
pair = comm.split(rank // 2, -rank)
if rank == 0: pair.barrier()
if rank == 1: comm.recv(data, 3)
if rank == 3: pair.barrier()
time.sleep(600)
"""
    with job(4, script) as launcher:
        once("waiting waiting busy waiting", launcher)
        time.sleep(0.5)
        seen = report("status", launcher)
        assert seen["summary"] == "Ranks 0-1, 3 wait for rank 2 (busy)."
        assert seen["ranks"][3]["pending_calls"] == ["barrier (call 1) in a group of ranks 3, 2"]


def test_the_oldest_of_many_pending_calls_is_shown():
    script = """
if rank == 0: [comm.recv(numpy.ones(1), 1, tag, async_op=True) for tag in range(500)][0].wait()
time.sleep(600)
"""
    with job(2, script) as launcher:
        once("waiting busy", launcher)
        time.sleep(0.5)
        assert "(tag 0)" in report("status", launcher)["ranks"][0]["pending_calls"][0]


def test_a_dead_rank_keeps_its_last_calls_and_the_others_show_their_failure():
    script = """
import os, signal
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
rank == 1 and os._exit(0)
try: comm.barrier()
except fusecomm.Error: time.sleep(600)
"""
    with job(2, script) as launcher:
        survivor, dead = once("failed dead", launcher)["ranks"]
        assert "rank 1 is gone" in survivor["failure"] and "all_reduce" in dead["last_calls"][0]


def test_an_unchanged_pytorch_script_is_seen():
    script = """
import fusecomm.torch, time, torch, torch.distributed as dist
dist.init_process_group("fusecomm")
rank, group = dist.get_rank(), dist.new_group([1, 2])
dist.all_reduce(torch.ones(1))
rank == 2 and time.sleep(600)
dist.all_reduce(torch.ones(1), group=group if rank == 1 else None)
"""
    with job(3, script, head="") as launcher:
        assert once("waiting waiting busy", launcher)["waiting_for"] == [2]


def test_one_of_several_jobs_must_be_chosen():
    with job(2, LAST_RANK_HANGS) as one, job(1, LAST_RANK_HANGS) as other:
        pids = [rank["pid"] for rank in once("waiting busy", one)["ranks"]]
        once("busy", other)
        assert f"{pids[0]} (2 ranks)" in refusal("status")
        assert "2 jobs" in refusal("status", os.getpid())
    assert "no job" in run("status", os.getpid(), status=1).stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_sees_nothing():
    with job(2, LAST_RANK_HANGS) as launcher:
        once("waiting busy", launcher)
        # It may still read the installed files, wherever they are.
        reads = "+dac_read_search"
        nobody = f"setpriv --reuid 65534 --inh-caps {reads} --ambient-caps {reads}".split()
        assert "no job" in run("status", launcher, status=1, prefix=nobody).stderr


def start_apart(hosts, layout):
    """Each host sees only its own processes. Returns for each a prefix that enters it."""
    job = f"FUSECOMM_WORLD_SIZE={sum(layout)} FUSECOMM_RENDEZVOUS={hosts.address(0)}:29400"
    prefixes = []
    for host, count in enumerate(layout):
        ranks = range(sum(layout[:host]), sum(layout[:host]) + count)
        script = "".join(f'{job} FUSECOMM_RANK={rank} "$0" -c "$1" & ' for rank in ranks)
        shell = ["sh", "-c", script + "echo; sleep 600", sys.executable, HEAD + LAST_RANK_HANGS]
        outer = hosts.start(host, ["unshare", "--pid", "--fork", "--mount-proc", *shell])
        outer.stdout.readline()
        namespaces = f"/proc/{outer.pid}/ns"
        prefixes.append(
            ["nsenter", f"--pid={namespaces}/pid_for_children", f"--mount={namespaces}/mnt"]
        )
    return prefixes


@needs_namespaces
def test_every_host_shows_all_ranks_until_it_is_cut_off():
    with Hosts(3) as hosts:
        on = start_apart(hosts, [1, 2, 2])
        for prefix in on:
            seen = once("waiting waiting waiting waiting busy", None, prefix)
            assert seen["waiting_for"] == [4]
        subprocess.run([*on[2], "sh", "-c", f"kill -STOP {seen['ranks'][3]['pid']}"], check=True)
        assert once("waiting waiting waiting stopped busy", None, on[0])["waiting_for"] == [3, 4]
        hosts.ip(-1, "link set port2 nomaster")
        assert once("waiting waiting waiting silent silent", None, on[1])["waiting_for"] == [3, 4]
