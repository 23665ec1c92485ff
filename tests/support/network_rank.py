"""A rank that repeats one kind of call until it fails, and then shrinks. It reports in JSON.

Usage: network_rank.py KIND COUNT [CALLS]. It starts, and later exits, on a line of input.
"""

import json
import sys
import time

import numpy as np

import fusecomm

KINDS = [
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "alltoall",
    "alltoallv",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "barrier",
    "sendrecv",
]


def call(comm, kind, count, step):
    rank, size, root = comm.rank, comm.size, step % comm.size
    own, out = np.full(count, rank + step, "int32"), np.empty(count, "int32")
    parts, table = np.full(size * count, rank + step, "int32"), np.empty(size * count, "int32")
    each = np.arange(size).repeat(count) + step
    total = sum(range(size)) + size * step
    if kind == "all_reduce":
        comm.all_reduce(own)
        return own == total
    if kind == "reduce":
        comm.reduce(own, root=root)
        return own == total if rank == root else True
    if kind == "reduce_scatter":
        comm.reduce_scatter(parts, out)
        return out == total
    if kind in ("all_gather", "alltoall"):
        getattr(comm, kind)(own if kind == "all_gather" else parts, table)
        return table == each
    if kind == "alltoallv":
        comm.alltoallv(parts, [count] * size, table, [count] * size)
        return table == each
    if kind == "broadcast":
        comm.broadcast(own, root)
        return own == root + step
    if kind == "gather":
        comm.gather(own, table, root)
        return table == each if rank == root else True
    if kind == "scatter":
        comm.scatter(parts, out, root)
        return out == root + step
    if kind == "sendrecv":
        sent = comm.send(own, (rank + 1) % size, async_op=True)
        comm.recv(out, (rank - 1) % size)
        sent.wait()
        return out == (rank - 1) % size + step
    return comm.barrier() is None


def main(kind, count, calls=1 << 30):
    comm, report = fusecomm.Communicator(), {"error": None}
    print(flush=True)
    input()
    try:
        for step in range(int(calls)):
            assert np.all(call(comm, kind, int(count), step)), "wrong values"
    except fusecomm.Error as error:
        report = {"error": str(error), "at": time.monotonic()}
        try:
            shrunk = comm.native.shrink(2.5)
            report |= {"size": shrunk.size, "why": None}
        except fusecomm.Error as refusal:
            report |= {"size": -1, "why": str(refusal)}
    print(json.dumps(report), flush=True)
    input()


if __name__ == "__main__":
    main(*sys.argv[1:])
