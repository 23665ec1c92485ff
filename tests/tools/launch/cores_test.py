"""Which CPUs `fusecomm run` gives its ranks, on machines that a mount namespace pretends."""

import functools
import itertools
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest

HWLOC = Path(sys.prefix, "bin")  # It comes with PyTorch's environment.
NAMESPACE = ["unshare", "--map-root-user", "--mount"]
pytestmark = pytest.mark.skipif(
    subprocess.run([*NAMESPACE, "mount", "--bind", "/tmp", "/sys/devices/system"]).returncode != 0,
    reason="it needs a mount namespace",
)


def as_list(cpus):
    """In the kernel's form, such as 0-3,8."""
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda each: each[1] - each[0])
    ends = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends) + "\n"


def shares_on(nodes, ranks, allowed=None, has_numa=True, flags=()):
    """`nodes` maps each node's number to its cores, and a core is a list of CPUs."""
    with tempfile.TemporaryDirectory() as folder:
        files = {"node/online": as_list(nodes)} if has_numa else {}
        for node, cores in nodes.items():
            files |= {f"node/node{node}/cpulist": as_list(sum(cores, []))} if has_numa else {}
            for core in cores:
                files |= {f"cpu/cpu{n}/topology/thread_siblings_list": as_list(core) for n in core}
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)
        allowed = allowed or [cpu for cores in nodes.values() for core in cores for cpu in core]
        script = f'mount --bind {folder} /sys/devices/system && LD_PRELOAD="$0" exec "$@"'
        command = ["fusecomm", "run", "-n", str(ranks), *flags, "--"]
        command += ["sh", "-c", 'echo "$FUSECOMM_RANK $CPUS"']
        output = subprocess.check_output(
            [
                *NAMESPACE,
                "sh",
                "-c",
                script,
                Path(__file__).with_name("pretended_cpus.so"),
                *command,
            ],
            env=os.environ | {"CPUS": " ".join(map(str, allowed))},
            text=True,
        )
    return [
        set(cpus) for _, *cpus in sorted([*map(int, line.split())] for line in output.splitlines())
    ]


@functools.cache
def hwloc(tool, machine, *arguments):
    return subprocess.check_output([HWLOC / f"hwloc-{tool}", "-i", machine, *arguments], text=True)


def listed(machine, kind, place, *flags):
    return [*map(int, hwloc("calc", machine, *flags, "-I", kind, place).split(","))]


@pytest.mark.skipif(not (HWLOC / "hwloc-distrib").exists(), reason="it needs hwloc")
@pytest.mark.parametrize(
    "machine",
    [
        "pack:2 numa:1 core:4 pu:2(indexes=2*8:1*2)",  # Siblings are numbered far apart.
        "pack:2 numa:2 core:2 pu:2",
        "pack:2 numa:1 core:4 pu:1(indexes=4*2:1*4)",  # The CPUs alternate between the nodes.
    ],
)
def test_regular_machines_are_divided_as_hwloc_divides_them(machine):
    nodes = {
        node: [
            listed(machine, "pu", f"core:{core}", "--po")
            for core in listed(machine, "core", f"numa:{node}")
        ]
        for node in listed(machine, "numa", "all")
    }
    for ranks in (1, 2, 4, 8, len(listed(machine, "pu", "all"))):
        masks = [int(each, 16) for each in hwloc("distrib", machine, str(ranks)).split()]
        expected = [{cpu for cpu in range(64) if mask >> cpu & 1} for mask in masks]
        assert shares_on(nodes, ranks) == expected


def test_three_ranks_on_two_nodes_do_not_straddle():
    nodes = {0: [[0, 6], [1, 7], [2, 8]], 1: [], 10: [[3, 9], [4, 10], [5, 11]]}
    assert shares_on(nodes, 3) == [{0, 6}, {1, 7, 2, 8}, {3, 9, 4, 10, 5, 11}]
    assert shares_on(nodes, 3, has_numa=False) == [{0, 6, 1, 7}, {2, 8, 3, 9}, {4, 10, 5, 11}]
    for unbound in (shares_on(nodes, 13), shares_on(nodes, 2, flags=["--no-bind"])):
        assert all(each == set(range(12)) for each in unbound)


def test_a_node_with_few_allowed_cores_does_not_slow_a_rank():
    nodes = {0: [[n] for n in range(8)], 1: [[n] for n in range(8, 16)]}
    assert shares_on(nodes, 2, range(7, 16)) == [{8, 9, 10, 11}, {12, 13, 14, 15}]


@pytest.mark.parametrize("seed", range(36))
def test_random_machines(seed):
    choose = random.Random(seed)
    numbers = iter(choose.sample(range(200), 200))
    nodes = {
        node: [[next(numbers) for _ in range(choose.choice([1, 2, 2, 4]))] for _ in range(count)]
        for node in sorted(choose.sample(range(12), choose.randint(1, 5)))
        for count in [4 if seed % 3 == 0 else choose.randint(0, 5)]
    }
    nodes[12] = [] if seed % 3 == 0 else [[next(numbers)]]
    place = {cpu: (n, min(core)) for n, cores in nodes.items() for core in cores for cpu in core}
    allowed = choose.sample(list(place), choose.randint(1, len(place))) if seed % 2 else list(place)
    cores = {place[cpu] for cpu in allowed}
    room = Counter(node for node, _ in cores)
    ranks = choose.randint(1, choose.choice([len(room), len(cores), len(allowed)]))
    shares = shares_on(nodes, ranks, allowed)

    given = [cpu for share in shares for cpu in share]
    assert len(shares) == ranks and all(shares)
    assert len(set(given)) == len(given) and set(given) <= set(allowed)
    homes = [sorted({place[cpu][0] for cpu in share}) for share in shares]
    assert sum(homes, []) == sorted(sum(homes, []))
    if ranks <= len(cores):
        owners = {(place[cpu], rank) for rank, share in enumerate(shares) for cpu in share}
        assert len(owners) == len(dict(owners))
    if ranks < len(room):
        assert set(given) == set(allowed) and len(sum(homes, [])) == len(room)
        return
    assert all(len(each) == 1 for each in homes)
    counts = Counter(each[0] for each in homes)
    if ranks <= len(cores):  # No rank would have more room on another node.
        assert set(given) == {cpu for cpu in allowed if place[cpu][0] in counts}
        fewest = min(room[node] / count for node, count in counts.items())
        assert all(room[node] / (counts[node] + 1) <= fewest for node in room)
