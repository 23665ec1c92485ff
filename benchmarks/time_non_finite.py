"""The share that find_non_finite adds to a step.

Run it under `fusecomm run`. Its argument is the size of a bucket in MiB.
"""

import statistics
import sys
import time

import numpy as np

import fusecomm

WIDTH, LAYERS, STEPS = 768, 12, 30


def seconds_of_step(comm: fusecomm.Communicator, sync: fusecomm.Sync) -> float:
    comm.barrier()
    start = time.perf_counter()
    for name in reversed(list(sync.gradients)):
        sync.mark_ready(name)
    sync.finish()
    return time.perf_counter() - start


def main(bucket_mib: str = "32") -> None:
    # GPT-2's blocks.
    counts = [WIDTH * n for n in (1, 1, 3 * WIDTH, 3, WIDTH, 1, 1, 1, 4 * WIDTH, 4, 4 * WIDTH, 1)]
    tensors = {str(i): np.empty(count, "float32") for i, count in enumerate(counts * LAYERS)}
    with fusecomm.Communicator() as comm:
        syncs = [
            comm.sync(tensors, bucket_size=int(bucket_mib) << 20, find_non_finite=on)
            for on in (False, True)
        ]
        steps = [[seconds_of_step(comm, sync) for sync in syncs] for _ in range(STEPS)]
        off, on = map(statistics.median, zip(*steps, strict=True))
        if comm.rank == 0:
            print(on / off - 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
