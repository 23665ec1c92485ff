"""Commits that are kept on the ranks' disks, since there may be any number of them.

A process has one nameless file. For each commit it holds this rank's blocks and those of a few
others, placed as the library places its copies in memory. To be read, a commit goes through
snapshots of its own, so only one at a time takes memory.
"""

import contextlib
import os
import pickle
import shutil
import tempfile
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from fusecomm import _C
from fusecomm.torch.recovery.commits import Reader
from fusecomm.torch.recovery.job import Job, logger

_SHARE_OF_DISK = 0.25  # Of its free space, for all ranks of a host together.
_SMALL_BYTES, _COPIES_OF_SMALL_STATE = 256 << 10, 8
_Block = tuple[int, int]  # Its size and its fingerprint.
_Extent = tuple[int, int]  # An offset in the file, and a size.


def _folder() -> str:
    return os.environ.get("TMPDIR") or "/var/tmp"  # /tmp is often in memory.


class _Contents(NamedTuple):
    """What a process has of one commit."""

    originals: list[int]  # Of the ranks that made it.
    blocks: dict[int, list[_Block]]  # By those ranks.
    extents: dict[_Block, _Extent]
    attachment: Any


class _Entry(NamedTuple):
    summary: Any
    size: int  # How many ranks made it.
    ranks: list[int]  # Whose blocks this process has.
    contents: _Extent


class _Reloaded:
    """Snapshots in which a rank has added the blocks of any former ranks, seen by those."""

    def __init__(self, snapshots: _C.Snapshots, runs: list[tuple[int, int, int]], own: int) -> None:
        """A run is the rank that has added a former one's blocks, their start and their count."""
        self._snapshots, self._runs, self._own = snapshots, runs, own

    def _place(self, rank: int, index: int) -> tuple[int, int]:
        return self._runs[rank][0], self._runs[rank][1] + index

    def info(self, comm: _C.Comm) -> tuple[int, int, int]:
        return len(self._runs), self._own, self._snapshots.info(comm)[2]

    def block_count(self, rank: int) -> int:
        return self._runs[rank][2]

    def block(self, rank: int, index: int) -> _Block:
        return self._snapshots.block(*self._place(rank, index))

    def read(self, comm: _C.Comm, wishes: Sequence[tuple[int, int, int]]) -> None:
        self._snapshots.read(comm, [(*self._place(rank, i), into) for rank, i, into in wishes])


def _hosts_of(job: Job) -> list[int]:
    """Collective."""
    comm = job.comm
    return comm.maximum((comm.native.host * (comm.rank == r) for r in range(comm.size)), "hosts")


def _partners(hosts: list[int]) -> list[int]:
    """For each rank, one on the next host, or with one host the next rank."""
    members: list[list[int]] = [[] for _ in range(max(hosts) + 1)]
    for rank, host in enumerate(hosts):
        members[host].append(rank)
    partners = [0] * len(hosts)
    for own, others in zip(members, members[1:] + members[:1], strict=True):
        for place, rank in enumerate(own):
            partners[rank] = others[(place + (others is own)) % len(others)]
    return partners


def _share(
    job: Job, hosts: list[int], reader: Reader, originals: list[int]
) -> dict[int, list[_Block]]:
    """The blocks that this rank is to keep, by the ranks that committed them."""
    rank, size, partners = job.comm.rank, job.comm.size, _partners(hosts)
    successors = {original: each for each, original in enumerate(job.comm.native.original_ranks())}
    owners = [successors.get(original, each % size) for each, original in enumerate(originals)]
    share = {
        former: reader.blocks(former)
        for former, owner in enumerate(owners)
        if rank in (owner, partners[owner])
    }
    held = {block for blocks in share.values() for block in blocks}
    for former, owner in enumerate(owners):
        if former not in share and (rank - owner) % size < _COPIES_OF_SMALL_STATE:
            blocks = reader.blocks(former)
            if sum(length for length, _ in set(blocks) - held) <= _SMALL_BYTES:
                share[former] = blocks
    return share


class Archive:
    """Its commits have serial numbers. Its public methods are collective, but for close()."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: dict[int, _Entry] = {}
        self._latest: dict[_Block, _Extent] = {}  # So that what does not change is written once.
        self._scarce: list[int] = []
        self._has_warned = False

    def keep(
        self,
        job: Job,
        reader: Reader,
        originals: list[int],
        serial: int,
        summary: Any,
        attachment: Any,
    ) -> None:
        """Where the disk has no room, earlier commits go. survey() says which are left."""
        self._entries = {each: entry for each, entry in self._entries.items() if each < serial}
        hosts = _hosts_of(job)
        contents = _Contents(originals, _share(job, hosts, reader, originals), {}, attachment)
        neighbours = hosts.count(hosts[job.comm.rank])
        try:
            if not self._has_room(contents, neighbours):
                self._clear("it would take more than a quarter of the free space")
            if self._has_room(contents, neighbours):
                self._write(reader, serial, summary, contents)
        except OSError as error:
            self._clear(str(error))
        reader.finish()

    def survey(self, job: Job) -> dict[int, Any]:
        """The summaries of the commits of which all blocks are on some rank."""
        copies: dict[int, Counter[int]] = defaultdict(Counter)
        whole = {}
        own = {serial: entry[:3] for serial, entry in self._entries.items()}
        for entries in job.comm.all_gather(own):
            for serial, (summary, size, ranks) in entries.items():
                copies[serial].update(ranks)
                if len(copies[serial]) == size:
                    whole[serial] = summary
        enough = min(2, job.comm.size)
        self._scarce = [each for each in whole if min(copies[each].values()) < enough]
        return whole

    def mend(self, job: Job) -> None:
        """Copies the blocks of which survey() has found only one copy."""
        for serial in self._scarce:
            self.open(job, serial)

    def open(self, job: Job, serial: int, is_alone: bool = False) -> tuple[Reader, Any]:
        """One that survey() has found, with its attachment. Its lost copies are made anew."""
        comm, entry = job.comm, self._entries.get(serial)
        own = pickle.loads(self._read(entry.contents)) if entry else _Contents([], {}, {}, None)
        counts = comm.all_gather({former: len(each) for former, each in own.blocks.items()})
        first = next(rank for rank, each in enumerate(counts) if each)
        facts = (entry.summary, own.originals, own.attachment) if entry else None
        summary, originals, attachment = comm.all_gather(facts if comm.rank == first else None)[
            first
        ]
        reader = Reader(job, is_alone, self._reload(job, own, counts, originals))
        lacking = {
            former: blocks
            for former, blocks in _share(job, _hosts_of(job), reader, originals).items()
            if former not in own.blocks
        }
        with contextlib.suppress(OSError):  # It then has fewer copies.
            if lacking:
                contents = _Contents(originals, own.blocks | lacking, own.extents, attachment)
                self._write(reader, serial, summary, contents)
        reader.finish()
        return reader, attachment

    def _reload(
        self, job: Job, own: _Contents, counts: list[dict[int, int]], originals: list[int]
    ) -> _Reloaded:
        comm, snapshots = job.comm, _C.Snapshots()
        now = comm.native.original_ranks()
        added, runs = [0] * comm.size, []
        for former, original in enumerate(originals):
            keepers = [rank for rank, each in enumerate(counts) if former in each]
            keeper = next((rank for rank in keepers if now[rank] == original), keepers[0])
            runs.append((keeper, added[keeper], counts[keeper][former]))
            for index, block in enumerate(own.blocks[former] if keeper == comm.rank else ()):
                data = self._read(own.extents[block])
                snapshots.add(added[keeper] + index, data.buffer_info()[0], len(data))
            added[keeper] += counts[keeper][former]
        snapshots.commit(comm.native)
        former = originals.index(now[comm.rank]) if now[comm.rank] in originals else -1
        return _Reloaded(snapshots, runs, former)

    # ---- The file. ----

    def _has_room(self, contents: _Contents, neighbours: int) -> bool:
        used = self._file.seek(0, os.SEEK_END) if self._file else 0
        new = {block for blocks in contents.blocks.values() for block in blocks}
        needed = used + sum(length for length, _ in new - self._latest.keys())
        free = shutil.disk_usage(_folder()).free + used * neighbours
        return needed * neighbours <= free * _SHARE_OF_DISK

    def _clear(self, why: str) -> None:
        if not self._has_warned:
            logger.warning(
                "the state of past calls of steps() is no longer kept in %s, so a restart that "
                "has to go through them will fail: %s",
                _folder(),
                why,
            )
        self.close()
        self._has_warned = True

    def close(self) -> None:
        """It is then empty."""
        file, self._file, self._entries, self._latest = self._file, None, {}, {}
        if file is not None:
            with contextlib.suppress(OSError), file:  # It may fail to write what it has buffered.
                os.ftruncate(file.fileno(), 0)  # Forked children may keep it open.

    def _write(self, reader: Reader, serial: int, summary: Any, contents: _Contents) -> None:
        extents, missing = contents.extents, {}
        for former, blocks in contents.blocks.items():
            for index, block in enumerate(blocks):
                if block not in extents and block in self._latest:
                    extents[block] = self._latest[block]
                elif block not in extents:
                    missing[block] = former, index
        for block, data in zip(missing, reader.data_of(missing.values()), strict=True):
            extents[block] = self._append(data)
        where = self._append(pickle.dumps(contents))
        self._entries[serial] = _Entry(summary, len(contents.originals), [*contents.blocks], where)
        self._latest = extents

    def _append(self, data: "bytes | array[int]") -> _Extent:
        self._file = self._file or tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
        extent = self._file.seek(0, os.SEEK_END), self._file.write(data)
        self._file.flush()
        return extent

    def _read(self, extent: _Extent) -> "array[int]":
        assert self._file is not None
        self._file.seek(extent[0])
        return array("B", self._file.read(extent[1]))
