"""Jobs of network_rank.py on hosts that are network namespaces."""

import json
import select
import sys

import network_rank

# For a host: what cuts it off and what mends that, each as a namespace and arguments for `ip`.
OUTAGES = {
    "link down": lambda host: [(host, f"link set eth0 {state}") for state in ("down", "up")],
    "port down": lambda host: [(-1, f"link set port{host} {state}") for state in ("down", "up")],
    "silent drop": lambda host: [
        (-1, f"link set port{host} {how}") for how in ("nomaster", "master lan")
    ],
}


def line_of(rank, seconds=60):
    assert select.select([rank.stdout], [], [], seconds)[0], "it hangs"
    line = rank.stdout.readline()
    assert line, f"it ended with {rank.wait()}: {rank.stderr.read().decode()[-2000:]}"
    return line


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
    return [json.loads(line_of(rank)) for rank in ranks]
