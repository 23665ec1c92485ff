"""Faults of the network between hosts. FAULTS=1000 runs that many random ones; -s counts them."""

import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import random
import re
import signal
import time

import pytest
from benchmarks.hosts import Hosts

from network import OUTAGES, go, needs_namespaces, next_report, reports_of, start
from network_rank import KINDS

pytestmark = needs_namespaces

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


@pytest.mark.parametrize(
    ("variable", "backend", "device"),
    [("FUSECOMM_INTERFACE", "auto", "astray"), ("UCX_NET_DEVICES", "ucx", "lo")],
)
def test_a_device_that_leads_nowhere_is_not_a_dead_rank(variable, backend, device):
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.ip(host, "link add astray up type veth peer name end")
            hosts.ip(host, "link set end up")
            hosts.ip(host, f"address add 10.78.{host}.1/24 dev astray")
        settings = {variable: device, "FUSECOMM_BACKEND": backend, "FUSECOMM_TIMEOUT": "2"}
        ranks = start(hosts, [1, 1], "barrier", 0, **settings)
        go(ranks)
        errors = [report["error"] for report in reports_of(ranks)]
        for error in errors:
            assert re.search(rf"rank \d cannot be reached \(.*{variable}", error), errors
            assert "gone" not in error


def named_in(error):
    verdict = error.split(". The last collectives")[0].split("): ", 1)[-1].split(" s: ", 1)[-1]
    return set(map(int, re.findall(r"rank (\d+)", verdict)))


HOSTS = 3  # And a spare one, to take over an address.
LAYOUTS = [[1, 1], [2, 1], [1, 2], [2, 2], [1, 3], [3, 1], [1, 1, 1], [1, 2, 1]]
FIREWALLS = {
    "reset": ("input", "iif eth0 tcp flags & rst == 0 reject with tcp reset"),
    "reject outgoing": ("output", "oif eth0 meta l4proto tcp reject"),
    # A packet with data, past the headers of TCP and of a TLS record. Then another now and then,
    # since TCP may discard the first, or have longer options there.
    "changed byte": (
        "input",
        "iif eth0 meta length > 100 numgen inc mod 2000 == 0 @th,320,32 set 0x55aa55aa",
    ),
}
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "stop and resume": signal.SIGSTOP}
FAULTS = ["kill", *SIGNALS, *OUTAGES, *FIREWALLS, "address takeover"]


def strike(hosts, fault, host, undo):
    if fault in FIREWALLS:
        undo.callback(hosts.firewall, host, "input", "")
        hosts.firewall(host, *FIREWALLS[fault])
        return
    cut, mend = OUTAGES.get(fault, OUTAGES["silent drop"])(host)
    undo.callback(hosts.await_links)
    for each in range(HOSTS):
        undo.callback(hosts.ip, each, "neighbour flush dev eth0")
    undo.callback(hosts.ip, *mend)
    hosts.ip(*cut)
    if fault == "address takeover":
        undo.callback(hosts.ip, HOSTS, f"address delete {hosts.address(host)}/32 dev eth0")
        hosts.ip(HOSTS, f"address add {hosts.address(host)}/32 dev eth0")
        for each in range(HOSTS):
            hosts.ip(each, "neighbour flush dev eth0")


def who_goes_on(fault, victim, host_of):
    """By the rules of docs/reliability.md."""
    everyone = set(range(len(host_of)))
    siblings = {rank for rank in everyone if host_of[rank] == host_of[victim]}
    if fault == "changed byte":
        return everyone
    if fault == "kill" and len(siblings) > 1:
        return everyone - {victim}
    apart = {victim} if fault in SIGNALS else siblings
    winners = max(apart, everyone - apart, key=lambda side: (len(side), 0 in side))
    return set() if fault in ("kill", "stop") and winners == apart else winners


def try_fault(hosts, seed):
    choose = random.Random(seed)
    layout, fault, kind = choose.choice(LAYOUTS), FAULTS[seed % len(FAULTS)], choose.choice(KINDS)
    count, victim = choose.choice([2, 5000, 400_000]), choose.randrange(sum(layout))
    ranks = start(hosts, layout, kind, count, FUSECOMM_TIMEOUT=str(TIMEOUT))
    host_of = [host for host, size in enumerate(layout) for _ in range(size)]
    witnesses = [rank for rank in range(len(ranks)) if fault not in SIGNALS or rank != victim]
    with contextlib.ExitStack() as undo:
        for rank in ranks:
            undo.callback(rank.communicate)
            undo.callback(rank.kill)
        go(ranks)
        time.sleep(
            choose.choice([0, 0.01, 0.3]) * choose.random() + 0.3 * (fault == "changed byte")
        )
        if fault in SIGNALS:
            ranks[victim].send_signal(SIGNALS[fault])
        else:
            strike(hosts, fault, host_of[victim], undo)
        happened = time.monotonic()
        reports = dict(zip(witnesses, reports_of(ranks[rank] for rank in witnesses), strict=True))
        context = (layout, fault, victim, kind, count, reports)
        for rank, report in reports.items():
            is_apart = [host == host_of[victim] for host in host_of]
            across = {other for other in range(len(ranks)) if is_apart[other] != is_apart[rank]}
            at_fault = {victim} if fault in SIGNALS else across
            named = named_in(report["error"])
            # Through a firewall, word still passes one way, and a rank may repeat the far side's.
            own_side = set(range(len(ranks))) - across
            is_repeated = fault in FIREWALLS and named <= own_side
            assert named and (named <= at_fault or is_repeated), context
        seconds = max(each["at"] for each in reports.values()) - happened
        if fault == "stop and resume":
            ranks[victim].send_signal(signal.SIGCONT)
            reports[victim] = next_report(ranks[victim])
        going_on = {rank for rank, report in reports.items() if report["size"] > 0}
        assert going_on == who_goes_on(fault, victim, host_of), context
        assert all(reports[rank]["size"] == len(going_on) for rank in going_on), context
        go(ranks[rank] for rank in reports)
        assert [ranks[rank].wait(60) for rank in reports] == [0] * len(reports), context
        return fault, bool(going_on), seconds


def try_faults(seeds):
    outcomes = []
    with Hosts(HOSTS + 1) as hosts:
        for seed in seeds:
            try:
                outcomes.append(try_fault(hosts, seed))
            except AssertionError as error:
                outcomes.append(f"seed {seed}: {error}")
    return outcomes


def test_random_faults_are_named_and_just_the_right_side_goes_on():
    faults = int(os.environ.get("FAULTS", len(FAULTS)))
    jobs = 4  # They mostly wait for their deadlines.
    with concurrent.futures.ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        outcomes = sum(pool.map(try_faults, [range(i, faults, jobs) for i in range(jobs)]), [])
    failures = [each for each in outcomes if isinstance(each, str)]
    assert not failures, "\n".join(failures)
    for fault, count in collections.Counter(each[0] for each in outcomes).items():
        _, went_on, seconds = zip(*(each for each in outcomes if each[0] == fault), strict=True)
        print(f"{fault}: {count}, of which {sum(went_on)} went on; named in {max(seconds):.2f} s")
