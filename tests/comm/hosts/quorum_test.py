"""Who goes on after a loss. network_test.py has the same faults at random moments."""

import os
import signal

import pytest
from benchmarks.hosts import Hosts

from network import STEPS, needs_namespaces, next_report, sizes_of

pytestmark = needs_namespaces

# Longer than any test waits, so going on must not depend on it.
PATIENT_STEPS = [*STEPS[:-1], "1000"]


def test_a_majority_whose_connections_are_reset_goes_on_at_once_and_alone():
    with Hosts(2) as hosts:
        ranks = hosts.launch([1, 3], PATIENT_STEPS)
        assert sizes_of(ranks) == [4] * 4
        for host in range(2):
            hosts.firewall(host, "input", "iif eth0 tcp flags & rst == 0 reject with tcp reset")
        assert sizes_of(ranks[1:]) == [3] * 3
        assert "without rank 1" in next_report(ranks[0])["error"]


def test_it_does_so_too_if_new_connections_then_meet_silence():
    with Hosts(2) as hosts:
        ranks = hosts.launch([1, 2], PATIENT_STEPS)
        assert sizes_of(ranks) == [3] * 3
        hosts.firewall(0, "input", "iif eth0 tcp flags & syn != 0 drop")
        hosts.firewall(1, "input", "iif eth0 tcp flags & syn != 0 drop")
        ranks[0].kill()
        assert sizes_of(ranks[1:]) == [2, 2]


def test_a_rank_that_resumes_after_all_the_others_have_ended_forms_no_job():
    with Hosts(2) as hosts:
        ranks = hosts.launch([2, 2], ["env", "FUSECOMM_TIMEOUT=2", *STEPS[:-1], "1"])
        assert sizes_of(ranks) == [4] * 4
        ranks[0].send_signal(signal.SIGSTOP)
        assert sizes_of(ranks[1:]) == [3] * 3
        ranks[3].kill()
        assert sizes_of(ranks[1:3]) == [2] * 2
        for rank in ranks[1:3]:
            rank.kill()
            rank.wait()
        ranks[0].send_signal(signal.SIGCONT)
        assert "without rank" in next_report(ranks[0])["error"]


def test_two_ranks_that_cannot_reach_each_other_do_not_keep_the_rest_from_going_on():
    with Hosts(3) as hosts:
        ranks = hosts.launch([1, 1, 1], ["env", "FUSECOMM_TIMEOUT=2", *STEPS])
        assert sizes_of(ranks) == [3] * 3
        for host, other in [(1, 2), (2, 1)]:
            rule = f"ip saddr {hosts.address(other)} tcp flags & rst == 0 reject with tcp reset"
            hosts.firewall(host, "input", rule)
        assert sizes_of(ranks[:2]) == [2, 2]
        assert "without rank" in next_report(ranks[2])["error"]


def launch_on_each(hosts, *flags):
    place = ["--nnodes", "2", "--nproc-per-node", "1", "--master-addr", hosts.address(0)]
    return [
        hosts.start(
            host, ["fusecomm", "run", *place, f"--node-rank={host}", *flags, "--", *PATIENT_STEPS]
        )
        for host in range(2)
    ]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_launcher_vouches_for_the_only_rank_of_its_host(dead):
    with Hosts(2) as hosts:
        launchers = launch_on_each(hosts)
        reports = [next_report(launcher) for launcher in launchers]
        os.kill(reports[dead]["pid"], signal.SIGKILL)
        assert sizes_of([launchers[1 - dead]]) == [1]
        assert f"rank {dead} was killed" in launchers[dead].communicate(timeout=60)[1].decode()
        assert launchers[dead].returncode == 1


def test_launchers_start_either_rank_again_and_it_finds_the_other_host():
    with Hosts(2) as hosts:
        launchers = launch_on_each(hosts, "--respawn", "2")
        pids = [next_report(launcher)["pid"] for launcher in launchers]
        for dead in (0, 1, 0):
            os.kill(pids[dead], signal.SIGKILL)
            assert sizes_of([launchers[1 - dead]] * 2) == [1, 2]
            pids[dead] = next_report(launchers[dead])["pid"]
