"""What is compared. Each suite becomes one table of docs/performance.md."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import contestants
from contestants import Contestant

KIB, MIB = 1 << 10, 1 << 20
COLLECTIVES = [
    "reduce_scatter",
    "reduce_scatterv",
    "all_gather",
    "all_gatherv",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "alltoallv",
]


@dataclass(frozen=True)
class Column:
    title: str
    contestant: Contestant
    cases: list[str]  # One for each row.


@dataclass(frozen=True)
class Suite:
    rows: list[str]
    ours: list[Column]  # Each is compared with the best of `peers`.
    peers: list[Column]
    marks: list[Column] = field(default_factory=list)  # Shown, but not competing.
    sizes_across: bool = False  # Rows are "NAME, SIZE", and too many to show every peer.

    @property
    def columns(self) -> list[Column]:
        return [*self.peers, *self.marks, *self.ours]

    def against(self, installed: Path) -> "Suite":
        """All our cases in one column, with the same program on another build as the peer."""
        own = self.ours[0].contestant
        library = {"LD_PRELOAD": str((installed / "lib/libfusecomm.so.0").resolve(strict=True))}
        other = replace(own, name="Other build", environment=own.environment | library)
        rows = [f"{row} ({column.title})" for column in self.ours for row in self.rows]
        cases = [each for column in self.ours for each in column.cases]
        return Suite(rows, columns([own], cases), columns([other], cases))


def size_name(size: int) -> str:
    return (
        f"{size // MIB} MiB"
        if size >= MIB
        else f"{size // KIB} KiB"
        if size >= KIB
        else f"{size} B"
    )


def case(
    sizes: list[int], name: str = "all_reduce", memory: str = "user", dtype: str = "float32"
) -> str:
    return f"{name}:{dtype}:{memory}:{','.join(map(str, sizes))}"


def columns(libraries: list[Contestant], cases: list[str]) -> list[Column]:
    return [Column(library.name, library, cases) for library in libraries]


def _both_memories(rows: list[str], user: list[str], ranks: int, has_limit: bool = True) -> Suite:
    bucket = [each.replace(":user:", ":bucket:") for each in user]
    limits = [
        Column("Limit, user", contestants.bare_loop(), user),
        Column("Limit, bucket", contestants.bare_loop(), bucket),
    ]
    return Suite(
        rows,
        ours=[
            Column("fusecomm, user", contestants.ours(ranks), user),
            Column("fusecomm, bucket", contestants.ours(ranks), bucket),
        ],
        peers=columns(contestants.shared_memory_peers(ranks, ring=has_limit), user),
        marks=limits if has_limit and ranks == 2 else [],
    )


def all_reduce(ranks: int) -> Suite:
    sizes = [8, 256, 4 * KIB, 64 * KIB, MIB, 8 * MIB, 32 * MIB, 128 * MIB]
    return _both_memories(list(map(size_name, sizes)), [case([size]) for size in sizes], ranks)


def gpt2_buckets() -> list[int]:
    plan = subprocess.check_output([contestants.FUSECOMM, "plan", "--model", "gpt2-124m", "--json"])
    return [bucket["bytes"] for bucket in json.loads(plan)["buckets"]]


def gradients(ranks: int) -> Suite:
    return _both_memories(["gpt2-124m"], [case(gpt2_buckets())], ranks)


def send_recv(ranks: int) -> Suite:
    sizes = [8, KIB, 16 * KIB, 64 * KIB, MIB, 8 * MIB, 32 * MIB]
    cases = [case([size], "sendrecv") for size in sizes]
    return _both_memories(list(map(size_name, sizes)), cases, ranks, has_limit=False)


def halves(ranks: int) -> Suite:
    def column(dtype: str) -> Column:
        cases = [case([32 * MIB], memory=memory, dtype=dtype) for memory in ("user", "bucket")]
        return Column(dtype, contestants.ours(ranks), cases)

    return Suite(
        ["32 MiB, user", "32 MiB, bucket"],
        [column("bfloat16"), column("float16")],
        [column("float32")],
    )


def collectives(ranks: int) -> Suite:
    work = [(name, size) for name in COLLECTIVES for size in (KIB, MIB, 32 * MIB)]
    # Every rank's part has the same number of floats.
    cases = [case([size - size % (4 * ranks)], name) for name, size in work]
    cases.append(case([0], "barrier"))
    return Suite(
        [f"{name}, {size_name(size)}" for name, size in work] + ["barrier, no data"],
        columns([contestants.ours(ranks)], cases),
        columns(contestants.shared_memory_peers(ranks, ring=False), cases),
        sizes_across=True,
    )


def latency(ranks: int) -> Suite:
    cases = [case([0], "barrier"), case([KIB], "broadcast")]
    return Suite(
        ["barrier", "broadcast of 1 KiB"],
        columns([contestants.ours(ranks)], cases),
        columns(contestants.shared_memory_peers(ranks, ring=False)[:-1], cases),
        columns([contestants.bare_loop()] if ranks == 2 else [], cases),
    )


def _all_reduces(sizes: list[int], own: Contestant, peers: list[Contestant]) -> Suite:
    cases = [case([size]) for size in sizes]
    return Suite([size_name(size) for size in sizes], columns([own], cases), columns(peers, cases))


def _tcp(ranks: int, encrypt: bool) -> Suite:
    sizes = [8, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 8 * MIB, 32 * MIB]
    own = contestants.ours(ranks, tcp=True, encrypt=encrypt)
    suite = _all_reduces(sizes, own, contestants.tcp_peers(ranks))
    ciphers = {"Limit, cipher alone": "aes", "Limit, TLS": "tls"} if encrypt else {"Limit": ""}
    limit = [contestants.bare_sockets(*each) for each in ciphers.items() if ranks == 2]
    return replace(suite, marks=columns(limit, suite.ours[0].cases))


def _crowded(ranks: int) -> Suite:
    sizes = [8, 4 * KIB, 64 * KIB, MIB, 32 * MIB]
    return _all_reduces(sizes, contestants.ours(ranks), contestants.shared_memory_peers(ranks))


def torch(ranks: int) -> Suite:
    backend = contestants.torch_backend
    return _all_reduces(
        [4 * KIB, 32 * MIB],
        backend("fusecomm", "fusecomm", ranks),
        [backend("gloo", "Gloo", ranks)],
    )


def arrays(ranks: int) -> Suite:
    sizes = [8, 256, 4 * KIB, 64 * KIB, MIB, 32 * MIB]
    cases = {
        memory: [case([size], memory=memory) for size in sizes] for memory in ("user", "bucket")
    }
    ours = [
        Column(f"fusecomm, {memory}", contestants.ours_on_arrays(ranks), cases[memory])
        for memory in cases
    ]
    return Suite(
        list(map(size_name, sizes)), ours, columns(contestants.mpi4py_peers(ranks), cases["user"])
    )


def _queue(ranks: int, over_tcp: bool) -> Suite:
    own = contestants.ours(ranks, tcp=over_tcp)
    sizes = [256] * 1000
    row = f"1,000 x 256 B, {'TCP' if over_tcp else 'shared memory'}"
    return Suite(
        [row],
        [Column("Queued", own, [case(sizes, "queue")])],
        [Column("One by one", own, [case(sizes)])],
    )


# Each takes the number of ranks.
SUITES: dict[str, Callable[[int], Suite]] = {
    "all_reduce": all_reduce,
    "gradients": gradients,
    "halves": halves,
    "collectives": collectives,
    "latency": latency,
    "send_recv": send_recv,
    "tcp": lambda ranks: _tcp(ranks, encrypt=True),
    "plain_tcp": lambda ranks: _tcp(ranks, encrypt=False),
    "torch": torch,
    "arrays": arrays,
    "4_ranks": lambda _: _crowded(4),
    "8_ranks": lambda _: _crowded(8),
    "queue_shm": lambda ranks: _queue(ranks, over_tcp=False),
    "queue_tcp": lambda ranks: _queue(ranks, over_tcp=True),
}
