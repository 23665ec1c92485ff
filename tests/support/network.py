"""Jobs of network_rank.py and stepping_rank.py on hosts that are network namespaces."""

import json
import os
import select
import sys
import time

import pytest
from benchmarks.hosts import why_not

import network_rank
import stepping_rank

_reason = why_not()
needs_namespaces = pytest.mark.skipif(bool(_reason), reason=str(_reason))

STEPS = [sys.executable, stepping_rank.__file__, "3"]

# For a host: what cuts it off and what mends that, each as a namespace and arguments for `ip`.
OUTAGES = {
    "link down": lambda host: [(host, f"link set eth0 {state}") for state in ("down", "up")],
    "port down": lambda host: [(-1, f"link set port{host} {state}") for state in ("down", "up")],
    "silent drop": lambda host: [
        (-1, f"link set port{host} {how}") for how in ("nomaster", "master lan")
    ],
}


def python(script):
    return [sys.executable, "-c", script]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds


def line_of(rank, seconds=60):
    line = b""
    while not line.endswith(b"\n"):  # Unbuffered, so that select() sees all that is left.
        assert select.select([rank.stdout], [], [], seconds)[0], "it hangs"
        letter = os.read(rank.stdout.fileno(), 1)
        assert letter, f"it ended with {rank.wait()}: {rank.stderr.read().decode()[-2000:]}"
        line += letter
    return line


def next_report(rank):
    return json.loads(line_of(rank))


def sizes_of(ranks):
    """Of each one's next communicator, or else its error."""
    return [report.get("size", report) for report in reports_of(ranks)]


def start(hosts, layout, *arguments, **variables):
    command = [sys.executable, network_rank.__file__, *map(str, arguments)]
    ranks = hosts.launch(layout, ["env", *map("=".join, variables.items()), *command])
    for rank in ranks:
        line_of(rank)
    return ranks


def go(ranks):
    for rank in ranks:
        rank.stdin.write(b"\n")
        rank.stdin.flush()


def reports_of(ranks):
    return [next_report(rank) for rank in ranks]
