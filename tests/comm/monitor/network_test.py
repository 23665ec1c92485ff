"""Faults of the network between hosts. FAULTS=1000 runs that many random ones; -s counts them."""

import collections
import concurrent.futures
import multiprocessing
import os
import random
import re
import signal
import time

import pytest
from benchmarks.hosts import Hosts, why_not

from network import OUTAGES, go, reports_of, start
from network_rank import KINDS

reason = why_not()
pytestmark = pytest.mark.skipif(bool(reason), reason=str(reason))

TIMEOUT = 2


@pytest.mark.parametrize(
    ("outage", "delay"),
    [("link down", None), ("port down", None), ("silent drop", None), ("link down", 0.2)],
)
def test_an_outage_is_ridden_out_before_or_after_the_first_call(outage, delay):
    with Hosts(2) as hosts:
        ranks = start(hosts, [2, 1], "alltoall", 50_000, 500, FUSECOMM_TIMEOUT="60")
        cut, mend = OUTAGES[outage](1)
        if delay is None:
            hosts.ip(*cut)
        go(ranks)
        if delay is not None:
            time.sleep(delay)
            hosts.ip(*cut)
        time.sleep(3.5)  # Longer than the kernel asks for an address.
        hosts.ip(*mend)
        assert reports_of(ranks) == [{"error": None}] * 3


@pytest.mark.parametrize("device", ["lo", "astray"])
def test_a_device_that_leads_nowhere_is_not_a_dead_rank(device):
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.ip(host, "link add astray up type veth peer name end")
            hosts.ip(host, "link set end up")
            hosts.ip(host, f"address add 10.78.{host}.1/24 dev astray")
        time.sleep(1.2)
        ranks = start(hosts, [1, 1], "barrier", 0, UCX_NET_DEVICES=device, FUSECOMM_TIMEOUT="2")
        go(ranks)
        for other, report in zip((1, 0), reports_of(ranks), strict=True):
            assert f"rank {other} cannot be reached (UCX: " in report["error"]
            assert "UCX_NET_DEVICES" in report["error"] and "gone" not in report["error"]


def named_in(error):
    verdict = error.split(". The last collectives")[0].split("): ", 1)[-1].split(" s: ", 1)[-1]
    return set(map(int, re.findall(r"rank (\d+)", verdict)))


def try_fault(hosts, choose):
    layout = choose.choice([[1, 1], [2, 1], [1, 2], [2, 2], [1, 3], [3, 1]])
    fault, kind = choose.choice(["kill", "kill", "stop", *OUTAGES]), choose.choice(KINDS)
    count, victim = choose.choice([2, 5000, 400_000]), choose.randrange(sum(layout))
    ranks = start(hosts, layout, kind, count, FUSECOMM_TIMEOUT=str(TIMEOUT))
    host_of = [int(rank >= layout[0]) for rank in range(len(ranks))]
    cut, mend = OUTAGES[fault](host_of[victim]) if fault in OUTAGES else (None, None)
    witnesses = [rank for rank in range(len(ranks)) if cut or rank != victim]
    try:
        go(ranks)
        time.sleep(choose.choice([0, 0.01, 0.3]) * choose.random())
        if cut:
            hosts.ip(*cut)
        else:
            ranks[victim].send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        happened = time.monotonic()
        reports = dict(zip(witnesses, reports_of(ranks[rank] for rank in witnesses), strict=True))
        context = (layout, fault, victim, kind, count, reports)
        for rank, report in reports.items():
            across = {other for other, host in enumerate(host_of) if host != host_of[rank]}
            assert set() < named_in(report["error"]) <= (across if cut else {victim}), context
        going_on = [rank for rank, report in reports.items() if report["size"] > 0]
        assert all(reports[rank]["size"] == len(going_on) for rank in going_on), context
        assert not cut or len({host_of[rank] for rank in going_on}) <= 1, context
        go(ranks[rank] for rank in witnesses)
        assert [ranks[rank].wait(60) for rank in witnesses] == [0] * len(witnesses), context
        return fault, bool(going_on), max(each["at"] for each in reports.values()) - happened
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
        if mend:
            hosts.ip(*mend)
            for host in range(2):
                hosts.ip(host, "neighbour flush dev eth0")
            time.sleep(1.2)


def try_faults(seeds):
    outcomes = []
    with Hosts(2) as hosts:
        for seed in seeds:
            try:
                outcomes.append(try_fault(hosts, random.Random(seed)))
            except AssertionError as error:
                outcomes.append(f"seed {seed}: {error}")
    return outcomes


def test_random_faults_are_named_and_at_most_one_side_goes_on():
    faults = int(os.environ.get("FAULTS", 12))
    jobs = 4  # They mostly wait for their deadlines.
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        outcomes = sum(pool.map(try_faults, [range(i, faults, jobs) for i in range(jobs)]), [])
    failures = [each for each in outcomes if isinstance(each, str)]
    assert not failures, "\n".join(failures)
    for fault, count in collections.Counter(each[0] for each in outcomes).items():
        _, went_on, seconds = zip(*(each for each in outcomes if each[0] == fault), strict=True)
        print(f"{fault}: {count}, of which {sum(went_on)} went on; named in {max(seconds):.2f} s")
