"""The tables of single calls: which programs make which calls."""

import json
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from measure import contestants
from measure.contestants import Contestant
from results import CONTROL, LIMIT, OURS, PEER

KIB, MIB = 1 << 10, 1 << 20
MALLOC_OFFSET = 16  # Where glibc's malloc puts a large buffer, in bytes from the start of a page.
COLLECTIVES = [
    "reduce_scatter",
    "reduce_scatterv",
    "all_gather",
    "all_gatherv",
    "broadcast",
    "reduce",
    "gather",
    "gatherv",
    "scatter",
    "scatterv",
    "alltoall",
    "alltoallv",
    "send",
    "sendrecv",
    "barrier",
]
# Of the input and of the output.
OFFSETS = [(0, 0), (16, 16), (0, 16), (16, 0), (4, 4), (32, 48), (60, 8), (2064, 16), (16, 4080)]


@dataclass(frozen=True)
class Case:
    """As in case.h."""

    name: str
    sizes: Sequence[int]
    in_offset: int = MALLOC_OFFSET
    out_offset: int | None = None
    memory: str = "user"
    dtype: str = "float32"

    def __str__(self) -> str:
        sizes = ",".join(map(str, self.sizes))
        fields = (self.name, self.dtype, self.memory, sizes, self.in_offset, self.out_offset)
        return ":".join(str(field) for field in fields if field is not None)


@dataclass(frozen=True)
class Row:
    group: str
    label: str
    case: Case


@dataclass(frozen=True)
class Program:
    role: str
    contestant: Contestant
    # Its own form of a row's case.
    adapt: Callable[[Case], Case] = lambda case: case

    def named(self, name: str) -> "Program":
        return replace(self, contestant=replace(self.contestant, name=name))


@dataclass(frozen=True)
class Choice:
    """What the command line may change about a table."""

    ranks: int = 2
    sizes: Sequence[int] = ()
    collectives: Sequence[str] = ()
    offset: int = MALLOC_OFFSET
    peers: str = ""  # A regular expression.
    against: Path | None = None


@dataclass(frozen=True)
class Suite:
    rows: list[Row]
    programs: list[Program]
    compares_rows: bool = False  # The rows of a group are then timed together.

    def narrowed(self, choice: Choice) -> "Suite":
        """With the chosen peers, and the control."""
        programs = [
            each
            for each in self.programs
            if each.role != PEER
            or (not choice.against and re.search(choice.peers, each.contestant.name))
        ]
        first = next(each for each in programs if each.role == OURS)
        if choice.against:
            library = {"LD_PRELOAD": str(choice.against.resolve() / "lib/libfusecomm.so.0")}
            environment = first.contestant.environment | library
            other = replace(first.contestant, name="Other build", environment=environment)
            programs.append(Program(PEER, other, first.adapt))
        # Timing one program against itself shows how much of a ratio is noise.
        return replace(self, programs=[*programs, replace(first, role=CONTROL).named("Control")])


def size_name(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def _programs(role: str, libraries: list[Contestant]) -> list[Program]:
    return [Program(role, library) for library in libraries]


def _on_one_host(choice: Choice, ring: bool) -> list[Program]:
    return [
        Program(OURS, contestants.ours(choice.ranks)),
        *_programs(PEER, contestants.shared_memory_peers(choice.ranks, ring)),
        *_programs(LIMIT, contestants.bare_loops() if choice.ranks == 2 else []),
    ]


def _in_buckets(own: Contestant) -> Program:
    return Program(OURS, own, lambda case: replace(case, memory="bucket")).named("Bucket memory")


def _all_reduces(choice: Choice, sizes: list[int], group: str = "") -> list[Row]:
    out_offset = choice.offset if group == "Out of place" else None
    return [
        Row(group, size_name(size), Case("all_reduce", [size], choice.offset, out_offset))
        for size in choice.sizes or sizes
    ]


def all_reduce(choice: Choice) -> Suite:
    sizes = [8, 256, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 32 * MIB, 128 * MIB]
    return Suite(
        _all_reduces(choice, sizes, "In place") + _all_reduces(choice, sizes, "Out of place"),
        [*_on_one_host(choice, ring=True), _in_buckets(contestants.ours(choice.ranks))],
    )


def collectives(choice: Choice) -> Suite:
    rows = []
    for name in choice.collectives or COLLECTIVES:
        if name == "barrier":
            rows.append(Row(name, "No data", Case(name, [0])))
            continue
        for size in choice.sizes or [8, KIB, 64 * KIB, MIB, 16 * MIB]:
            # Every rank's part has the same number of floats.
            even = max(size // (4 * choice.ranks), 1) * 4 * choice.ranks
            case = Case(name, [even], choice.offset, choice.offset)
            rows.append(Row(name, size_name(size), case))
    return Suite(rows, _on_one_host(choice, ring=False))


def offsets(choice: Choice) -> Suite:
    names = choice.collectives or ["all_reduce", "all_gather", "broadcast", "sendrecv"]
    sizes = choice.sizes or [16 * KIB, 256 * KIB, 4 * MIB]
    rows = []
    for name, size, memory in product(names, sizes, ("user", "fresh")):
        group = f"{name}, {size_name(size)}, {'fresh' if memory == 'fresh' else 'touched'} pages"
        # Each rank's part then has an odd number of floats, and so has the whole on 2 ranks.
        odd = size + 4 * (choice.ranks + 1)
        # A broadcast has only one buffer.
        pairs = sorted({(b, b) for _, b in OFFSETS}) if name == "broadcast" else OFFSETS
        rows += [Row(group, f"{a}, {b}", Case(name, [size], a, b, memory)) for a, b in pairs]
        rows.append(Row(group, "16, 16, odd length", Case(name, [odd], 16, 16, memory)))
    return Suite(rows, [Program(OURS, contestants.ours(choice.ranks))], compares_rows=True)


def latency(choice: Choice) -> Suite:
    rows = _all_reduces(choice, [8], "In place") + _all_reduces(choice, [8], "Out of place")
    own = Program(OURS, contestants.ours())
    return Suite(rows, [own, Program(LIMIT, contestants.bare_loops()[0])])


def gpt2_buckets() -> list[int]:
    plan = subprocess.check_output([contestants.FUSECOMM, "plan", "--model", "gpt2-124m", "--json"])
    return [bucket["bytes"] for bucket in json.loads(plan)["buckets"]]


def gradients(choice: Choice) -> Suite:
    # The other peers are far behind in a large all-reduce, and would take seconds to show it.
    programs = [
        each
        for each in _on_one_host(choice, ring=True)
        if each.contestant.name in ("fusecomm", "Open MPI, ring", "UCC", "Intel MPI, shared heap")
    ]
    return Suite(
        [Row("", "gpt2-124m", Case("all_reduce", gpt2_buckets(), choice.offset))],
        [*programs, _in_buckets(contestants.ours(choice.ranks))],
    )


def halves(choice: Choice) -> Suite:
    def program(role: str, dtype: str) -> Program:
        own = contestants.ours(choice.ranks, name=dtype)
        return Program(role, own, lambda case: replace(case, dtype=dtype))

    return Suite(
        _all_reduces(choice, [MIB, 32 * MIB]),
        [program(OURS, "bfloat16"), program(OURS, "float16"), program(PEER, "float32")],
    )


def tcp(choice: Choice) -> Suite:
    ranks = choice.ranks
    ours = [
        contestants.ours(ranks, tcp=True, name="Plain", encrypt=False),
        contestants.ours(ranks, tcp=True, name="Encrypted"),
    ]
    ciphers = {"Bare socket": "", "Bare cipher": "aes", "Bare TLS": "tls"}
    limits = [contestants.bare_sockets(*each) for each in ciphers.items() if ranks == 2]
    return Suite(
        _all_reduces(choice, [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB]),
        _programs(OURS, ours)
        + _programs(PEER, contestants.tcp_peers(ranks))
        + _programs(LIMIT, limits),
    )


def crowded(choice: Choice) -> Suite:
    """More ranks than cores."""
    ranks = 2 * contestants.cores()
    rows = _all_reduces(choice, [8, 4 * KIB, 64 * KIB, MIB, 16 * MIB], f"{ranks} ranks")
    return Suite(rows, _on_one_host(replace(choice, ranks=ranks), ring=True))


def torch(choice: Choice) -> Suite:
    backend = contestants.torch_backend
    return Suite(
        _all_reduces(choice, [4 * KIB, MIB, 32 * MIB]),
        [
            Program(OURS, backend("fusecomm", "fusecomm", choice.ranks)),
            Program(PEER, backend("gloo", "Gloo", choice.ranks)),
        ],
    )


def arrays(choice: Choice) -> Suite:
    own = contestants.ours_on_arrays(choice.ranks)
    peers = _programs(PEER, contestants.mpi4py_peers(choice.ranks))
    return Suite(
        _all_reduces(choice, [8, 4 * KIB, 64 * KIB, MIB, 32 * MIB]),
        [Program(OURS, own), _in_buckets(own), *peers],
    )


def _queue(choice: Choice, over_tcp: bool) -> Suite:
    own = contestants.ours(choice.ranks, tcp=over_tcp, name="One by one")
    queued = Program(OURS, own, lambda case: replace(case, name="queue")).named("Queued")
    row = Row("", "TCP" if over_tcp else "Shared memory", Case("all_reduce", [256] * 1000))
    return Suite([row], [queued, Program(PEER, own)])


# Each with its budget in seconds.
SUITES: dict[str, tuple[Callable[[Choice], Suite], int]] = {
    "all_reduce": (all_reduce, 90),
    "collectives": (collectives, 80),
    "offsets": (offsets, 50),
    "latency": (latency, 6),
    "gradients": (gradients, 25),
    "halves": (halves, 5),
    "crowded": (crowded, 15),
    "tcp": (tcp, 30),
    "queue_shm": (lambda choice: _queue(choice, over_tcp=False), 2),
    "queue_tcp": (lambda choice: _queue(choice, over_tcp=True), 2),
    "torch": (torch, 12),
    "arrays": (arrays, 10),
}
